import socket
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
import redis

from pictures import ATTACKED, CAT, DATA, saved
from serving import eventually, one_line, program, serving, steadygaze
from steadygaze import Classifier, Client
from steadygaze.errors import ServiceError
from tiny import stripes

TOY = DATA / "format-1"
FRESH = {"Connection": "close"}


def copies(count, seed=0, start=0):
    """Near copies of one image, which all get its label."""
    image = stripes(1, seed)[0][0].astype(int)
    noises = (np.random.default_rng(number).integers(-2, 3, image.shape) for number in range(start, start + count))
    return [saved((image + noise).clip(0, 255).astype(np.uint8)) for noise in noises]


def scores(answer):
    return answer["top"], answer["flag"]["p_value"], answer["heatmap"]["grid"], answer["views"]


@pytest.fixture(scope="module")
def conflicting():
    """Two nearly equal images, from either side of the toy's boundary."""
    (first, second), _ = stripes(2, seed=3)
    with Classifier(TOY) as classifier:
        blends = [(first * (1 - share) + second * share).round().astype(np.uint8) for share in np.linspace(0, 1, 40)]
        answers = list(classifier.classify_many(blends))
    place = next(place for place in range(39) if answers[place].label != answers[place + 1].label)
    assert answers[place].probing is None
    return [(saved(blends[one]), answers[one].label) for one in (place, place + 1)]


@contextmanager
def store(port):
    command = [program("redis-server"), "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stdout if "Ready to accept" in line)
            yield
        finally:
            process.terminate()


def test_two_workers_keep_one_memory_for_each_key_and_every_route_obeys_it(conflicting):
    with serving(TOY, "--workers", 2, STEADYGAZE_API_KEYS="one name=shop,two") as server:

        def ask(file, key="one", route="/v1/classify", **parameters):
            return server.http.post(route, content=file, params=parameters, headers=FRESH | {"X-API-Key": key})

        files = copies(14)
        answers = [ask(file, heatmap="grid").json() for file in files]
        assert [one["probing"] for one in answers] == [{"near_copies": n, "frozen": n >= 8} for n in range(14)]
        assert [scores(one) == scores(answers[8]) for one in answers] == [False] * 8 + [True] * 6
        assert scores(ask(files[13], heatmap="grid", false_alarm_rate=0.9).json()) == scores(answers[8])
        assert ask(files[13], "two").json()["probing"] == {"near_copies": 0, "frozen": False}
        tensor = {
            "name": "pixels",
            "datatype": "UINT8",
            "shape": [1, 16, 16, 3],
            "data": stripes(1, 0)[0].ravel().tolist(),
        }
        reply = server.http.post("/v2/models/format-1/infer", json={"inputs": [tensor]}, headers={"X-API-Key": "one"})
        outputs = {one["name"]: one["data"] for one in reply.json()["outputs"]}
        assert (outputs["frozen"], outputs["p_value"]) == ([True], [pytest.approx(answers[8]["flag"]["p_value"])])

        (before, _), (after, label) = conflicting
        ask(before, route="/v1/heatmap")
        answer = ask(after).json()
        assert (answer["label"], answer["flag"]["flagged"], answer["flag"]["reasons"][-1]) == (label, True, "conflict")
        server.http.headers["X-API-Key"] = "two"
        assert server.metric("probing_total", key="shop", finding="conflict") >= 1
        assert server.metric("probing_total", key="key-2") == 0
        assert [entry["key"] for entry in server.logged("many near copies of one image")] == ["shop"]


def test_a_batch_is_frozen_as_single_requests_are(server):
    answers = server.batch(copies(24, seed=5), model="format-1", heatmap="grid").json()["results"]
    frozen = [scores(one) for one in answers if one["probing"]["frozen"]]
    assert frozen == [frozen[0]] * 16


def test_the_two_examples_keep_their_answers(server):
    answers = [server.classify(file, heatmap="grid").json() for _ in range(12) for file in (CAT, ATTACKED)]
    # A graph's last digits depend on how many threads ran it, and only the p-value is not rounded.
    p_values = [one["flag"].pop("p_value") for one in answers]
    assert p_values == pytest.approx(p_values[:2] * 12, rel=1e-4)
    assert answers == answers[:2] * 12
    assert [one["flag"]["flagged"] for one in answers[:2]] == [False, True]


def test_refusing_gives_429_that_a_client_does_not_repeat_and_a_rate_limit_one_that_it_does():
    keys = "one,two name=slow rate=4/s"
    with serving(TOY, "--on-probing", "refuse", STEADYGAZE_API_KEYS=keys) as server:
        with Client(server.url, api_key="one") as client:
            for file in copies(8):
                client.classify(file)
            with pytest.raises(ServiceError, match="9 near copies") as refusal:
                client.classify(copies(1, start=8)[0])
        server.http.headers["X-API-Key"] = "two"
        assert (refusal.value.status, server.metric("requests_total", status="429")) == (429, 1)
        assert server.batch([CAT] * 8).status_code == 200
        limited = server.classify(CAT)
        assert (limited.status_code, limited.headers["retry-after"] in "12") == (429, True)
        with Client(server.url, api_key="two") as client:
            assert client.classify(CAT).label
        assert server.metric("limited_total", key="slow") >= 1


def test_replicas_share_their_memory_and_outlive_its_store():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = TOY, "--memory-url", f"redis://127.0.0.1:{port}"

    def near(server, file):
        return server.classify(file).json()["probing"]["near_copies"]

    with serving(*options) as first:
        assert [near(first, file) for file in copies(2, seed=1)] == [0, 1]
        assert first.metric("memory_unshared_total") == 2
        with store(port), redis.Redis(port=port, protocol=2) as direct:
            eventually(lambda: first.classify(CAT) and first.logged("the memory's store is back"))
            direct.xadd("steadygaze:memory:2", {"event": "not one"})
            assert [near(first, file) for file in copies(3)] == [0, 1, 2]
            with serving(*options) as second:
                answers = [
                    (second, first)[n % 2].classify(file, heatmap="grid").json()
                    for n, file in enumerate(copies(8, start=3))
                ]
                assert [one["probing"]["near_copies"] for one in answers] == list(range(3, 11))
                assert scores(answers[-1]) == scores(answers[-2]) == scores(answers[-3])
        assert near(first, copies(1, start=11)[0]) == 11
        assert len(first.logged("the memory's store is out of reach")) == 2


@pytest.mark.parametrize("keys", ["one two", "one name=a b", "one rate=fast", "name=a"])
def test_a_malformed_key_stops_the_start_and_is_not_shown(keys):
    message = one_line(steadygaze("serve", STEADYGAZE_API_KEYS=keys))
    assert "api_keys" in message
    assert keys not in message
