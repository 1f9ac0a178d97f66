import asyncio

from steadygaze.inference.cohorts import Cohorts


def test_callers_of_one_turn_share_one_call_and_a_cancelled_one_harms_nobody():
    calls = []

    def double(items):
        calls.append(list(items))
        return [2 * item for item in items]

    async def run():
        cohorts = Cohorts(double)
        cancelled, *tasks = [asyncio.create_task(cohorts(items)) for items in ([1], [2, 3], [4])]
        await asyncio.sleep(0)
        cancelled.cancel()
        return [*await asyncio.gather(*tasks), await cohorts([5])]

    assert asyncio.run(run()) == [[4, 6], [8], [10]]
    assert calls == [[1, 2, 3, 4], [5]]
