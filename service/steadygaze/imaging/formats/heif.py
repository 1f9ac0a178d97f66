"""HEIC and AVIF, which hold HEVC and AV1 pictures in the same container."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, cast

import pillow_heif
from PIL import AvifImagePlugin
from PIL.ImageFile import ImageFile
from pillow_heif.as_plugin import HeifImageFile

from steadygaze.cpus import usable_cpus
from steadygaze.imaging.cost import Cost
from steadygaze.imaging.formats.base import Format
from steadygaze.imaging.parsers.av1 import frames
from steadygaze.imaging.parsers.boxes import Container, Item
from steadygaze.imaging.profiles import TABLE_END, UNSPECIFIED, charge_for_profile, profile_for_codes, refuse_hdr

DERIVED = (b"grid", b"iden", b"iovl")
ALPHA = (b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha", b"urn:mpeg:hevc:2015:auxid:1", b"urn:mpeg:avc:2015:auxid:1")
# Both codecs work in blocks of up to this side, however thin the picture is.
BLOCK = 64
LAYERS = "tiles, layers or frames"

pillow_heif.register_heif_opener(
    thumbnails=False, depth_images=False, aux_images=False, decode_threads=min(4, usable_cpus())
)
AvifImagePlugin.DEFAULT_MAX_THREADS = min(4, usable_cpus())


class Heif(Format):
    """What the two formats share."""

    def _survey_container(self, shown: Item, container: Container, cost: Cost) -> None:
        self.size = _size(shown)
        # The coded planes are charged apart. Beside them there are two copies of the RGB pixels.
        cost.add_picture(*self.size, pixel_bytes=8)
        for item in container.items:
            # Items can share bytes, and each image gets its own copy of its properties and metadata.
            copied = sum(len(body) for _, body in item.properties)
            if item.kind not in (b"av01", b"hvc1"):
                copied += item.length * max(1, item.describes)
            if item.kind == b"Exif":
                cost.add_exif(self._exif_weight(item) * item.length)
            cost.add("items", memory=3 * copied, nanoseconds=5 * copied + 20_000)
        if sum(item.length for item in container.items if len(item.extents) > 1) > len(self.data):
            raise ValueError("its items overlap")
        # A gain map and the HDR picture made with it have colours of their own, which do not count.
        colours = shown.all(b"colr") + [body for tile in shown.inputs[:1] for body in tile.all(b"colr")]
        codes = [struct.unpack_from(">HH", body, 4) for body in colours if bytes(body[:4]) == b"nclx"]
        self._curve = codes[0][1] if codes else UNSPECIFIED
        self.coded_profile = profile_for_codes(*codes[0]) if codes else None
        for profile in [body[4:] for body in colours if bytes(body[:4]) in (b"prof", b"rICC")][:1]:
            charge_for_profile(bytes(profile[:TABLE_END]), len(profile), cost)

    def _exif_weight(self, exif: Item) -> int:
        return max(1, exif.describes)


class Heic(Heif):
    name, suffixes, plugin = "HEIC", ".heic .heics .heif .heifs .hif", HeifImageFile
    signature = re.compile(rb"....ftyp(he[iv][cxms]|mif1|msf1)", re.DOTALL)

    def survey(self, cost: Cost) -> None:
        container = Container(self.data, cost)
        if not container.primary:
            raise ValueError("it has no still picture")
        self._survey_container(container.primary, container, cost)
        for item in _coded_items(container.primary, b"hvc1", cost):
            # libheif refuses a coded picture that is much larger than its item says.
            configuration = item.all(b"hvcC")[0]
            samples, deep = (1, 1.5, 2, 3)[configuration[16] & 3], configuration[17] & 7
            for _ in range(max(1, _hevc_pictures(_content(item), cost))):
                # Deep samples are held in two bytes, and again in one.
                _charge_for_frame(_padded(*_size(item)), samples * (3 if deep else 1), cost)


class Avif(Heif):
    name, suffixes, plugin = "AVIF", ".avif .avifs", AvifImagePlugin.AvifImageFile
    signature = re.compile(rb"....ftyp(avi[fs]|(mif1|msf1)(....)+?avi[fs])", re.DOTALL)

    def survey(self, cost: Cost) -> None:
        container = self._container = Container(self.data, cost)
        # The brand tells libavif whether to show the still picture or the animation. Without one, either may be shown.
        brand = self.data[8:12]
        coded = [] if brand == b"avif" else list(container.tracks)
        shown = max(coded, key=lambda track: prod(_size(track)), default=container.primary)
        if container.primary and not (brand == b"avis" and coded):
            coded += _coded_items(container.primary, b"av01", cost)
        if not shown:
            raise ValueError("it has no picture")
        self._survey_container(shown, container, cost)
        found = [frame for item in coded for frame in frames(_content(item), cost)]
        if not found:
            raise ValueError("it has no frame")
        if self._curve == UNSPECIFIED:
            refuse_hdr(found[0].curve)
        # libavif scales a frame to the size that its item says, whatever the size of the frame.
        sizes = {(frame.width, frame.height) for frame in found} | set(map(_size, coded))
        for size in sizes:
            cost.add_inner_picture("a coded frame", *size)
        self._frame_limit = max(_padded(*size) for size in sizes)
        for frame in found:
            _charge_for_frame(self._frame_limit, frame.pixel_bytes, cost)

    def timeline(self, cost: Cost) -> list[float]:
        durations: list[float] = []
        for track in self._container.tracks if self.data[8:12] != b"avif" else ():
            samples = list(self._container.samples(track))
            for sample, _ in samples[1:]:
                for frame in frames(sample, cost):
                    cost.add_frame(self.size, self._frame_limit)
                    cost.add_inner_picture("a coded frame", frame.width, frame.height)
                    cost.add("frames", nanoseconds=20 * frame.width * frame.height)
            # The colours' track comes first, and that of the transparency has the same times.
            durations = durations or [max(1, duration) for _, duration in samples]
        return durations or [1]

    def _exif_weight(self, exif: Item) -> int:
        # To change the orientation, Pillow reads every tag and writes it again.
        return 3

    def open(self) -> ImageFile:
        image: Any = super().open()
        image._decoder = _LimitedDecoder(image._decoder, self._frame_limit)
        return cast(ImageFile, image)


@dataclass
class _LimitedDecoder:
    """Holds dav1d to the size that was charged for, since a frame can be larger than its sequence header says.

    Pillow's own limit is one for the whole process, and refuses photos of over 44 megapixels.
    """

    decoder: Any
    frame_limit: int

    def get_frame(self, index: int, *limit: int) -> Any:
        # Pillow 13.0 has no such argument.
        return self.decoder.get_frame(index, *(self.frame_limit for _ in limit))


def _coded_items(primary: Item, codec: bytes, cost: Cost) -> Iterator[Item]:
    """The coded pictures that make up `primary` and its transparency, as often as each is used."""
    waiting = [primary]
    while waiting:
        item = waiting.pop()
        cost.add_pieces(LAYERS, 1 + len(item.inputs) + len(item.auxiliaries) + len(item.properties) // 8)
        cost.add_inner_picture("the image" if item is primary else "a tile or layer", *_size(item))
        if item.kind == codec:
            yield item
        elif item.kind not in DERIVED:
            raise ValueError("a picture is coded in an unsupported way")
        else:
            if item.kind != b"iden" and _canvas(item) > _padded(*_size(item)):
                raise ValueError("it gives two different sizes")
            if item is not primary:
                _charge_for_frame(_padded(*_size(item)), 3, cost)
            waiting += reversed(item.inputs)
        waiting[:0] = filter(_is_alpha, item.auxiliaries)


def _is_alpha(item: Item) -> bool:
    return any(bytes(body[4:68]).startswith(ALPHA) for body in item.all(b"auxC"))


def _size(item: Item) -> tuple[int, int]:
    sizes: list[tuple[int, int]] = [struct.unpack_from(">II", body, 4) for body in item.all(b"ispe")]
    if not sizes:
        raise ValueError("a picture has no size")
    return max(sizes, key=prod)


def _canvas(item: Item) -> int:
    """The pixels that a grid or an overlay is drawn on."""
    content = _content(item)
    return prod(struct.unpack_from(">II" if content[1] & 1 else ">HH", content, 4 if item.kind == b"grid" else 10))


def _content(item: Item) -> memoryview:
    return item.extents[0] if len(item.extents) == 1 else memoryview(b"".join(item.extents))


def _padded(width: int, height: int) -> int:
    return max(width, BLOCK) * max(height, BLOCK)


def _charge_for_frame(pixels: int, pixel_bytes: float, cost: Cost) -> None:
    cost.add(LAYERS, memory=pixels * pixel_bytes, nanoseconds=pixels * 20 + 150_000)


def _hevc_pictures(data: memoryview, cost: Cost) -> int:
    """How many slices say that they are the first of a picture (ITU-T H.265, section 7.3.6)."""
    pictures = place = 0
    while place + 7 <= len(data):
        cost.add_pieces("HEVC units")
        length, kind, _, flags = struct.unpack_from(">IBBB", data, place)
        pictures += kind >> 1 < 32 and flags >> 7
        place += 4 + length
    return pictures
