"""Bounds on HTTP connections: how many are open, and how long each may take to send its headers."""

import asyncio
import math
import re
from time import monotonic
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from steadygaze.server.gathering import GatheringTransport
from steadygaze.settings import Settings

# Longer than the minute for which common load balancers reuse a connection.
KEEP_ALIVE_SECONDS = 75
MOST_HEADER_BYTES, MOST_HEADERS = 2**15, 100
MOST_PIPELINED_BYTES = 2**20
END_OF_HEADERS = re.compile(rb"\n\r?\n")


class BoundedParser(h11.Connection):
    """h11 limits only headers that are still incomplete, and never their number."""

    def next_event(self) -> Any:
        if self.their_state is h11.IDLE:
            unread, ended = self.trailing_data
            if not unread and not ended:
                return h11.NEED_DATA
            head = END_OF_HEADERS.split(unread[: MOST_HEADER_BYTES + 1], 1)[0]
            if len(head) > MOST_HEADER_BYTES or head.count(b"\n") > MOST_HEADERS:
                raise h11.RemoteProtocolError("the headers are too large", 431)
        return super().next_event()


class Connections:
    """The connections on which it is the client's turn, from the one that has been silent longest."""

    def __init__(self, settings: Settings) -> None:
        self.limit, self.header_timeout = settings.max_connections, settings.header_timeout
        self.waiting: dict[BoundedProtocol, float] = {}
        """Each with the time at which it is closed."""

    def close_overdue(self) -> None:
        now = monotonic()
        for connection in [connection for connection, deadline in self.waiting.items() if deadline < now]:
            connection.drop()


class BoundedProtocol(H11Protocol):
    """uvicorn's h11 protocol. Its httptools one bounds no header, and loses the body after `Upgrade: h2c`."""

    def __init__(self, bounds: Connections, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._bounds, self._waiting = bounds, bounds.waiting
        self.conn = BoundedParser(h11.SERVER, MOST_HEADER_BYTES)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(GatheringTransport(transport))
        # Refusing the newcomer would let idle connections lock out the health probes.
        if len(self.connections) > self._bounds.limit and self._waiting:
            next(iter(self._waiting)).drop()
        self._waiting[self] = monotonic() + self._bounds.header_timeout
        if len(self.connections) > 2 * self._bounds.limit:
            self.drop()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # uvicorn keeps reading requests that are sent ahead of their turn.
        if self.conn.their_state is not h11.SEND_BODY and len(self.conn.trailing_data[0]) > MOST_PIPELINED_BYTES:
            self.drop()
        self._note_progress()

    def on_response_complete(self) -> None:
        # A refused request's unread body would otherwise stay in memory while the connection is idle.
        self.cycle.body = bytearray()
        super().on_response_complete()
        self._waiting.pop(self, None)
        self._note_progress()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._note_progress()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._note_progress()

    def _note_progress(self) -> None:
        earlier = self._waiting.pop(self, math.inf)
        if self not in self.connections:
            return
        if self.cycle and not self.cycle.response_complete and not self.flow.write_paused:
            if self.conn.their_state is h11.SEND_BODY:
                # The application times the body.
                self._waiting[self] = math.inf
        else:
            # It is idle, not reading, or sending headers or the rest of a refused body. No byte extends a deadline.
            in_headers = self.conn.their_state is h11.IDLE and self.conn.trailing_data[0]
            seconds = self._bounds.header_timeout if in_headers else KEEP_ALIVE_SECONDS
            self._waiting[self] = min(earlier, monotonic() + seconds)

    def drop(self) -> None:
        self._waiting.pop(self, None)
        self.connections.discard(self)
        # Closing would wait for a client that does not read its reply.
        self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._waiting.pop(self, None)
        super().connection_lost(exc)

    def _should_upgrade(self) -> bool:
        """Decline an upgrade without uvicorn's warning, because Java's client asks for one on every connection."""
        return False
