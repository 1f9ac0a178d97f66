import hashlib
import resource
import shutil
import sqlite3
import time
from base64 import b64decode
from contextlib import closing
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import uniform_filter

from pictures import ATTACKED, CAT, DATA, crops
from serving import KEY, OPERATOR, eventually, one_line, reviewing, steadygaze
from steadygaze.errors import DataError
from steadygaze.review.evidence import MAGNIFICATION, magnified_residual
from steadygaze.review.schemas import Filters, Sighted
from steadygaze.review.store import DATABASE, MOST_OF_A_SEARCH, ROW_BYTES, Store

STORED = DATA / "review-format-1"


def entries(server, **filters):
    return server.http.get("/v1/review", params=filters, headers=OPERATOR).raise_for_status().json()["entries"]


def attacked(number, padding=0):
    """Another file with the attacked example's pixels."""
    return ATTACKED + str(number).encode() + bytes(padding)


def whole(folder):
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        rows = dict(database.execute("SELECT id, sha256 FROM uploads"))
    assert {
        int(file.stem): hashlib.sha256(file.read_bytes()).hexdigest() for file in (folder / "uploads").iterdir()
    } == rows
    return len(rows)


def test_a_flag_is_traced_from_the_log_to_its_upload_and_judged(tmp_path):
    file = ATTACKED + b"<script>a payload</script>"
    with reviewing(tmp_path, STEADYGAZE_API_KEYS=f"{KEY} name=shop") as server:
        server.http.headers["X-API-Key"] = KEY
        answer = server.batch([CAT, file]).json()["results"][1]
        (line,) = server.logged("image flagged")
        assert (line["sha256"], line["place"]) == (hashlib.sha256(file).hexdigest(), 1)
        assert (line["model_version"], line["reasons"]) == (answer["model_version"], answer["flag"]["reasons"])
        (entry,) = eventually(lambda: entries(server, sha256=line["sha256"]))
        assert (entry["key"], entry["request_id"], entry["label"]) == ("shop", line["request_id"], "cat")
        route = f"/v1/review/{entry['id']}"
        for method, path in [("GET", "/v1/review"), ("GET", route), ("PATCH", route), ("DELETE", route)]:
            assert server.http.request(method, path).status_code == 401
        assert server.http.post("/v1/classify", content=CAT, headers=OPERATOR).status_code == 401
        reply = server.http.get(route, headers=OPERATOR)
        assert (reply.json()["answer"]["flag"], reply.headers["cache-control"]) == (answer["flag"], "no-store")
        for url in reply.json()["pictures"].values():
            content = b64decode(url.partition(",")[2])
            assert (Image.open(BytesIO(content)).format, b"payload" in content) == ("JPEG", False)
        assert server.http.patch(route, json={"verdict": "harmless"}, headers=OPERATOR).status_code == 204
        server.classify(file)
        eventually(lambda: [one["times"] for one in entries(server, verdict="harmless")] == [2])
        assert not entries(server, verdict="unreviewed") + entries(server, reason="conflict") + entries(server, key="x")
        assert [one.read_bytes() for one in Store(tmp_path).harmless()] == [file]
        assert [server.http.delete(route, headers=OPERATOR).status_code for _ in range(2)] == [204, 404]
        assert (whole(tmp_path), b"base64" in (tmp_path / DATABASE).read_bytes()) == (0, False)


def test_nothing_is_kept_or_shown_by_default(server):
    assert server.http.get("/v1/review", headers=OPERATOR).status_code == 403


def test_two_workers_share_a_bounded_store_that_survives_a_kill(tmp_path):
    with reviewing(tmp_path, "--workers", 2, "--keep-mib", 1) as server:
        for number in range(12):
            server.http.post("/v1/classify", content=attacked(number, 100_000), headers={"Connection": "close"})
        eventually(lambda: server.metric("flagged_uploads_total", outcome="kept") == 12)
        assert 2 < whole(tmp_path) < 8
        assert sum(file.stat().st_size for file in tmp_path.rglob("*.*")) <= 2**20 + 2**15
        server.batch([attacked(number) for number in range(20, 60)])
        for process in [server.process, *server.process.children(recursive=True)]:
            process.kill()
    (tmp_path / "uploads" / "999.upload").write_bytes(b"half")
    min((tmp_path / "uploads").iterdir(), key=lambda file: int(file.stem)).unlink()
    Store(tmp_path).tidy()
    assert whole(tmp_path)


def test_a_full_disk_or_a_locked_store_delays_no_reply(tmp_path):
    with reviewing(tmp_path) as server:
        with closing(sqlite3.connect(tmp_path / DATABASE)) as lock:
            lock.execute("BEGIN EXCLUSIVE")
            assert server.classify(attacked(0)).json()["flag"]["flagged"]
            assert not server.metric("flagged_uploads_total")
        eventually(lambda: entries(server))
        unlimited = server.process.rlimit(resource.RLIMIT_FSIZE)
        server.process.rlimit(resource.RLIMIT_FSIZE, (100_000, unlimited[1]))
        assert server.classify(attacked(1, 200_000)).status_code == 200
        eventually(lambda: server.metric("flagged_uploads_total", outcome="failed"))
        server.process.rlimit(resource.RLIMIT_FSIZE, unlimited)
        server.classify(attacked(2))
        eventually(lambda: len(entries(server)) == 2)
        assert (whole(tmp_path), len(server.logged("flagged uploads cannot be kept"))) == (2, 1)


def test_a_store_of_format_1_opens_whole(tmp_path):
    store = Store(shutil.copytree(STORED, tmp_path / "store"))
    store.create()
    store.tidy()
    found = store.entries(Filters()).entries
    assert sorted(entry.verdict for entry in found) == ["attack", "harmless"]
    assert [store.evidence(entry.id).answer.label for entry in found] == [entry.label for entry in found]
    assert whole(tmp_path / "store") == 2
    with closing(sqlite3.connect(tmp_path / "store" / DATABASE)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(DataError, match="upgrade steadygaze"):
        store.create()


def test_searches_stay_together_in_order_of_suspicion_and_what_goes_first(tmp_path):
    old = Store(shutil.copytree(STORED, tmp_path / "old"))
    model = old.entries(Filters()).entries[0]
    evidence, store = old.evidence(model.id), Store(tmp_path / "new")
    store.create()

    def add(name, search, p_value=0.005, **fields):
        changes = {"sha256": name, "search": search, "p_value": p_value, "reasons": ["pixels"], "key": "a"} | fields
        sighted = Sighted.model_validate(model.model_dump() | {"time": time.time()} | changes)
        assert store.add(sighted, evidence, b"")

    def names():
        return [entry.sha256 for entry in store.entries(Filters()).entries]

    add("alone", "1", 0.001, key="b")
    add("mild", "2")
    add("conflict", "3", 0.6, reasons=["conflict"])
    add("worst", "2", 1e-9)
    assert names() == ["worst", "mild", "conflict", "alone"]
    store.judge(store.entries(Filters(sha256="mild")).entries[0].id, "attack")
    for number in range(MOST_OF_A_SEARCH + 5):
        add(f"copy {number}", "4")
    assert len(names()) == 4 + MOST_OF_A_SEARCH
    Store(tmp_path / "new", 3.5 * (len(evidence.model_dump_json()) + len(model.thumbnail) + ROW_BYTES)).tidy()
    assert sorted(names()) == ["alone", f"copy {MOST_OF_A_SEARCH + 4}", "mild"]
    Store(tmp_path / "new", seconds=0).tidy()
    assert not names()


def test_the_residual_is_what_a_mean_filter_removes():
    (pixels,) = crops(1, size=448)
    expected = (128 + MAGNIFICATION * (pixels - uniform_filter(pixels.astype(float), (3, 3, 1), mode="nearest"))).clip(
        0, 255
    )
    assert np.abs(np.asarray(magnified_residual(pixels)) - expected).max() <= MAGNIFICATION


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--operator-key", KEY, "--api-keys", KEY], "also an API key"), (["--keep-flagged", __file__], "cannot keep")],
)
def test_a_bad_setting_stops_the_start(options, cause):
    assert cause in one_line(steadygaze("serve", "--port", 0, *options))
