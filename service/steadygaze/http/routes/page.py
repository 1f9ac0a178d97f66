"""The web pages: a few static files, which may load and call nothing but this service."""

from hashlib import sha256
from importlib.resources import files
from importlib.resources.abc import Traversable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

PAGE, SWAGGER = files("steadygaze.http") / "page", files("fastapi_swagger") / "resources"
MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "jpg": "image/jpeg", "png": "image/png"}
FILES = {
    "/": PAGE / "index.html",
    "/review": PAGE / "review.html",
    "/docs": PAGE / "docs.html",
    **{f"/page/{file.name}": file for file in PAGE.iterdir() if file.name.endswith((".css", ".js", ".jpg", ".png"))},
    **{f"/page/{name}": SWAGGER / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")},
}
OWN_FILES_ONLY = (
    "default-src 'none'; script-src 'self'; img-src 'self' data: blob:; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; style-src 'self'"
)
POLICY, SWAGGER_POLICY = f"{OWN_FILES_ONLY}; require-trusted-types-for 'script'", f"{OWN_FILES_ONLY} 'unsafe-inline'"


def _route(path: str, file: Traversable) -> Route:
    content = file.read_bytes()
    tag, policy = f'"{sha256(content).hexdigest()[:16]}"', SWAGGER_POLICY if path == "/docs" else POLICY
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache", "ETag": tag}

    async def send(request: Request) -> Response:
        if request.headers.get("if-none-match") == tag:
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=MEDIA_TYPES[file.name.rpartition(".")[2]])

    return Route(path, send, include_in_schema=False)


def page_routes() -> list[Route]:
    return [_route(path, file) for path, file in FILES.items()]
