from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pictures import ATTACKED, DATA, cat, saved
from serving import eventually, serving, status_of
from steadygaze.http.admission import BATCH_WINDOW, images_ahead


@given(st.lists(st.integers(1, 64), max_size=20), st.integers(1, 64))
def test_the_images_ahead_are_those_of_a_simulated_round_robin(others, images):
    turns, before = deque([*((size, False) for size in others), (images, True)]), 0
    while any(ours for _, ours in turns):
        left, ours = turns.popleft()
        before += 0 if ours else min(left, BATCH_WINDOW)
        turns += [(left - BATCH_WINDOW, ours)] if left > BATCH_WINDOW else []
    assert images_ahead(Counter(others), images) == before


def test_batches_are_shed_by_their_work_and_another_model_is_unaffected():
    options = ["--threads", 1, "--max-queue", 1000, "--max-wait", 0.2]
    with serving("cifar10", DATA / "format-1", *options) as server, ThreadPoolExecutor(16) as pool:
        server.classify(ATTACKED)
        batches = [pool.submit(server.batch, [ATTACKED] * 64) for _ in range(16)]
        eventually(lambda: server.metric("shed_total"))
        assert server.classify(ATTACKED, model="format-1").status_code == 200
        refused = [batch.result() for batch in batches if batch.result().status_code != 200]
        assert 0 < len(refused) < 16
        assert all("s long" in reply.json()["detail"] for reply in refused)


def begin_batch(server, files):
    request = server.http.build_request("POST", "/", files=[("files", file) for file in files])
    headers = {name: request.headers[name] for name in ("content-type", "content-length")}
    return server.begin(headers, request.read(), "/v1/classify/batch?heatmap=none")


def test_a_full_queue_refuses_only_its_own_model():
    options = ["--threads", 1, "--max-queue", 8, "--max-files", 2000]
    with serving("cifar10", DATA / "format-1", *options) as server, begin_batch(server, [ATTACKED] * 2000):
        eventually(lambda: server.metric("queue_depth", model="cifar10"))
        assert [server.classify(ATTACKED, model=name).status_code for name in ("cifar10", "format-1")] == [503, 200]


def test_admitted_batches_finish_while_their_parts_keep_new_requests_out():
    files = [ATTACKED] * 80 + [saved(cat((32 * 31, 32)), "JPEG")] * 4
    with serving("--threads", 1, "--max-queue", 20, "--max-wait", 600, "--max-parts", 31, "--max-files", 84) as server:
        batches = [begin_batch(server, files) for _ in range(2)]
        eventually(lambda: server.metric("queue_depth") > 60)
        assert server.classify(ATTACKED).status_code == 503
        assert list(map(status_of, batches)) == [200, 200]
        assert (server.metric("parts_total"), server.metric("queue_depth")) == (2 * (80 + 4 * 31), 0)


def test_batches_that_turn_out_large_finish_and_keep_out_only_other_batches():
    files = [saved(Image.new("1", (4000, 4000)))] * 16
    with serving("--threads", 1, "--max-queue", 32, "--max-wait", 600) as server:
        batches = [begin_batch(server, files) for _ in range(3)]
        eventually(lambda: server.metric("queue_depth") == 3 * BATCH_WINDOW)
        eventually(lambda: server.batch([ATTACKED] * 2).status_code == 503)
        assert server.classify(ATTACKED).status_code == 200
        assert list(map(status_of, batches)) == [200] * 3
        assert server.batch([ATTACKED] * 2).status_code == 200
