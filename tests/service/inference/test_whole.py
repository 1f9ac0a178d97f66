"""Long and animated uploads, and `unsure`, through the service."""

from base64 import b64decode
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pictures import ATTACKED, CAT, DATA, cat, saved
from serving import in_process, serving
from steadygaze import Classifier
from steadygaze.sureness import least_sure, sureness_of
from tiny import LABELS, stripes, write_classes

TOY = DATA / "format-1"


def moving(images, durations):
    first, *rest = map(Image.fromarray, images)
    return saved(first, save_all=True, append_images=rest, duration=durations)


def test_a_strip_gets_the_label_of_most_of_it_and_its_map_lies_there(server):
    pixels, _ = stripes(6, seed=21)
    answer = server.classify(saved(np.hstack(pixels[[0, 1, 3]])), model="format-1").json()
    assert [(part["label"], part["region"]) for part in answer["parts"]] == [
        (LABELS[label], [16 * place, 0, 16, 16]) for place, label in enumerate([0, 1, 0])
    ]
    assert (answer["label"], answer["confidence"], answer["seen"]) == (LABELS[0], pytest.approx(2 / 3, abs=0.02), 1)
    assert answer["heatmap"]["region"][0] in (0, 32)
    red = np.asarray(Image.open(BytesIO(b64decode(answer["heatmap"]["image"].partition(",")[2]))))[..., 0]
    left, middle, right = (third.mean() for third in np.array_split(red, 3, axis=1))
    assert middle + 20 < min(left, right)


def test_a_flash_does_not_decide_an_animation(server):
    pixels, _ = stripes(2, seed=22)
    answer = server.classify(moving(pixels, [20, 60_000]), model="format-1").json()
    assert (answer["label"], answer["heatmap"]["frame"]) == (LABELS[1], 1)
    assert [part["label"] for part in answer["parts"]] == LABELS[:2]


def test_a_flag_on_any_part_flags_the_whole(server, guarded):
    file = moving([np.asarray(cat((32, 32)).rotate(9)), np.asarray(Image.open(BytesIO(ATTACKED)))], [60_000, 20])
    answer = server.classify(file).json()
    assert [part["flag"]["flagged"] for part in answer["parts"]] == [False, True]
    assert answer["flag"] == answer["parts"][1]["flag"]
    withheld = guarded.http.post("/v1/classify", content=file, headers={"X-API-Key": "open-sesame"}).json()
    assert (withheld["label"], "parts" in withheld) == (None, False)


def test_an_animations_frames_are_no_search_but_a_second_animation_is(server):
    def frames(seed):
        noise = np.random.default_rng(seed).integers(-2, 3, (10, 16, 16, 3))
        return moving((stripes(1, seed=23)[0] + noise).clip(0, 255).astype(np.uint8), [50] * 10)

    first, retry, second = (server.classify(frames(seed), model="format-1").json() for seed in (0, 0, 1))
    assert first == retry
    assert (first["probing"], second["probing"]["frozen"]) == ({"near_copies": 0, "frozen": False}, True)
    assert len({part["flag"]["p_value"] for part in second["parts"]}) == 1


def test_parts_count_as_work_in_the_queue():
    strip = saved(cat((32 * 63, 32)))
    with serving("--threads", 1, "--max-queue", 32, "--max-parts", 63) as server, ThreadPoolExecutor(8) as pool:
        assert len(server.classify(strip).json()["parts"]) == server.metric("parts_total") == 63
        statuses = [
            Counter(reply.status_code for reply in pool.map(server.classify, [file] * 8)) for file in (CAT, strip)
        ]
        assert (statuses[0], statuses[1].keys()) == ({200: 8}, {200, 503})
        assert server.metric("queue_depth") == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_parts_count_against_a_keys_rate_limit_and_may_overdraw_it(workers):
    strip = saved(cat((16 * 5, 16)))
    with serving(TOY, "--workers", workers, STEADYGAZE_API_KEYS="one rate=12/day,two rate=12/day") as server:
        server.http.headers["X-API-Key"] = "one"
        assert [len(one["parts"]) for one in server.batch([strip] * 2).json()["results"]] == [5, 5]
        assert [server.classify(CAT).status_code for _ in range(3)] == [200, 200, 429]
        server.http.headers["X-API-Key"] = "two"
        *answered, refused = (server.classify(strip) for _ in range(4))
        assert [reply.status_code for reply in (*answered, refused)] == [200, 200, 200, 429]
        # It owes three images, needs a fourth, and earns one in two hours.
        assert int(refused.headers["retry-after"]) == pytest.approx(4 * 7200, abs=600)


@given(st.integers(0, 2**32), st.sampled_from([0.02, 0.05, 0.2]), st.floats(-1, 1))
def test_the_limits_call_the_stated_share_of_new_images_unsure(seed, rate, correlation):
    measures = np.random.default_rng(seed).multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 8000)
    share = (measures[2000:] < least_sure(measures[:2000].tolist(), rate)).any(1).mean()
    assert share == pytest.approx(rate - (rate * (1 - rate) / 2000) ** 0.5, abs=4 * (rate / 1500) ** 0.5)


def test_a_picture_of_no_class_is_unsure_but_not_flagged_and_an_attack_the_other_way_round(server):
    before = server.metric("unsure_total")
    answers = [server.classify(file).json() for file in (CAT, saved(Image.new("RGB", (64, 64), "teal")), ATTACKED)]
    assert [(one["unsure"], one["flag"]["flagged"]) for one in answers] == [
        (False, False),
        (True, False),
        (False, True),
    ]
    assert server.metric("unsure_total") == before + 1


def test_an_old_bundle_gets_unsure_from_calibrate_and_keeps_its_flag(tmp_path):
    data = write_classes(tmp_path / "data", 120, seed=24)
    assert not in_process("calibrate", TOY, "--data", data, "--only", "unsure", "--out", tmp_path / "new")
    pixels, _ = stripes(90, seed=25)
    blends = (pixels[:-1] // 2 + pixels[1:] // 2)[:30]
    with Classifier(TOY) as old, Classifier(tmp_path / "new") as new:
        before, after, mixed = (
            list(one.classify_many(some)) for one, some in ((old, pixels), (new, pixels), (new, blends))
        )
    assert [one.flag for one in before] == [one.flag for one in after]
    assert {one.unsure for one in before} == {None}
    assert np.mean([one.unsure for one in after]) < 0.15 < 0.5 < np.mean([one.unsure for one in mixed])


@pytest.mark.parametrize(("gain", "lead"), [(1, 3), (1.5, 3), (2.5, 2.2), (4, 1)])
def test_a_lead_counts_for_less_the_more_the_image_was_stretched(gain, lead):
    shares = np.exp([4.0, 1, 0]) / np.exp([4.0, 1, 0]).sum()
    assert sureness_of(shares, shares[None], np.float32(gain), 0.8).lead == pytest.approx(lead)
    assert sureness_of(shares, shares[None], np.float32(gain), None).lead == pytest.approx(3)
