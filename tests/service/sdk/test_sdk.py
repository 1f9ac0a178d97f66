import asyncio
import gc
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from itertools import islice, repeat

import numpy as np
import pytest
import urllib3
from PIL import Image

from pictures import ATTACKED, CAT, DATA, ROOT, cat, crops, saved
from serving import KEY, eventually, serving
from steadygaze import Classification, Classifier, Client, Failure, LabelOnly, SteadygazeError, Withheld
from steadygaze.imaging.convert import as_file
from steadygaze.imaging.decode import decode
from steadygaze.manifest import InputRule

PATH = ROOT / "examples" / "cat.jpg"


@pytest.fixture(scope="module", params=["in process", "over HTTP"])
def interface(request, server):
    with Classifier() if request.param == "in process" else Client(server.url) as opened:
        yield opened


def test_every_form_of_an_image_gets_the_apis_own_answer(interface, server):
    expected, array = Classification.model_validate(server.classify(CAT, top_k=2).json()), np.asarray(cat())
    for image in (PATH, str(PATH), CAT, Image.open(BytesIO(CAT)), array, array / 255):
        answer = interface.classify(image, top_k=2)
        assert (answer.top, answer.flag, answer.heatmap.grid) == (expected.top, expected.flag, expected.heatmap.grid)
    # Only a service has a memory.
    probing = expected.probing if isinstance(interface, Client) else None
    assert interface.classify(CAT, top_k=2) == expected.model_copy(update={"probing": probing})


def test_many_come_back_in_order_and_a_bad_one_fails_alone(interface, server, tmp_path):
    images = list(crops(70))
    answers = list(interface.classify_many([*images, b"words", tmp_path / "none", np.zeros((3, 8, 8)), CAT]))
    for place in (0, 33, 69):
        assert answers[place].flag.p_value == server.classify(saved(images[place])).json()["flag"]["p_value"]
    assert [type(answer) for answer in answers[70:]] == [Failure] * 3 + [Classification]
    assert [answer.error.status for answer in answers[70:73]] == [415, 400, 415]


def test_an_endless_stream_is_read_as_it_is_needed(interface):
    assert [answer.label for answer in islice(interface.classify_many(repeat(ATTACKED)), 2)] == ["cat", "cat"]


def test_mistakes_raise_with_the_cause(interface):
    for image, options, cause in [
        (CAT[:500], {}, "truncated"),
        (np.full((8, 8, 3), 200.0), {}, "floats from 0 to 1"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000, 3)), {}, "megapixels"),
        (None, {}, "a path, bytes"),
        (CAT, {"topk": 1}, "topk"),
        (CAT, {"model": "other"}, "model"),
        (CAT, {"false_alarm_rate": 1e-6}, "calibration images"),
    ]:
        with pytest.raises(SteadygazeError, match=cause):
            interface.classify(image, **options)
    for one in (str(PATH), cat(), np.asarray(cat())):
        with pytest.raises(SteadygazeError, match="list of paths"):
            next(interface.classify_many(one))


def test_use_after_a_fork_or_after_closing_is_refused_and_does_not_hang(server, monkeypatch):
    with Client(server.url) as client, monkeypatch.context() as forked:
        forked.setattr(os, "getpid", lambda: 0)
        with pytest.raises(SteadygazeError, match="process that made it"):
            client.classify(CAT)
    with pytest.raises(SteadygazeError, match="closed"):
        client.classify(CAT)


def turned(form):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(cat((90, 60)), form, exif=exif)


@pytest.mark.parametrize(
    "content",
    [
        *map(turned, ["JPEG", "TIFF", "WEBP", "PNG", "AVIF"]),
        (DATA / "display-p3.heic").read_bytes(),
        (DATA / "rotated.heic").read_bytes(),
        saved(cat((90, 60)).convert("CMYK"), "JPEG"),
        saved(cat((90, 60)).quantize(8), "GIF", transparency=2),
        saved(np.asarray(cat((90, 60)).convert("L")).astype(np.uint16) * 257),
    ],
    ids=range(10),
)
def test_a_pillow_image_looks_as_its_file_does(content):
    rule = InputRule(size=32)
    with Image.open(BytesIO(content)) as image:
        assert np.array_equal(decode(as_file(image), rule).pixels, decode(BytesIO(content), rule).pixels)


def test_it_works_inside_an_event_loop_ignores_the_services_variables_and_leaves_no_thread(monkeypatch, caplog):
    monkeypatch.setenv("STEADYGAZE_ON_FLAG", "withhold")
    before = set(threading.enumerate())

    async def notebook():
        return Classifier().classify(ATTACKED)

    answer = asyncio.run(notebook())
    assert (answer.label, answer.flag.flagged) == ("cat", True)
    assert not [record for record in caplog.records if record.levelname != "INFO"]
    eventually(lambda: gc.collect() is not None and set(threading.enumerate()) <= before, seconds=10)


def test_the_client_sends_its_key_and_model_and_knows_each_kind_of_answer(guarded, terse, server):
    with Client(guarded.url) as keyless, pytest.raises(SteadygazeError, match="API key") as refusal:
        next(keyless.classify_many([CAT]))
    assert refusal.value.status == 401
    with Client(guarded.url, api_key=KEY) as client, Client(terse.url) as other:
        assert [type(one) for one in (*client.classify_many([CAT, ATTACKED]), other.classify(CAT))] == [
            Classification,
            Withheld,
            LabelOnly,
        ]
    with Client(server.url, model="format-1") as client:
        assert client.classify(CAT).model == client.info.model == "format-1"


def test_the_client_waits_as_retry_after_says(server, monkeypatch):
    statuses, bodies, waits, answer = [503, 503, 200, 503, 503], [], [], server.classify(CAT).content

    class Busy(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(statuses.pop(0))
            self.send_header("Retry-After", "7")
            self.end_headers()
            self.wfile.write(answer)

    monkeypatch.setattr(urllib3.util.retry, "time", type("Clock", (), {"sleep": waits.append}))
    with HTTPServer(("127.0.0.1", 0), Busy) as busy:
        threading.Thread(target=busy.serve_forever, args=(0.01,)).start()
        try:
            with Client(f"http://127.0.0.1:{busy.server_port}") as client:
                assert client.classify(CAT).label == "cat"
            assert (waits, bodies) == ([7, 7], [CAT] * 3)
            with (
                Client(f"http://127.0.0.1:{busy.server_port}", retries=1) as client,
                pytest.raises(SteadygazeError, match="503"),
            ):
                client.classify(CAT)
        finally:
            busy.shutdown()


def test_a_client_that_fills_the_queue_itself_does_not_run_out_of_retries():
    with serving("--max-queue", 1) as server, Client(server.url, retries=1, connections=4) as client:
        assert [one.label for one in client.classify_many([CAT] * 4)] == ["cat"] * 4
        assert server.metric("shed_total")


def test_an_absent_service_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with Client(url, retries=0) as client, pytest.raises(SteadygazeError, match=f"no answer from {url}"):
            client.classify(CAT)
