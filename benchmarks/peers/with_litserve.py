from fastapi import Request, Response
from litserve import LitAPI, LitServer

from benchmarks.peers.work import ROUTE, Work


class Classifier(LitAPI):
    """LitServe takes JSON or a form, and no raw body."""

    def setup(self, _device: str) -> None:
        self._work = Work()

    def decode_request(self, request: Request) -> bytes:
        return request["file"].file.read()

    def predict(self, files: bytes | list[bytes]) -> bytes | list[bytes]:
        return self._work(files) if isinstance(files, list) else self._work([files])[0]

    def encode_response(self, output: bytes) -> Response:
        return Response(output, media_type="application/json")


def run(port: int, workers: int, batch: int) -> None:
    api = Classifier(api_path=ROUTE, max_batch_size=batch, batch_timeout=0.001 if batch > 1 else 0)
    server = LitServer(api, accelerator="cpu", workers_per_device=workers, fast_queue=True)
    server.run("127.0.0.1", port, num_api_servers=1, log_level="warning", generate_client_file=False)
