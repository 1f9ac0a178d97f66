"""Start one peer, in one configuration."""

import argparse
import os
from importlib import import_module

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", choices=["fastapi", "mosec", "litserve"])
    parser.add_argument("bundle")
    parser.add_argument("graph", help="an ONNX file, or eager")
    for name in ("workers", "threads", "batch", "--port"):
        parser.add_argument(name, type=int)
    given = parser.parse_args()
    os.environ |= {"PEER_BUNDLE": given.bundle, "PEER_GRAPH": given.graph, "PEER_THREADS": str(given.threads)}
    import_module(f"benchmarks.peers.with_{given.server}").run(given.port, given.workers, given.batch)
