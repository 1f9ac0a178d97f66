"""Mixed traffic for minutes on end, with the service's memory after each minute."""

import argparse
from concurrent.futures import ThreadPoolExecutor

from benchmarks.load import Bodies, as_forms, load
from benchmarks.routes import uploads
from benchmarks.servers import machine, print_header, print_row, running, steadygaze


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    minutes = parser.parse_args().minutes
    forms = ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF"]
    medium = [file for step, form in enumerate(forms) for file in uploads((200 + 70 * step, 300), form)]
    tiny = uploads((32, 32), "PNG", 4000)
    small = [file for start in range(0, len(tiny), 20) for file in (*tiny[start : start + 20], *medium)]
    large = uploads((4000, 3000), "JPEG") + uploads((2000, 1500), "PNG")
    streams = [
        ("/v1/classify", Bodies(small), 16),
        ("/v1/classify/batch", as_forms([*small[:26], small[-1][:500], b"text"], "files", 4), 2),
        ("/v1/heatmap?compare=true", as_forms(large + medium), 2),
    ]
    print(machine())
    print_header("Minute", "Requests answered", "Failed", "MB", "Threads", "Open files")
    with running(steadygaze()) as server, ThreadPoolExecutor() as pool:
        for minute in range(1, minutes + 1):
            runs = [
                pool.submit(load, server.url + route, bodies, concurrency=n, seconds=60) for route, bodies, n in streams
            ]
            answered, failed = (sum(getattr(run.result(), name) for run in runs) for name in ("answered", "failed"))
            process = server.process
            print_row(minute, answered, failed, f"{server.megabytes():.0f}", process.num_threads(), process.num_fds())


if __name__ == "__main__":
    main()
