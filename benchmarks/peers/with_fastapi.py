import os
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, Response

from benchmarks.peers.work import ROUTE, Work

File = Annotated[bytes, Body(media_type="application/octet-stream")]


def create_app() -> FastAPI:
    app, work = FastAPI(), Work()

    def classify(file: File) -> Response:
        return Response(work([file])[0], media_type="application/json")

    async def classify_in_turn(file: File) -> Response:
        return classify(file)

    # pytorch-grad-cam keeps its activations on the object, so a process can take only one request at a time.
    app.post(ROUTE)(classify_in_turn if os.environ["PEER_GRAPH"] == "eager" else classify)
    return app


def run(port: int, workers: int, _batch: int) -> None:
    factory = f"{__name__}:create_app"
    uvicorn.run(factory, factory=True, port=port, workers=workers, access_log=False, timeout_worker_healthcheck=60)
