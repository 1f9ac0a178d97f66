"""Read a route's options from the query string, and describe them in OpenAPI.

FastAPI's `Query()` inspects the types of a model's fields again for every request, which takes about as long as
decoding a small image.
"""

from functools import lru_cache
from typing import Any, cast

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.datastructures import QueryParams


def options_of[Options: BaseModel](request: Request, kind: type[Options]) -> Options:
    """`kind` must be frozen, because requests with the same query share one instance."""
    return cast(Options, _parsed(kind, request.scope["query_string"]))


@lru_cache(64)
def _parsed(kind: type[BaseModel], query: bytes) -> BaseModel:
    try:
        return kind.model_validate(dict(QueryParams(query)))
    except ValidationError as error:
        raise RequestValidationError([fault | {"loc": ("query", *fault["loc"])} for fault in error.errors()]) from error


def parameters(kind: type[BaseModel]) -> dict[str, Any]:
    """For a route's `openapi_extra`."""
    described = [
        {"name": name, "in": "query", "required": False, "schema": schema, "description": schema["description"]}
        for name, schema in kind.model_json_schema()["properties"].items()
    ]
    return {"parameters": described}
