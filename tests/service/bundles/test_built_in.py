"""`imagenet`, with the real download once, and with stand-ins for a hub that fails."""

import socket
import sys
import threading
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files

import numpy as np
import pytest

from pictures import CAT, ROOT, cat, saved
from serving import in_process, one_line, serving, steadygaze
from steadygaze import Classifier
from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.deltas import Kit

CATS = ("tabby", "tiger cat", "Egyptian cat")
# From `steadygaze attack imagenet examples/cat.jpg --norm linf --budget 4/255 --steps 30 --seed 1`.
ATTACKED = (ROOT / "service/steadygaze/http/page/cat-attacked-imagenet.png").read_bytes()
WITHOUT_PYTORCH = "import sys; sys.modules.update(torch=None, onnx=None, safetensors=None, huggingface_hub=None)"
COMMAND = [sys.executable, "-c", f"{WITHOUT_PYTORCH}; from steadygaze.cli.main import main; main()"]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def imagenet(cache):
    with serving("imagenet", command=COMMAND, XDG_CACHE_HOME=cache) as server:
        yield server


@pytest.fixture
def no_network():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{unused.getsockname()[1]}", "no_proxy": "127.0.0.1"}


def test_a_clean_photo_keeps_the_networks_own_label(imagenet):
    answer = imagenet.classify(CAT).json()
    assert answer["label"] == answer["views"]["raw"]["label"] in CATS
    assert [answer["flag"][key] for key in ("flagged", "reasons", "false_alarm_rate")] == [False, [], 0.01]
    assert np.shape(answer["heatmap"]["grid"]) == (7, 7)


def test_an_attacked_photo_is_flagged_and_gets_the_purified_label_on_every_route(imagenet):
    answer = imagenet.classify(ATTACKED, heatmap="layers").json()
    assert answer["views"]["raw"]["label"] != imagenet.classify(CAT).json()["label"] == answer["label"]
    assert answer["label"] == answer["views"]["purified"]["label"] == answer["views"]["smoothed"]["label"] in CATS
    assert answer["heatmap"]["layers"]["answer"] == answer["heatmap"]["layers"]["squeezed"]
    assert answer["flag"]["reasons"]
    assert answer["flag"]["p_value"] < 1e-3
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [b64encode(ATTACKED).decode()]}
    outputs = imagenet.http.post("/v2/models/imagenet/infer", json={"inputs": [tensor]}).json()["outputs"]
    assert outputs[0]["data"] == [answer["label"]] == [imagenet.logged("image flagged")[0]["label"]]
    assert imagenet.http.post("/v1/heatmap?compare=true", content=ATTACKED).status_code == 200


def test_under_reveal_label_a_callers_rate_cannot_probe_the_flag(imagenet, cache, no_network):
    def views_differ(file):
        answer = imagenet.classify(file).json()
        return answer["label"] != answer["views"]["purified"]["label"]

    doubtful = next(filter(views_differ, (saved(cat().crop((left, 20, left + 70, 90))) for left in range(0, 380, 10))))
    open_labels = {imagenet.classify(doubtful, false_alarm_rate=rate).json()["label"] for rate in (0.01, 0.9999)}
    # This start also shows that a second one needs no network.
    with serving("imagenet", "--reveal", "label", XDG_CACHE_HOME=cache, **no_network) as terse:
        hidden_labels = {terse.classify(doubtful, false_alarm_rate=rate).json()["label"] for rate in (0.01, 0.9999)}
    assert (len(open_labels), len(hidden_labels)) == (2, 1)


def test_without_a_network_or_with_a_wrong_download_it_says_so_in_one_line(tmp_path, no_network):
    def refusal(**hub):
        return one_line(steadygaze("serve", "imagenet", "--port", 0, XDG_CACHE_HOME=str(tmp_path / "cache"), **hub))

    assert "the first start needs the network" in refusal(**no_network)
    weights = (
        tmp_path / Kit.model_validate_json((files("steadygaze_models") / "imagenet" / "kit.json").read_bytes()).path
    )
    weights.parent.mkdir(parents=True)
    weights.write_bytes(b"a proxy's sign-in page")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as hub:
        threading.Thread(target=hub.serve_forever).start()
        message = refusal(**no_network | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"})
        hub.shutdown()
    assert "does not match its SHA-256" in message
    assert not list(tmp_path.rglob("manifest.json"))


def test_a_damaged_cache_is_made_again(imagenet, cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", cache)
    (Bundle.open("imagenet").path / "cuda.onnx").write_bytes(b"")
    assert len(Bundle.open("imagenet").read("cuda.onnx")) > 10**7


def test_protect_needs_no_photos_for_this_network_and_refuses_other_preprocessing(
    imagenet, cache, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", cache)
    command = ["protect", "timm/resnet50.a1_in1k", "--out", tmp_path / "mine"]
    assert "for other weights or another preprocessing" in in_process(*command, "--crop-fraction", 0.875)
    assert not in_process(*command)
    with Classifier(tmp_path / "mine") as classifier:
        assert classifier.classify(CAT).flag.p_value == imagenet.classify(CAT).json()["flag"]["p_value"]
