import json
import subprocess
import sys
from base64 import b64decode, b64encode, encodebytes, urlsafe_b64encode
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pictures import ATTACKED, CAT, DATA, ROOT, cat, crops, distance, png_claiming, saved
from serving import program
from tiny import LABELS, stripes


def assert_problem(response, status, cause):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status
    assert cause in response.json()["detail"]


def test_the_example_cat_gets_a_label_a_heatmap_and_no_flag(server, shipped):
    answer = server.http.post("/v1/classify", files={"file": ("cat.jpg", CAT)}).json()
    header, picture = answer["heatmap"]["image"].split(",")
    assert answer == server.classify(CAT).json()
    assert (answer["model"], answer["model_version"]) == ("cifar10", shipped.version)
    assert (answer["defence"], answer["label"], answer["class_index"]) == ("adversarial_training", "cat", 3)
    assert answer["top"][0] == {"label": "cat", "class_index": 3, "confidence": answer["confidence"]}
    assert [answer["flag"][key] for key in ("flagged", "kind", "calibration")] == [False, "none", "photo"]
    assert {view["label"] for view in answer["views"].values()} == {"cat"}
    assert answer["heatmap"]["region"] == [75, 0, 300, 300]
    assert (np.shape(answer["heatmap"]["grid"]), np.max(answer["heatmap"]["grid"])) == ((8, 8), 1)
    assert (header, Image.open(BytesIO(b64decode(picture))).size) == ("data:image/jpeg;base64", (256, 170))


def test_the_attacked_cat_fools_the_sentinel_keeps_its_label_and_is_flagged(server):
    answer = server.classify(ATTACKED).json()
    assert (answer["label"], answer["flag"]["flagged"], answer["flag"]["calibration"]) == ("cat", True, "native")
    assert answer["flag"]["kind"] != "none"
    assert answer["views"]["raw"]["label"] != "cat"


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "image/png", "application/json"])
def test_a_raw_body_is_read_by_its_content(server, content_type):
    assert (
        server.http.post("/v1/classify", content=CAT, headers={"content-type": content_type}).json()["label"] == "cat"
    )


@pytest.mark.parametrize(
    "file", [(DATA / "rotated.heic").read_bytes(), saved(cat().convert("CMYK"), "JPEG")], ids=["heic", "cmyk"]
)
def test_a_wrong_name_or_an_odd_colour_space_changes_nothing(server, file):
    form = {"file": ("猫\n<b>.txt", file, "text/plain")}
    assert server.http.post("/v1/classify", files=form).json()["label"] == "cat"
    assert server.http.post("/v1/heatmap?compare=true", files=form).status_code == 200


def test_options_shape_the_reply(server):
    top = server.classify(CAT, top_k=99).json()["top"]
    confidences = [entry["confidence"] for entry in top]
    assert (len(top), confidences) == (10, sorted(confidences, reverse=True))
    assert sum(confidences) == pytest.approx(1, abs=1e-3)
    assert len(server.classify(CAT, top_k=2).json()["top"]) == 2
    assert server.classify(CAT, heatmap="grid").json()["heatmap"]["image"] is None
    assert server.classify(CAT, heatmap="none").json()["heatmap"] is None


def test_a_callers_rate_changes_its_reply_and_not_the_operators_records(server):
    flags, lines = server.metric("flags_total"), len(server.logged("image flagged"))
    p_value = server.classify(CAT).json()["flag"]["p_value"]
    assert server.classify(CAT, false_alarm_rate=p_value).json()["flag"]["flagged"]
    assert not server.classify(CAT, false_alarm_rate=p_value - 1e-6).json()["flag"]["flagged"]
    assert (server.metric("flags_total"), len(server.logged("image flagged"))) == (flags, lines)


def test_an_image_gets_the_same_answer_alone_and_in_a_batch(server):
    files = [saved(image) for image in crops(20)]
    for file, batched in zip(files, server.batch(files).json()["results"], strict=True):
        alone = server.classify(file).json()
        assert alone["label"] == batched["label"]
        assert alone["confidence"] == pytest.approx(batched["confidence"], abs=2e-3)
        assert alone["flag"].pop("reasons") == batched["flag"].pop("reasons")
        assert alone["flag"] == pytest.approx(batched["flag"], abs=5e-3)
        assert distance(alone["heatmap"]["grid"], batched["heatmap"]["grid"]) < 2e-3


def test_one_corrupt_file_does_not_fail_its_batch(server):
    results = server.batch([CAT, CAT[:900], b"", b"text", png_claiming(20_000, 20_000), ATTACKED]).json()["results"]
    assert [result.get("label") or result["error"]["status"] for result in results] == [
        "cat",
        422,
        422,
        415,
        413,
        "cat",
    ]
    assert [results[index]["flag"]["flagged"] for index in (0, 5)] == [False, True]


@pytest.mark.parametrize("colour", ["black", "white", "gray", "red", "skyblue"])
@pytest.mark.parametrize("size", [(32, 32), (1, 1), (640, 480)])
def test_a_blank_image_gets_no_nan_and_no_confidence(server, colour, size):
    answer = json.loads(server.classify(saved(Image.new("RGB", size, colour))).text, parse_constant=pytest.fail)
    assert max(one["confidence"] for one in (answer, *answer["views"].values())) < 0.12
    assert np.isfinite(np.array([answer["flag"]["shift"], answer["flag"]["attenuation"]], float)).all()
    assert np.isfinite(np.array(answer["heatmap"]["grid"], float)).all()


def test_a_dark_cat_with_a_bright_spot_is_still_a_cat(server):
    dark = (np.asarray(cat()) * 0.3).astype(np.uint8)
    dark[20:50, 100:130] = 255
    assert server.classify(saved(dark)).json()["label"] == "cat"


@pytest.mark.parametrize("route", ["/v1/classify", "/v1/heatmap"])
@pytest.mark.parametrize(
    ("file", "status", "cause"),
    [
        (b"", 422, "empty"),
        (CAT[:5000], 422, "truncated"),
        (b"some words", 415, "not an image"),
        (png_claiming(20_000, 20_000), 413, "megapixels"),
    ],
    ids=["empty", "truncated", "text", "bomb"],
)
def test_a_bad_upload_gets_its_cause(server, route, file, status, cause):
    assert_problem(server.http.post(route, content=file), status, cause)
    assert_problem(server.http.post(route, files={"file": file}), status, cause)


@pytest.mark.parametrize(
    ("parameters", "status", "cause"),
    [
        ({"model": "nope"}, 404, "choose from cifar10, format-1"),
        ({"top_k": 0}, 422, "top_k"),
        ({"heatmap": "png"}, 422, "'overlay', 'grid', 'layers' or 'none'"),
        ({"false_alarm_rate": "nan"}, 422, "false_alarm_rate"),
        ({"false_alarm_rate": 0.001}, 422, "needs 999 photo calibration images"),
        ({"false_alarm": 0.01}, 422, "'false_alarm': no such parameter"),
    ],
)
def test_a_bad_parameter_gets_its_cause(server, parameters, status, cause):
    assert_problem(server.classify(CAT, **parameters), status, cause)


def test_a_rate_too_low_for_any_file_fails_the_batch_and_one_too_low_for_some_fails_those(server):
    assert_problem(server.batch([CAT, ATTACKED], false_alarm_rate=1e-4), 422, "needs 9,999")
    photo, native = server.batch([CAT, ATTACKED], false_alarm_rate=1e-3).json()["results"]
    assert (photo["error"]["status"], native["label"]) == (422, "cat")


def test_a_bad_form_gets_its_cause(server):
    post, multipart = server.http.post, {"content-type": "multipart/form-data; boundary=x"}
    assert_problem(post("/v1/classify", files={"image": CAT}), 422, "-F file=@")
    assert_problem(post("/v1/classify", files={"file": (None, "cat.jpg")}), 422, "-F file=@")
    assert_problem(post("/v1/classify", files=[("file", CAT)] * 2), 422, "/v1/classify/batch")
    assert_problem(post("/v1/classify/batch", content=CAT), 422, "'files'")
    assert_problem(post("/v1/classify", content=CAT, headers=multipart), 400, "malformed")
    assert_problem(server.http.get("/v1/classify"), 405, "/docs")
    assert_problem(server.http.get("/v3"), 404, "/docs")


@pytest.mark.parametrize(
    ("route", "parts", "cause"),
    [
        ("/v1/classify", [("file", CAT), ("model", (None, "nope"))], "add ?model="),
        ("/v1/heatmap", [("false_alarm_rate", (None, "0.5")), ("file", CAT)], "add ?false_alarm_rate="),
        ("/v1/classify/batch", [("files", CAT), ("file", CAT)], "unknown field 'file'"),
        ("/v1/classify", [("file", (None, "x" * 2**21))], "holds text"),
        ("/v1/classify", [("file", CAT), ("note", (None, "x" * 2**21))], "unknown field 'note'"),
    ],
)
def test_no_part_of_a_form_is_ignored(server, route, parts, cause):
    assert_problem(server.http.post(route, files=parts), 422, cause)


def test_v2_refuses_query_parameters(server):
    assert_problem(server.http.post("/v2/models/cifar10/infer?false_alarm_rate=0.5", json={}), 400, "query")


@pytest.mark.parametrize(
    "text",
    [
        b64encode(CAT),
        encodebytes(CAT),
        urlsafe_b64encode(CAT).rstrip(b"="),
        b"data:image/jpeg;base64," + b64encode(CAT),
    ],
    ids=["plain", "wrapped", "url-safe", "data URL"],
)
def test_base64_in_json_gets_the_files_own_answer(server, text):
    expected, document = server.classify(CAT).json(), {"file": text.decode()}
    assert server.http.post("/v1/classify", json=document).json() == expected
    assert server.classify(json.dumps(document).encode("utf-8-sig")).json() == expected
    assert server.http.post("/v1/heatmap", json=document).headers["content-type"] == "image/jpeg"
    first, second, *_ = server.http.post("/v1/classify/batch", json={"files": ["", *[text.decode()] * 20]}).json()[
        "results"
    ]
    assert (first["error"]["status"], second["label"]) == (422, "cat")


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ('{"image": "AAAA"}', 422, "unknown field 'image'"),
        ('{"file": "AAAA", "top_k": 1}', 422, "add ?top_k="),
        ('{"file": "https://example.com/cat.jpg"}', 422, "links are not fetched"),
        ('{"file": "data:image/png,abc"}', 422, "not valid base64"),
        ('{"file": ["AAAA"]}', 422, "no image"),
        ('{"file": "AAAA"', 400, "malformed"),
        ('{"file": ' + "[" * 100_000, 400, "malformed"),
    ],
    ids=range(7),
)
def test_bad_json_gets_its_cause(server, body, status, cause):
    assert_problem(server.classify(body), status, cause)


def test_a_client_that_offers_http2_keeps_its_body(server):
    command = [
        program("curl"),
        "--silent",
        "--http2",
        "-F",
        "file=@examples/cat.jpg",
        *[f"{server.url}/v1/classify"] * 2,
    ]
    assert subprocess.check_output(command, cwd=ROOT) == 2 * server.classify(CAT).content


def test_a_form_that_was_cut_short_is_refused_and_loses_no_file_quietly(server):
    request = server.http.build_request("POST", "/v1/classify/batch", files=[("files", ATTACKED)] * 2)
    cut = {"content": request.read()[:-500], "headers": {"content-type": request.headers["content-type"]}}
    assert_problem(server.http.post("/v1/classify/batch", **cut), 400, "malformed")


def test_the_heatmap_route_draws_on_the_upload_and_compares(server):
    plain, compared = (server.http.post("/v1/heatmap", content=CAT, params={"compare": flag}) for flag in (False, True))
    image, sheet = (Image.open(BytesIO(response.content)) for response in (plain, compared))
    assert plain.headers["content-type"] == compared.headers["content-type"] == "image/jpeg"
    margin = [np.asarray(one.convert("L"))[:, :70].ravel() for one in (image, cat(image.size))]
    assert np.corrcoef(*margin)[0, 1] > 0.98
    assert distance(sheet.crop((12, 56, 236, 205)), cat((224, 149))) < 4
    assert sheet.width > 4 * 224


def test_several_bundles_are_served_at_once_and_their_class_names_stay_text(server):
    models = server.http.get("/v1/models").json()["models"]
    assert [(model["model"], model["input"]["size"]) for model in models] == [("cifar10", 32), ("format-1", 16)]
    results = server.batch(map(saved, stripes(30, seed=1)[0]), model="format-1").json()["results"]
    assert {result["label"] for result in results} == set(LABELS)
    assert all(server.metric("predictions_total", model="format-1", label=label) for label in LABELS)


def test_metrics_count_what_happened(server, shipped):
    series = [
        ("requests_total", {"route": "/v1/classify", "status": "200"}),
        ("requests_total", {"route": "/v1/classify", "status": "415"}),
        ("requests_total", {"route": "other"}),
        ("predictions_total", {"model": "cifar10", "label": "cat"}),
        ("images_total", {"model": "cifar10"}),
        ("flags_total", {"model": "cifar10"}),
        ("batch_size_sum", {"model": "cifar10"}),
        *(("stage_seconds_count", {"stage": stage}) for stage in ("decode", "queue", "inference", "render")),
    ]
    before = [server.metric(name, **labels) for name, labels in series]
    for file in (CAT, CAT, ATTACKED, b"text"):
        server.classify(file)
    server.http.get("/made/up")
    after = [server.metric(name, **labels) for name, labels in series]
    assert np.subtract(after, before).tolist() == [3, 1, 1, 3, 3, 1, 3, 3, 3, 3, 3]
    assert server.metric("model_info", model="cifar10", version=shipped.version) == 1
    assert server.metric("queue_depth") == 0


def test_the_probes_and_the_docs_answer(server):
    assert [server.http.get(path).status_code for path in ("/healthz", "/readyz", "/docs")] == [200] * 3


def test_schemathesis_finds_no_500_and_no_breach_of_the_schema(server, tmp_path):
    """Random bytes are never an image, so a hook swaps in real ones to reach the successful replies too."""
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", checks]
    before = server.metric("predictions_total")
    result = subprocess.run(
        [*command, "--max-examples", "40", "--seed", "1", "--phases", "examples,coverage,fuzzing"],
        cwd=tmp_path,
        env={"SCHEMATHESIS_HOOKS": "schemathesis_hooks", "PYTHONPATH": str(ROOT / "tests" / "support")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert server.metric("predictions_total") > before + 10
