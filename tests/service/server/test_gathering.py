import asyncio
from unittest.mock import Mock, call

from steadygaze.server.gathering import GatheringTransport


def test_one_turns_writes_go_out_together_and_closing_loses_none():
    inner = Mock(["write", "close"])
    inner.is_closing = lambda: inner.close.called

    async def run():
        transport = GatheringTransport(inner)
        transport.write(b"head, ")
        transport.write(b"body")
        await asyncio.sleep(0)
        transport.write(b"last")
        transport.close()
        await asyncio.sleep(0)

    asyncio.run(run())
    assert inner.mock_calls == [call.write(b"head, body"), call.write(b"last"), call.close()]
