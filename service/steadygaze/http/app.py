"""Assemble the FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from steadygaze.http.admission import Admission
from steadygaze.http.middleware import PROBES, RequestMiddleware
from steadygaze.http.open_inference.response import HEADER_LENGTH
from steadygaze.http.prefix import PathPrefix
from steadygaze.http.problems import on_bad_parameters, on_http_error
from steadygaze.http.routes.images import image_routes
from steadygaze.http.routes.open_inference import open_inference_routes
from steadygaze.http.routes.page import FILES, page_routes
from steadygaze.http.routes.status import status_routes
from steadygaze.http.uploads import Receiver
from steadygaze.inference.observers import service_observers
from steadygaze.inference.pipeline import Pipeline
from steadygaze.inference.recall import Recall
from steadygaze.inference.registry import Registry
from steadygaze.memory.keeper import Keeper, KeeperLine, RemoteKeeper
from steadygaze.metrics import Metrics
from steadygaze.settings import Settings

OPEN_PATHS = {*PROBES, *FILES, "/docs", "/openapi.json"}


def create_app(registry: Registry, settings: Settings, metrics: Metrics, keeper: Keeper | RemoteKeeper) -> FastAPI:
    app = FastAPI(
        title="steadygaze",
        version=version("steadygaze"),
        summary="Send an image. Get a label that is hard to fool, a heatmap, and a tampering flag.",
        servers=[{"url": settings.path_prefix}] if settings.path_prefix else None,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: on_http_error, RequestValidationError: on_bad_parameters},
    )
    line = KeeperLine(keeper)
    pipeline = Pipeline(
        settings, metrics, service_observers(metrics), None if settings.on_probing == "off" else Recall(line)
    )
    receiver = Receiver(settings, metrics, Admission(settings, metrics, pipeline.lanes.heavy_pace), line)
    images, status = image_routes(registry, receiver, pipeline), status_routes(registry, settings, metrics)
    # OpenAPI leaves these out: one is a page, and the other has a specification of its own.
    undescribed = [*open_inference_routes(registry, receiver, pipeline, settings), *page_routes()]
    app.include_router(images)
    app.include_router(status)
    app.router.routes.extend(undescribed)
    routes = [route for route in (*images.routes, *status.routes, *undescribed) if isinstance(route, Route)]
    app.add_middleware(RequestMiddleware, settings, metrics, routes, OPEN_PATHS)
    if settings.cors_origins:
        # Outside the key check, because a browser's preflight request carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Request-ID", "Retry-After", HEADER_LENGTH],
        )
    if settings.path_prefix:
        app.add_middleware(PathPrefix, settings.path_prefix)
    if settings.api_keys:
        _document_keys(app)
    return app


def _document_keys(app: FastAPI) -> None:
    """The middleware checks keys ahead of FastAPI, which therefore has to be told of them."""
    document = app.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if path in OPEN_PATHS else [{"key": []}]
