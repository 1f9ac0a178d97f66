"""Assemble the FastAPI application."""

from importlib.metadata import version
from itertools import chain

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from steadygaze.http.admission import Admission
from steadygaze.http.middleware import PROBES, REVIEW, RequestMiddleware
from steadygaze.http.open_inference.response import HEADER_LENGTH
from steadygaze.http.prefix import PathPrefix
from steadygaze.http.problems import on_bad_parameters, on_http_error
from steadygaze.http.routes.images import image_routes
from steadygaze.http.routes.open_inference import open_inference_routes
from steadygaze.http.routes.page import FILES, page_routes
from steadygaze.http.routes.review import review_routes
from steadygaze.http.routes.status import status_routes
from steadygaze.http.uploads import Receiver
from steadygaze.inference.observers import service_observers
from steadygaze.inference.pipeline import Pipeline
from steadygaze.inference.recall import Recall
from steadygaze.inference.registry import Registry
from steadygaze.memory.keeper import Keeper, KeeperLine, RemoteKeeper
from steadygaze.metrics import Metrics
from steadygaze.review.archivist import Archivist
from steadygaze.review.store import Store
from steadygaze.settings import MEBIBYTE, Settings

OPEN_PATHS = {*PROBES, *FILES, "/openapi.json"}


def create_app(registry: Registry, settings: Settings, metrics: Metrics, keeper: Keeper | RemoteKeeper) -> FastAPI:
    app = FastAPI(
        title="steadygaze",
        version=version("steadygaze"),
        summary="Send an image. Get a label that is hard to fool, a heatmap, and a tampering flag.",
        servers=[{"url": settings.path_prefix}] if settings.path_prefix else None,
        docs=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: on_http_error, RequestValidationError: on_bad_parameters},
    )
    line, observers, app.state.archivist, routers = KeeperLine(keeper), service_observers(metrics), None, []
    if settings.keep_flagged:
        store = Store(settings.keep_flagged, settings.keep_mib * MEBIBYTE, settings.keep_days * 86_400)
        store.create()
        app.state.archivist = Archivist(store, metrics)
        observers.append(app.state.archivist)
        routers.append(review_routes(store))
    pipeline = Pipeline(settings, metrics, observers, None if settings.on_probing == "off" else Recall(line))
    receiver = Receiver(settings, metrics, Admission(settings, metrics, pipeline.lanes.heavy_pace), line)
    routers[:0] = image_routes(registry, receiver, pipeline), status_routes(registry, settings, metrics)
    # OpenAPI leaves these out: one is a page, and the other has a specification of its own.
    undescribed = [*open_inference_routes(registry, receiver, pipeline, settings), *page_routes()]
    for router in routers:
        app.include_router(router)
    app.router.routes.extend(undescribed)
    routes = [route for route in chain(*(one.routes for one in routers), undescribed) if isinstance(route, Route)]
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
    if settings.api_keys or settings.keep_flagged:
        _document_keys(app, callers=bool(settings.api_keys))
    return app


def _document_keys(app: FastAPI, *, callers: bool) -> None:
    """The middleware checks keys ahead of FastAPI, which therefore has to be told of them."""
    document = app.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            locked = path.startswith(REVIEW) or (callers and path not in OPEN_PATHS)
            operation["security"] = [{"key": []}] if locked else []
