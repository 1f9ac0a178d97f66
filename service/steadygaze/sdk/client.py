"""Classify through a running service."""

import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import BinaryIO
from urllib.parse import urlencode

import urllib3
from pydantic import TypeAdapter, ValidationError

from steadygaze.errors import ParameterError, ServiceError, UnknownModelError
from steadygaze.schemas import Answer, ClassifyOptions, LabelOnly, ModelInfo, Models, Problem
from steadygaze.sdk.base import BaseClassifier

ANSWER, MODELS = TypeAdapter[Answer](Answer), TypeAdapter(Models)
BAD_GATEWAY = 502


class Client(BaseClassifier[Answer]):
    """A busy service is asked again, up to `retries` times, after the time in its `Retry-After`.

    The answer is a `Classification`, unless the operator withholds or hides parts of it.
    """

    def __init__(
        self,
        url: str = "http://localhost:8000",
        *,
        model: str | None = None,
        api_key: str | None = None,
        retries: int = 10,
        timeout: float = 120,
        connections: int = 16,
    ) -> None:
        if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url):
            raise ParameterError("the service's address looks like http://localhost:8000, with no password or query")
        if api_key and not api_key.strip().isprintable():
            raise ParameterError("the API key holds a line break or another control character")
        super().__init__(2 * connections)
        self._url, self._model, self._retries, self._answered = url.rstrip("/"), model, retries, 0
        self._threads = ThreadPoolExecutor(connections, "client")
        self._http = urllib3.PoolManager(
            headers={"Authorization": f"Bearer {api_key.strip()}".encode()} if api_key else {},  # type: ignore[dict-item]
            maxsize=connections + 1,
            timeout=timeout,
            # A retry counts once, so a POST is safe to repeat. A 429 is repeated only if it has a Retry-After.
            retries=urllib3.Retry(
                total=retries,
                connect=min(2, retries),
                read=min(1, retries),
                redirect=False,
                allowed_methods=None,
                status_forcelist=(503,),
                backoff_factor=0.1,
                backoff_max=5,
                raise_on_status=False,
            ),
        )

    @cached_property
    def info(self) -> ModelInfo:
        models = self._ask(MODELS, "/v1/models").models
        for one in models:
            if self._model in (None, one.model):
                return one
        raise UnknownModelError(
            f"there is no model {self._model!r}; choose from {', '.join(one.model for one in models)}"
        )

    def _release(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._http.clear()

    def _start(self, file: BinaryIO, options: ClassifyOptions) -> Future[Answer]:
        query = options.model_copy(update={"model": self._model}).model_dump(exclude_defaults=True)
        return self._threads.submit(self._ask, ANSWER, f"/v1/classify?{urlencode(query)}", file)

    def _send(self, route: str, file: BinaryIO | None) -> urllib3.BaseHTTPResponse:
        method, headers = "GET", dict(self._http.headers)
        if file:
            method, headers["Content-Length"] = "POST", str(file.seek(0, os.SEEK_END))
            file.seek(0)
        try:
            return self._http.request(method, self._url + route, body=file, headers=headers, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            raise ServiceError(f"no answer from {self._url} ({cause.__cause__ or cause}); is it running?") from error

    def _ask[Document](self, schema: TypeAdapter[Document], route: str, file: BinaryIO | None = None) -> Document:
        while True:
            answered, response = self._answered, self._send(route, file)
            # A slow model refuses some of this client's connections for as long as the others keep it busy.
            if not (self._retries and "Retry-After" in response.headers and self._answered > answered):
                break
        try:
            if response.status == 200:
                self._answered += 1
                document = schema.validate_json(response.data)
                if isinstance(document, LabelOnly):
                    # A full answer that fails validation must not be read as a bare label, which would drop its flag.
                    LabelOnly.model_validate_json(response.data, extra="forbid")
                return document
            raise ServiceError(Problem.model_validate_json(response.data).detail, response.status)
        except ValidationError:
            message = f"{self._url} answered {response.status} {response.reason}, and not as steadygaze does"
            raise ServiceError(message, response.status if response.status >= 400 else BAD_GATEWAY) from None
