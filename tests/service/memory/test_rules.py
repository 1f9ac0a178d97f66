import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pictures import crops
from steadygaze.memory.events import Addition, Sighting
from steadygaze.memory.index import Index, Query
from steadygaze.memory.radius import DEFAULT_RADIUS, radius_for
from steadygaze.memory.recent import CROWD
from steadygaze.memory.rules import MANY, Memories
from steadygaze.memory.searches import MOST_SEARCHES
from steadygaze.memory.sketch import BITS, Sketcher

SKETCHER = Sketcher(b"secret")
(PHOTO,) = crops(1, size=64)


def copy(image, seed, levels=8):
    return (
        (image + np.random.default_rng(seed).integers(-levels, levels + 1, image.shape)).clip(0, 255).astype(np.uint8)
    )


def junk(seed):
    return np.random.default_rng([seed, 1]).integers(256, size=(16, 16, 3), dtype=np.uint8)


def tell(memories, image, label=0, *, flagged=False, owner="a", time=1000.0, upload=None, radius=DEFAULT_RADIUS):
    sketch = SKETCHER.sketch(image)
    return memories.tell(Sighting(owner, radius, time, sketch, label, flagged, upload or sketch.digest))


@pytest.fixture
def memories():
    return Memories(100, 60)


@given(st.integers(0, 2**32), st.integers(0, BITS))
def test_the_index_gives_the_distances_that_counting_bits_does(seed, flips):
    random = np.random.default_rng(seed)
    first = random.integers(2, size=BITS).astype(bool)
    second = first ^ (random.permutation(BITS) < flips)
    (index := Index(2)).put(1, np.packbits(first).tobytes())
    assert index.distances(np.packbits(second).tobytes(), np.array([1])) == [flips / BITS]


@pytest.mark.parametrize("radius", [0.05, DEFAULT_RADIUS, 0.3])
def test_the_index_finds_nearly_all_that_comparing_with_every_sketch_does(radius):
    copies = SKETCHER.sketches([copy(PHOTO, seed, seed % 150) for seed in range(600)])
    index, everywhere = Index(1000), np.arange(1000)
    for place, one in enumerate(copies[:301]):
        index.put(place, one.bits)
    index.put(301, b"".join(one.bits for one in copies[301:]))
    found = [
        (set(index.near(Query.of(one, radius))), set(index.within(one.bits, radius, everywhere))) for one in copies
    ]
    assert all(near <= within for near, within in found)
    assert sum(len(near) for near, _ in found) > 0.99 * sum(len(within) for _, within in found) > 5000


def test_a_place_that_is_erased_or_used_again_loses_its_sketch():
    sketches, index = SKETCHER.sketches([junk(seed) for seed in range(4)]), Index(3)
    for number, sketch in enumerate(sketches):
        index.put(number % 3, sketch.bits)
    index.erase(np.array([1]))
    assert [index.near(Query.of(one, DEFAULT_RADIUS)).tolist() for one in sketches] == [[], [], [2], [0]]


@pytest.mark.parametrize("size", [8, 32, 50, 224])
def test_an_image_has_the_same_sketch_alone_and_among_others(size):
    images = list(crops(20, size=size))
    assert SKETCHER.sketches(images) == [SKETCHER.sketch(image) for image in images]


def test_sketches_under_another_secret_are_unrelated():
    ours, theirs = (np.unpackbits(np.frombuffer(one.sketch(PHOTO).bits, np.uint8)) for one in (SKETCHER, Sketcher(b"")))
    assert np.mean(ours == theirs) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("change", [lambda x: copy(x, 0, 12), lambda x: x // 2 + 90, lambda x: copy(x // 4, 0, 12)])
def test_a_near_copy_with_another_label_is_a_conflict_for_its_own_caller_alone(memories, change):
    tell(memories, PHOTO)
    assert not tell(memories, change(PHOTO), 1, owner="b").conflict
    assert not tell(memories, junk(0), 1).conflict
    assert tell(memories, change(PHOTO), 1)[:3] == (1, True, False)


def test_a_retry_counts_once_and_keeps_its_answer(memories):
    found = [
        tell(memories, image, label)[:3] for _ in range(2 * MANY) for image, label in ((PHOTO, 0), (copy(PHOTO, 0), 1))
    ]
    assert found == [(0, False, False), (1, True, False)] * 2 * MANY


def test_many_copies_freeze_the_scores_and_a_flag_stays(memories):
    found = [tell(memories, copy(PHOTO, seed)) for seed in range(MANY + 1)]
    assert [(one.near_copies, one.frozen, one.conflict) for one in found] == [
        (n, n == MANY, False) for n in range(MANY + 1)
    ]
    for scores in (b"first", b"second"):
        memories.tell(Addition("a", found[-1].origin, 0, scores, b""))
    assert tell(memories, copy(PHOTO, 20), flagged=True).scores == b"first"
    assert tell(memories, copy(PHOTO, 21)).conflict


def test_neither_junk_nor_short_searches_push_out_a_search(memories):
    for seed in range(2 * MANY):
        tell(memories, copy(PHOTO, seed))
    for seed in range(MOST_SEARCHES + 50):
        assert not tell(memories, junk(seed), time=1001).near_copies
        assert tell(memories, copy(junk(seed), 0), 1, time=1001).conflict
    assert tell(memories, copy(PHOTO, 99), 1, time=1002)[:3] == (2 * MANY, True, True)


@pytest.mark.parametrize(
    "disguise", [lambda x: x[:, ::-1].copy(), lambda x: np.pad(x, ((6, 0), (0, 0), (0, 0)), "edge")[:-6]]
)
@pytest.mark.parametrize("labels", [(0, 1), (0, 0, 0)])
def test_a_search_on_a_disguised_copy_is_remembered_for_the_image_itself(memories, disguise, labels):
    found = [tell(memories, last := copy(disguise(PHOTO), seed), label) for seed, label in enumerate(labels)]
    assert [one.wants_variants for one in found] == [False] * (len(labels) - 1) + [True]
    memories.tell(Addition("a", found[-1].origin, 1, b"", SKETCHER.variants(last)))
    assert tell(memories, copy(PHOTO, 1), 1).conflict


def test_one_uploads_parts_count_once_and_so_does_a_part_that_uploads_share(memories):
    for seed in range(2):
        tell(memories, copy(PHOTO, seed))
    assert not any(tell(memories, copy(PHOTO, seed), upload=b"a frame.").frozen for seed in range(2, 14))
    assert not any(tell(memories, junk(0), upload=bytes([number]) * 8).near_copies for number in range(20))


def test_a_frame_that_had_another_label_is_a_conflict_when_it_comes_alone(memories):
    frames = [(PHOTO, 0), (copy(PHOTO, 0), 1)]
    assert not any(tell(memories, *frame, upload=b"a frame.").conflict for frame in frames * 2)
    assert tell(memories, *frames[1]).conflict


def test_faint_copies_that_are_only_just_near_share_their_frozen_scores(memories):
    frozen = [one for seed in range(40) if (one := tell(memories, copy(PHOTO[::4, ::4] // 4 + 20, seed, 6))).frozen]
    assert len(frozen) > 20
    assert len({one.origin for one in frozen}) == 1


def test_old_images_are_ignored_and_then_erased(memories):
    for seed in range(2 * MANY):
        tell(memories, copy(PHOTO, seed))
    assert tell(memories, PHOTO, 1, time=1061)[:3] == (0, False, False)
    memories.forget(1062)
    assert tell(memories, copy(PHOTO, 50), 1, time=1000).near_copies == 1


def test_a_fixed_cameras_frames_narrow_the_radius():
    assert radius_for(np.stack([junk(seed) for seed in range(50)])) == DEFAULT_RADIUS
    assert 0 < radius_for(np.stack([copy(PHOTO, seed, 40) for seed in range(50)])) < DEFAULT_RADIUS / 2
    assert radius_for(np.stack([copy(PHOTO, seed, 1) for seed in range(50)])) == 0


def blotched(image, seed, levels):
    noise = np.random.default_rng(seed).choice([-levels, levels], (16, 16, 3)).repeat(4, 0).repeat(4, 1)
    return (image + noise).clip(0, 255).astype(np.uint8)


def test_a_dark_images_noisy_copies_are_near_if_they_come_one_after_another():
    def noticed(between):
        memories = Memories(3000, 60)
        for seed in range(20):
            tell(memories, blotched(PHOTO // 3 + 20, seed, 9), owner=str(seed))
            for number in range(between):
                tell(memories, junk(number), owner=str(seed))
            yield tell(memories, blotched(PHOTO // 3 + 20, seed + 20, 9), 1, owner=str(seed)).conflict

    assert sum(noticed(0)) >= 18
    assert sum(noticed(200)) <= 10


def test_a_calibration_on_faint_pages_keeps_the_next_ones_apart():
    form = 200 + blotched(np.full((64, 64, 3), 20), 0, 8)
    pages = np.stack([blotched(form, seed, 8) for seed in range(1, 200)])

    def near(radius):
        memories = Memories(100, 60)
        return np.mean([tell(memories, page, radius=radius).near_copies > 0 for page in pages[100:]])

    assert near(DEFAULT_RADIUS) > 0.9
    assert near(radius_for(pages[:100])) < 0.05


def test_an_image_conflicts_with_a_crowd_of_copies_that_are_each_too_noisy_to_be_near():
    memories = Memories(300, 60)
    for seed in range(200):
        assert not tell(memories, blotched(PHOTO, seed, 30)).near_copies
        tell(memories, junk(seed))
    assert tell(memories, copy(PHOTO, 0), label=1).conflict
    alone = Memories(300, 60)
    for seed in range(200, 200 + CROWD // 2):
        tell(alone, blotched(PHOTO, seed, 30))
    assert not tell(alone, copy(PHOTO, 0), label=1).conflict
