"""The routes that take images."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from steadygaze.errors import SteadygazeError, UnavailableError
from steadygaze.http.forms import MANY, ONE
from steadygaze.http.problems import NEEDS_KEY, documented
from steadygaze.http.routes.options import options_of, parameters
from steadygaze.http.uploads import Receiver, for_each, while_connected
from steadygaze.inference.assessment import Upload
from steadygaze.inference.pipeline import Pipeline
from steadygaze.inference.registry import Registry
from steadygaze.schemas import Answer, Batch, ClassifyOptions, Failure, HeatmapOptions

FILE = {"type": "string", "format": "binary"}
ENCODED_FILE = {"type": "string", "description": "The file in base64, or as a data URL."}
PROBLEMS = {
    400: "The multipart form or the JSON is malformed.",
    **NEEDS_KEY,
    404: "There is no such model.",
    408: "The body came too slowly.",
    413: "Too many bytes, pixels or files.",
    415: "The file is not an image.",
    422: "A bad parameter, a missing file, or an empty or damaged image.",
    429: "The key is over its rate limit, or the image has too many near copies.",
    503: "The queue is full, or the engine has failed. Wait as `Retry-After` says.",
}


def _body(field: str, shape: Callable[[dict[str, Any]], dict[str, Any]], *raw_types: str) -> dict[str, Any]:
    content = {
        media_type: {
            "schema": {
                "type": "object",
                "required": [field],
                "properties": {field: shape(file)},
                "additionalProperties": False,
            }
        }
        for media_type, file in {"multipart/form-data": FILE, "application/json": ENCODED_FILE}.items()
    }
    return {"requestBody": {"required": True, "content": content | {name: {"schema": FILE} for name in raw_types}}}


ONE_IMAGE = _body(ONE, lambda file: file, "application/octet-stream")
MANY_IMAGES = _body(MANY, lambda file: {"type": "array", "items": file, "minItems": 1})


def _json(document: BaseModel) -> Response:
    """Skip FastAPI's validation of the response, which is slow and has nothing to find."""
    return Response(document.model_dump_json(), media_type="application/json")


def image_routes(registry: Registry, receiver: Receiver, pipeline: Pipeline) -> APIRouter:
    router = APIRouter(tags=["images"], responses=documented(PROBLEMS))

    @router.post("/v1/classify", response_model=Answer, openapi_extra=parameters(ClassifyOptions) | ONE_IMAGE)
    async def classify(request: Request) -> Response:
        """Classify one image, sent as the raw body, or as the field `file` of a form or of JSON."""
        options = options_of(request, ClassifyOptions)
        model = registry.get(options.model)
        async with receiver.images(request, model) as (upload,), while_connected(request):
            return _json(await pipeline.classify(upload, model, options))

    @router.post("/v1/classify/batch", response_model=Batch, openapi_extra=parameters(ClassifyOptions) | MANY_IMAGES)
    async def classify_batch(request: Request) -> Response:
        """Classify each of the `files` of a form or of JSON. A bad file fails alone."""
        options = options_of(request, ClassifyOptions)
        model = registry.get(options.model)
        # A rate too low for any file is the request's fault, not each file's.
        model.info.check_rate(options.false_alarm_rate)

        async def classify_one(upload: Upload) -> Answer | Failure:
            try:
                return await pipeline.classify(upload, model, options)
            except UnavailableError:
                # Overload is not this file's fault, so the whole request gets the 503.
                raise
            except SteadygazeError as error:
                return Failure.of(error)

        async with receiver.images(request, model, batch=True) as uploads, while_connected(request):
            return _json(Batch(results=await for_each(classify_one, uploads, model.engine.width)))

    @router.post(
        "/v1/heatmap",
        openapi_extra=parameters(HeatmapOptions) | ONE_IMAGE,
        response_class=Response,
        responses={200: {"description": "A picture.", "content": {"image/jpeg": {"schema": FILE}}}}
        | documented({403: "The operator withholds this map."}),
    )
    async def heatmap(request: Request) -> Response:
        """Draw the Grad-CAM map on the upload."""
        options = options_of(request, HeatmapOptions)
        model = registry.get(options.model)
        pipeline.policy.check_maps_allowed(model.info)
        async with receiver.images(request, model) as (upload,), while_connected(request):
            return Response(await pipeline.heatmap(upload, model, options), media_type="image/jpeg")

    return router
