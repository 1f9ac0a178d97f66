"""Turn a request into its uploads, and hold their places in the queue while the client waits."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from io import BytesIO
from tempfile import SpooledTemporaryFile
from typing import BinaryIO, cast

from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect, Request

from steadygaze.errors import ParameterError, RateLimitError
from steadygaze.http.admission import BATCH_WINDOW, Admission
from steadygaze.http.bodies import LARGE_BODY, Body, Spool
from steadygaze.http.forms import MANY, ONE, FormReader, files_in_json, is_json
from steadygaze.inference.assessment import Place, Upload
from steadygaze.inference.model import ServedModel
from steadygaze.keys import Spending
from steadygaze.memory.keeper import KeeperLine
from steadygaze.metrics import Metrics
from steadygaze.settings import Settings

Unpack = Callable[[BinaryIO], list[BinaryIO]]


class Receiver:
    """Large bodies wait in unnamed temporary files, which vanish when their request ends."""

    def __init__(self, settings: Settings, metrics: Metrics, admission: Admission, line: KeeperLine) -> None:
        self._line, self._limited = line, {key.name for key in settings.api_keys or () if key.rate}
        self._settings, self._metrics, self._admission = settings, metrics, admission
        self._spool, self._unpacker = Spool(settings), ThreadPoolExecutor(1, "unpacker")

    @asynccontextmanager
    async def images(
        self, request: Request, model: ServedModel, *, batch: bool = False, unpack: Unpack | None = None
    ) -> AsyncIterator[list[Upload]]:
        """The files of a form or of a JSON document, or the raw body. `unpack` splits a body of another kind."""
        field, most = (MANY if batch else ONE), self._settings.max_files
        multipart = not unpack and request.headers.get("content-type", "").lower().startswith("multipart/form-data")
        body = Body(request, self._settings, self._spool)
        self._admission.check(model, 1, large=body.announced > LARGE_BODY)
        async with AsyncExitStack() as stack:
            stack.callback(self._spool.release, body)
            with self._metrics.timing("receive"):
                async with body.arriving():
                    if multipart:
                        form = await FormReader(request.headers, body.chunks(), field, most).read()
                        stack.push_async_callback(form.close)
                        files = [cast(UploadFile, part).file for part in form.getlist(field)]
                    else:
                        files = await _raw(body, stack)
            if not multipart and not unpack and is_json(files[0]):
                unpack = partial(files_in_json, field=field, most=most)
            large = body.size > LARGE_BODY
            if unpack:
                run = asyncio.get_running_loop().run_in_executor
                with self._admission.place(model, 1, large=large):
                    files = await run(self._unpacker, unpack, files[0]) if large else unpack(files[0])
            elif batch and not multipart:
                raise ParameterError(f"a batch is a multipart form or JSON; send the images in a field named {MANY!r}")
            with self._admission.place(model, len(files), large=large) as queue:
                if (key := request.state.caller.key) in self._limited:
                    queue = await stack.enter_async_context(self._charging(key, len(files), queue))
                yield [Upload(file, request.state.caller, place, queue) for place, file in enumerate(files)]

    @asynccontextmanager
    async def _charging(self, key: str, images: int, queue: Place) -> AsyncIterator[Place]:
        """Charge the key for the uploads now, and at the end for the further parts that were found in them."""
        if wait := await self._line.ask(Spending(key, images)):
            self._metrics.limited(key).inc()
            raise RateLimitError(key, wait)
        further: list[int] = []

        @contextmanager
        def count_more(parts: int) -> Iterator[None]:
            with queue.count_more(parts):
                further.append(parts)
                yield

        try:
            yield queue._replace(count_more=count_more)
        finally:
            if further:
                await self._line.ask(Spending(key, sum(further), done=True))


async def _raw(body: Body, stack: AsyncExitStack) -> list[BinaryIO]:
    if 0 < body.announced <= LARGE_BODY:
        return [BytesIO(b"".join([chunk async for chunk in body.chunks()]))]
    upload = UploadFile(cast(BinaryIO, stack.enter_context(SpooledTemporaryFile(LARGE_BODY))))  # noqa: SIM115
    async for chunk in body.chunks():
        await upload.write(chunk)
    return [upload.file]


@asynccontextmanager
async def while_connected(request: Request) -> AsyncIterator[None]:
    """Cancel the block, and with it the images that wait in a queue, if the client goes away."""

    async def watch(deadline: asyncio.Timeout) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch(deadline))
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError as error:
        raise ClientDisconnect from error


async def for_each[Result](
    work: Callable[[Upload], Awaitable[Result]], uploads: list[Upload], width: int
) -> list[Result]:
    """Process a few files at a time, so that other requests do not have to wait for a whole batch."""
    window = asyncio.Semaphore(max(BATCH_WINDOW, width))

    async def in_turn(upload: Upload) -> Result:
        async with window:
            return await work(upload)

    tasks = [asyncio.create_task(in_turn(upload)) for upload in uploads]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
