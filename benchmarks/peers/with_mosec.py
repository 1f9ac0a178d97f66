import os

from mosec import Server, Worker

from benchmarks.peers.work import ROUTE, Work


class Classifier(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._work = Work()

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes | list[bytes]) -> bytes | list[bytes]:
        return self._work(data) if isinstance(data, list) else self._work([data])[0]

    def serialize(self, data: bytes) -> bytes:
        return data


def run(_port: int, workers: int, batch: int) -> None:
    """Mosec reads `--port` from the command line by itself."""
    os.environ |= {"MOSEC_ADDRESS": "127.0.0.1", "MOSEC_TIMEOUT": "30000"}
    server = Server()
    server.append_worker(Classifier, num=workers, max_batch_size=batch, max_wait_time=1, route=ROUTE)
    server.run()
