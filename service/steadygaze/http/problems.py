"""Every error as an RFC 9457 problem document."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from steadygaze.errors import ParameterError
from steadygaze.schemas import Problem

MEDIA_TYPE = "application/problem+json"
NEEDS_KEY = {401: "The service has API keys, and the request has none of them."}


def problem_response(path: str, status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    # The Open Inference Protocol's clients look for `error`.
    extension = {"error": detail} if path.startswith("/v2") else {}
    return Response(json.dumps(Problem.of(status, detail).model_dump() | extension), status, headers, MEDIA_TYPE)


async def on_bad_parameters(_: Request, error: RequestValidationError) -> Response:
    faults = (
        f"{str(fault['loc'][-1])[:80]!r}: "
        + ("no such parameter, see /docs" if fault["type"] == "extra_forbidden" else fault["msg"])
        for fault in error.errors()[:5]
    )
    raise ParameterError(f"bad {error.errors()[0]['loc'][0]} parameter {'; '.join(faults)}")


async def on_http_error(request: Request, error: HTTPException) -> Response:
    detail = f"there is no {request.method} {request.scope['path'][:80]!r}; /docs lists the routes"
    return problem_response(request.scope["path"], error.status_code, detail, error.headers)


def documented(meanings: Mapping[int, str]) -> dict[int | str, dict[str, Any]]:
    """Problem responses, for a route's entry in OpenAPI."""
    content = {MEDIA_TYPE: {"schema": {"$ref": f"#/components/schemas/{Problem.__name__}"}}}
    return {status: {"description": meaning, "content": content} for status, meaning in meanings.items()}
