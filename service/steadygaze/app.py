"""Assemble the FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.routing import Route

from steadygaze.catalogue import Catalogue
from steadygaze.gate import PROBES, Gate
from steadygaze.metrics import Metrics
from steadygaze.open_inference.routes import open_inference_routes
from steadygaze.page_routes import FILES, page_routes
from steadygaze.pipeline import Pipeline
from steadygaze.problems import on_http_error
from steadygaze.routes import image_routes
from steadygaze.settings import Settings
from steadygaze.shortcut import Shortcut
from steadygaze.status_routes import status_routes
from steadygaze.uploads import Receiver

OPEN_PATHS = {*PROBES, *FILES, "/docs", "/openapi.json"}


def create_app(catalogue: Catalogue, settings: Settings, metrics: Metrics) -> FastAPI:
    app = FastAPI(
        title="steadygaze",
        version=version("steadygaze"),
        summary="Send an image. Get a label that is hard to fool, a heatmap, and a tampering flag.",
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: on_http_error},
    )
    receiver, pipeline = Receiver(settings, metrics), Pipeline(settings, metrics)
    images, status = image_routes(catalogue, receiver, pipeline), status_routes(catalogue, settings, metrics)
    # OpenAPI leaves these out: one is a page, and the other has a specification of its own.
    undescribed = [*open_inference_routes(catalogue, receiver, pipeline, settings), *page_routes()]
    app.router.routes.extend(undescribed)
    app.include_router(images)
    app.include_router(status)
    app.add_middleware(Shortcut, images.routes)
    routes = [route for route in (*images.routes, *status.routes, *undescribed) if isinstance(route, Route)]
    app.add_middleware(Gate, settings, metrics, routes, OPEN_PATHS)
    if settings.api_keys:
        _document_keys(app)
    return app


def _document_keys(app: FastAPI) -> None:
    """The gate checks keys ahead of FastAPI, which therefore has to be told of them."""
    document = app.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if path in OPEN_PATHS else [{"key": []}]
