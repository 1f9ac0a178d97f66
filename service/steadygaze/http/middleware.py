"""What happens around every request: its id, its key, its errors, its log line and its metrics."""

import asyncio
import hmac
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from random import Random
from time import perf_counter

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from steadygaze.errors import (
    ForbiddenError,
    OverloadedError,
    RateLimitError,
    SteadygazeError,
    UnauthorisedError,
    UnavailableError,
)
from steadygaze.http.problems import problem_response
from steadygaze.inference.assessment import Caller
from steadygaze.logs import request_id
from steadygaze.metrics import Metrics
from steadygaze.settings import Settings

PROBES = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}
QUIET_PATHS = {*PROBES, "/metrics"}
REVIEW = "/v1/review"
USABLE_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
CLIENT_GONE = 499
REFUSALS_A_SECOND = 400
LONGEST_DELAY = 2.5

log = logging.getLogger(__name__)


def _digest(key: SecretStr) -> bytes:
    return sha256(key.get_secret_value().encode()).digest()


def _name_of_key(headers: Headers, names: dict[bytes, str], kind: str) -> str:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    key = headers.get("x-api-key") or (bearer.strip() if scheme.lower() == "bearer" else "")
    # Digests hide a key's length, and comparing with every key hides which one matched.
    digest = sha256(key.encode("latin-1")).digest()
    if not (matches := [name for known, name in names.items() if hmac.compare_digest(digest, known)]):
        raise UnauthorisedError(f"the {kind} is missing or wrong; send it as 'Authorization: Bearer KEY'")
    return matches[0]


class RequestMiddleware:
    """ASGI middleware, so that a key is checked before anything reads the body."""

    def __init__(
        self, app: ASGIApp, settings: Settings, metrics: Metrics, routes: Sequence[Route], keyless: set[str]
    ) -> None:
        self._app, self._metrics, self._keyless = app, metrics, keyless
        self._fixed = keyless | {route.path for route in routes if not route.param_convertors}
        self._next_refusal = 0.0
        # Callers may choose their own ids, so an id is no secret, and not worth a system call.
        self._random = Random()
        self._patterns = [route for route in routes if route.param_convertors]
        self._keys = {_digest(key.secret): str(key.name) for key in settings.api_keys or ()}
        self._operators = {_digest(settings.operator_key): "(operator)"} if settings.operator_key else {}
        self._reviews = bool(settings.keep_flagged and settings.operator_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status, headers = perf_counter(), CLIENT_GONE, Headers(scope=scope)
        offered = headers.get("x-request-id", "")
        identifier = offered if USABLE_ID.fullmatch(offered) else self._random.randbytes(8).hex()
        token = request_id.set(identifier)

        async def reply(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] += [
                    (b"x-request-id", identifier.encode()),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        async def refuse(error: SteadygazeError) -> None:
            await problem_response(scope["path"], error.status, str(error), error.headers)(scope, receive, reply)

        try:
            key = self._key_for(scope["path"], headers)
            scope["state"] = {"caller": Caller(key, identifier)}
            await self._app(scope, receive, reply)
        except asyncio.CancelledError:
            if status == CLIENT_GONE:
                await refuse(UnavailableError("the service is stopping; try again"))
        except SteadygazeError as error:
            if isinstance(error, OverloadedError):
                self._metrics.shed.inc()
            if isinstance(error, OverloadedError | UnauthorisedError | RateLimitError):
                # Only a shutdown cancels a request, and then the refusal is sent at once.
                with suppress(asyncio.CancelledError):
                    await self._turn_to_refuse(error)
            await refuse(error)
        except ClientDisconnect:
            pass
        except Exception:
            log.exception("unexpected error")
            detail = f"the service failed; its log has the cause, under the request id {identifier}"
            await refuse(SteadygazeError(detail))
        finally:
            self._record(scope, status, perf_counter() - start)
            request_id.reset(token)
        return None

    async def _turn_to_refuse(self, error: SteadygazeError) -> None:
        """Space refusals out. Clients that retry at once would otherwise take all of the event loop's time."""
        # The traceback would keep the request's body in memory during the wait.
        error.__traceback__ = None
        now = perf_counter()
        delay = min(LONGEST_DELAY, max(0, self._next_refusal - now))
        self._next_refusal = now + delay + 1 / REFUSALS_A_SECOND
        await asyncio.sleep(delay)

    def _key_for(self, path: str, headers: Headers) -> str | None:
        """The name of the key that the request carries, if it needs one."""
        if path.startswith(REVIEW):
            if not self._reviews:
                raise ForbiddenError("reviewing needs a service with --keep-flagged and STEADYGAZE_OPERATOR_KEY")
            return _name_of_key(headers, self._operators, "operator's key")
        return _name_of_key(headers, self._keys, "API key") if self._keys and path not in self._keyless else None

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # An unknown path is the caller's own text. It could hold a key, or create unlimited metric series.
        route = scope["path"]
        if route not in self._fixed:
            route = next((one.path for one in self._patterns if one.path_regex.match(scope["path"])), "other")
        self._metrics.requests(route, status).inc()
        if status == 200:
            self._metrics.request_seconds(route).observe(seconds)
        if status != 200 or route not in QUIET_PATHS:
            fields = {
                "method": scope["method"],
                "route": route,
                "status": status,
                "ms": round(seconds * 1000, 1),
            }
            if (caller := scope.get("state", {}).get("caller")) and caller.key:
                fields["key"] = caller.key
            log.info("request", extra={"fields": fields | {"client": (scope["client"] or [None])[0]}})
