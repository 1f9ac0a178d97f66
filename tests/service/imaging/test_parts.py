from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pictures import cat, distance, saved
from steadygaze.errors import DamagedImageError, TooLargeError
from steadygaze.imaging.decode import Header, decode
from steadygaze.imaging.parts import sample_frames
from steadygaze.manifest import InputRule

RULE = InputRule(size=32)
ANIMATED = ["GIF", "PNG", "WEBP", "AVIF"]


def parts(file, rule=RULE, most=12, **limits):
    return Header(BytesIO(file), rule, max_parts=most, **limits).decode()


def animation(form, levels, durations, size=(64, 64), **options):
    first, *rest = (Image.new("RGB", size, (level,) * 3) for level in levels)
    return saved(first, form, save_all=True, append_images=rest, duration=durations, **options)


def levels_of(found):
    return [picture.pixels.mean() for picture in found.pictures]


@pytest.mark.parametrize("size", [(400, 300), (640, 360), (360, 640), (32, 32)])
def test_an_ordinary_photo_is_one_part_and_the_same_square_as_before(size):
    file = saved(cat(size))
    (picture,), seen = parts(file)
    assert np.array_equal(picture.pixels, decode(BytesIO(file), RULE).pixels)
    assert seen == pytest.approx(min(size) / max(size))


@given(st.integers(8, 60), st.floats(1.9, 30), st.booleans(), st.integers(1, 12), st.sampled_from([1, 0.875]))
def test_tiles_are_crops_of_the_picture_and_seen_counts_their_pixels(side, ratio, tall, most, fraction):
    size = (side, int(side * ratio) + 1)[:: 1 if tall else -1]
    image, rule = cat(size), InputRule(size=16, crop_fraction=fraction)
    (pictures, seen), mask = parts(saved(image), rule, most), np.zeros(size[::-1], bool)
    for picture in pictures:
        left, top, width, height = picture.region
        mask[top : top + height, left : left + width] = True
        crop = image.crop((left, top, left + width, top + height)).resize((16, 16))
        assert distance(picture.pixels, crop) < 4
    assert len(pictures) in range(1, most + 1, 2)
    assert (seen, sum(picture.share for picture in pictures)) == pytest.approx((mask.mean(), 1))
    if fraction == 1 and ratio < most - 2:
        assert seen > 0.92


def test_a_model_that_squashes_sees_a_long_picture_whole():
    pictures, seen = parts(saved(cat((600, 100))), InputRule(size=32, resize="bilinear_squash"))
    assert (len(pictures), seen) == (1, 1)


@pytest.mark.parametrize("form", ANIMATED)
def test_frames_count_by_their_time_on_screen(form):
    found = parts(animation(form, [0, 120, 240], [20, 60_000, 980]))
    assert levels_of(found) == pytest.approx([0, 120, 240], abs=3)
    assert [picture.share for picture in found.pictures] == pytest.approx(np.array([20, 60_000, 980]) / 61_000)
    assert ([picture.frame for picture in found.pictures], found.seen) == ([0, 1, 2], 1)


@pytest.mark.parametrize("form", ANIMATED)
def test_a_long_animation_is_sampled_and_each_sample_is_its_own_frame(form):
    found = parts(animation(form, range(0, 250, 5), [50] * 50))
    frames = [picture.frame for picture in found.pictures]
    assert levels_of(found) == pytest.approx(5 * np.array(frames), abs=3)
    assert (frames[0], frames[-1], found.seen) == (0, 49, pytest.approx(len(frames) / 50))
    assert 10 <= len(frames) <= 12


@given(st.lists(st.integers(20, 5000), min_size=1, max_size=80), st.integers(2, 12), st.binary())
def test_any_stretch_of_an_animation_gets_about_its_share_of_the_time(durations, most, file):
    shares = sample_frames(durations, most, file)
    assert len(shares) <= most
    assert sum(shares.values()) == pytest.approx(1)
    for end in range(len(durations)):
        sampled = sum(share for frame, share in shares.items() if frame <= end)
        assert sampled == pytest.approx(sum(durations[: end + 1]) / sum(durations), abs=1 / max(1, most - 2) + 1e-9)


def test_the_sampled_moments_depend_on_the_file():
    assert sample_frames([20] * 500, 12, b"one").keys() != sample_frames([20] * 500, 12, b"other").keys()


def test_an_apngs_cover_is_seen_but_has_no_say():
    found = parts(animation("PNG", [0, 120, 240], [100, 100], default_image=True))
    assert (levels_of(found), [picture.share for picture in found.pictures]) == ([0, 120, 240], [0, 0.5, 0.5])


def test_a_tiffs_pages_keep_their_own_sizes():
    first, *rest = (Image.new("L", size, level) for size, level in (((40, 40), 0), ((300, 100), 120), ((50, 60), 240)))
    found = parts(saved(first, "TIFF", save_all=True, append_images=rest, compression="tiff_lzw"))
    assert levels_of(found) == [0, 120, 120, 120, 240]
    assert [picture.share for picture in found.pictures] == pytest.approx([1 / 3, 1 / 9, 1 / 9, 1 / 9, 1 / 3])


def test_a_pointer_into_a_tiffs_pixels_ends_its_pages():
    file = bytearray(saved(Image.new("L", (1000, 1000), 255), "TIFF"))
    pointer = 10 + 12 * int.from_bytes(file[8:10], "little")
    file[pointer : pointer + 4] = (1000).to_bytes(4, "little")
    assert levels_of(parts(bytes(file))) == [255]


def test_a_long_animations_frames_and_tiles_share_the_limit():
    found = parts(animation("GIF", range(0, 250, 5), [50] * 50, size=(300, 30)))
    assert (len(found.pictures), len({picture.frame for picture in found.pictures})) == (12, 4)


@pytest.mark.parametrize("form", ANIMATED)
def test_too_many_frames_are_refused_before_any_is_decoded(form):
    file = animation(form, [0, 200] * 60, [20] * 120, size=(256, 256))
    assert len(parts(file, most=1, max_pixels=2**20).pictures) == 1
    with pytest.raises(TooLargeError, match="because of its frames"):
        Header(BytesIO(file), RULE, max_parts=12, max_pixels=2**20)


def test_a_later_page_is_held_to_the_limit_too():
    file = saved(
        cat((40, 40)), "TIFF", save_all=True, append_images=[Image.new("1", (3000, 3000))], compression="packbits"
    )
    with pytest.raises(TooLargeError, match="3000 × 3000"):
        Header(BytesIO(file), RULE, max_parts=12, max_pixels=2**20)


def test_a_gif_may_lack_its_trailer_but_not_part_of_a_frame():
    file = saved(cat((64, 64)), "GIF", save_all=True, append_images=[cat((64, 64)).rotate(90)])
    assert len(parts(file[:-1]).pictures) == 2
    with pytest.raises(DamagedImageError, match="truncated"):
        parts(file[:-500])
