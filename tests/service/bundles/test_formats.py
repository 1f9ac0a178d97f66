"""Stored bundles are as earlier releases wrote them. Never export them again, nor record their answers again."""

import json
import shutil

import pytest

from pictures import CAT, DATA, crops, saved
from serving import in_process, serving
from steadygaze import Classifier
from steadygaze.bundles.bundle import Bundle
from steadygaze.errors import BundleError
from steadygaze_training.defence.loading import load_defence
from tiny import stripes

RECORDED = json.loads((DATA / "format-1-answers.json").read_bytes())
FILES = [saved(image) for image in (*stripes(6, seed=3)[0], *crops(3, size=16), *crops(3, size=32))]


def assert_includes(found, expected):
    """Numbers may differ a little, because processors round int8 products differently."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_includes(found[key], value)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_includes(*pair)
    else:
        assert found == (pytest.approx(expected, abs=0.02) if isinstance(expected, float) else expected)


def answers(folder):
    with Classifier(folder, device="cpu") as classifier:
        options = [{"heatmap": "grid", "false_alarm_rate": rate} for rate in (None, 0.5)]
        return [classifier.classify(file, **one).model_dump(mode="json") for file in FILES for one in options]


def rewritten(name, folder, **changes):
    """A copy of a stored bundle, with its manifest in today's format."""
    manifest = Bundle.open(shutil.copytree(DATA / name, folder / name)).manifest.model_dump(mode="json")
    (folder / name / "manifest.json").write_text(
        json.dumps(manifest | {key: change(manifest) for key, change in changes.items()})
    )
    return folder / name


@pytest.mark.parametrize("name", RECORDED)
def test_format_1_gives_the_answers_that_it_gave(name, tmp_path):
    found = answers(DATA / name)
    assert_includes(found, RECORDED[name])
    assert [answer["flag"]["false_alarm_rate"] for answer in found[:2]] == [0.05, 0.5]
    assert {tuple(answer["flag"]["reasons"]) for answer in found} == {(), ("attention",)}
    assert [one | {"model_version": ""} for one in answers(rewritten(name, tmp_path))] == [
        one | {"model_version": ""} for one in found
    ]


def test_format_2_gives_the_answers_that_it_gave():
    assert_includes(answers(DATA / "format-2"), json.loads((DATA / "format-2-answers.json").read_bytes()))


def test_a_protected_bundle_of_format_1_can_still_be_evaluated(stripes_folder, tmp_path):
    options = ["--data", stripes_folder, "--limit", 6, "--only", "everything", "--out", tmp_path]
    assert not in_process("evaluate", DATA / "format-1-protected", *options)
    assert json.loads((tmp_path / "report.json").read_bytes())["setting"]["false_alarm_rate"] == 0.05


def test_a_bundle_without_maps_or_weights_serves_and_says_what_it_lacks(tmp_path):
    folder = rewritten(
        "format-1",
        tmp_path,
        maps=lambda _: False,
        networks=lambda old: [one | {"file": None} for one in old["networks"]],
    )
    with serving(folder) as server:
        assert server.classify(CAT).json()["heatmap"] is None
        assert "no heatmaps" in server.http.post("/v1/heatmap", content=CAT).json()["detail"]
        assert "heatmap" not in server.http.get("/v2/models/format-1").text
    with pytest.raises(BundleError, match="no gradients"):
        load_defence(Bundle.open(folder))


def test_graphs_that_this_release_would_not_run_are_refused(tmp_path):
    def with_a_second(old):
        return {device: graphs | {"second": graphs["main"]} for device, graphs in old["graphs"].items()}

    with pytest.raises(BundleError, match="upgrade steadygaze"):
        Bundle.open(rewritten("format-1", tmp_path, graphs=with_a_second))
