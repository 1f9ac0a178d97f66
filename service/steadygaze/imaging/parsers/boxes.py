"""The items and tracks of a HEIC or AVIF file, which is made of the nested boxes of ISO/IEC 14496-12."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, repeat

from steadygaze.errors import TooLargeError
from steadygaze.imaging.cost import Cost
from steadygaze.imaging.parsers.bits import Bits

Box = tuple[bytes, memoryview]
EMPTY = memoryview(b"")
# libavif finds an item by searching them all. A photo of 200 megapixels has under a thousand.
MAX_ITEMS = 4096
# The boxes that are looked up by type. Decoders disagree on which of two counts.
UNIQUE = b"meta moov pitm iloc iinf iref iprp ipco idat mdia minf stbl stsd stsz stsc stts"


@dataclass
class Item:
    """A coded picture, a picture made from others, or a piece of metadata."""

    kind: bytes = b""
    extents: list[memoryview] = field(default_factory=list)
    properties: list[Box] = field(default_factory=list)
    inputs: list["Item"] = field(default_factory=list, repr=False)
    auxiliaries: list["Item"] = field(default_factory=list, repr=False)
    describes: int = 0
    """How many items it is the metadata of."""
    table: dict[bytes, memoryview] = field(default_factory=dict, repr=False)
    """For a track, the boxes that say where its frames lie, and how long each is shown."""

    @property
    def length(self) -> int:
        return sum(map(len, self.extents))

    def all(self, kind: bytes) -> list[memoryview]:
        return [body for name, body in self.properties if name == kind]


class Container:
    def __init__(self, data: bytes, cost: Cost) -> None:
        self._data, self._cost = memoryview(data), cost
        self.items: list[Item] = []
        self.primary: Item | None = None
        self.tracks: list[Item] = []
        """The first frame of each."""
        top = self._children(self._data)
        if b"mini" in top:
            raise ValueError("its header is of the compact kind")
        if b"meta" in top:
            self.primary = self._read_meta(top[b"meta"])
        for kind, track in self._boxes(top.get(b"moov", EMPTY)):
            if kind == b"trak":
                self._read_track(self._children(track))

    def _boxes(self, data: memoryview) -> Iterator[Box]:
        place = 0
        while place + 8 <= len(data):
            self._cost.add_pieces("boxes")
            (length, kind), header = struct.unpack_from(">I4s", data, place), 8
            if length == 1:
                length, header = int.from_bytes(data[place + 8 : place + 16]), 16
            length = length or len(data) - place
            if length < header:
                return
            yield kind, data[place + header : place + length]
            place += length

    def _children(self, data: memoryview) -> dict[bytes, memoryview]:
        children: dict[bytes, memoryview] = {}
        for kind, body in self._boxes(data):
            if kind in children and kind in UNIQUE.split():
                raise ValueError(f"it has two {kind.decode()} boxes")
            children[kind] = body
        return children

    def _read_meta(self, meta: memoryview) -> Item | None:
        """Read every item, and return the primary one."""
        boxes = self._children(meta[4:])
        self._by_id: dict[int, Item] = {}
        if names := boxes.get(b"iinf"):
            for _, entry in self._boxes(names[8 if names[0] else 6 :]):
                end = 8 if entry[0] > 2 else 6
                item = self._item(int.from_bytes(entry[4:end]))
                if item.kind:
                    raise ValueError("two items have one id")
                item.kind = bytes(entry[end + 2 : end + 6])
        if b"iloc" in boxes:
            self._read_locations(Bits(boxes[b"iloc"]), boxes.get(b"idat", EMPTY))
        if b"iprp" in boxes:
            properties = list(self._boxes(self._children(boxes[b"iprp"])[b"ipco"]))
            for kind, body in self._boxes(boxes[b"iprp"]):
                if kind == b"ipma":
                    self._read_associations(Bits(body), properties)
        if b"iref" in boxes:
            self._read_references(boxes[b"iref"])
        primary = boxes.get(b"pitm")
        return self._item(int.from_bytes(primary[4 : 8 if primary[0] else 6])) if primary else None

    def _item(self, number: int) -> Item:
        self._cost.add_pieces("items")
        if number not in self._by_id:
            if len(self.items) == MAX_ITEMS:
                raise TooLargeError(f"the file has more than {MAX_ITEMS:,} items; save it again")
            self._by_id[number] = Item()
            self.items.append(self._by_id[number])
        return self._by_id[number]

    def _read_locations(self, bits: Bits, inline: memoryview) -> None:
        version = bits.read(32) >> 24
        offset_bits, length_bits, base_bits, index_bits = (8 * bits.read(4) for _ in range(4))
        id_bits = 32 if version == 2 else 16
        for _ in range(bits.read(id_bits)):
            item = self._item(bits.read(id_bits))
            source = inline if version and bits.read(16) & 15 else self._data
            _, base = bits.read(16), bits.read(base_bits)
            for _ in range(bits.read(16)):
                self._cost.add_pieces("items")
                bits.read(index_bits if version else 0)
                start, length = base + bits.read(offset_bits), bits.read(length_bits)
                item.extents.append(source[start:][: length or None])

    def _read_associations(self, bits: Bits, properties: list[Box]) -> None:
        version, flags = bits.read(8), bits.read(24)
        index_bits = 15 if flags & 1 else 7
        for _ in range(bits.read(32)):
            item, count = self._item(bits.read(32 if version else 16)), bits.read(8)
            self._cost.add_pieces("items", count // 2)
            indices = (bits.read(1 + index_bits) % 2**index_bits for _ in range(count))
            item.properties += [properties[index - 1] for index in indices if index]

    def _read_references(self, references: memoryview) -> None:
        id_bits = 32 if references[0] else 16
        for kind, body in self._boxes(references[4:]):
            # A box may claim more references than it holds, and libavif would read on into the next.
            bits = Bits(body)
            source, count = self._item(bits.read(id_bits)), bits.read(16)
            if len(body) != 2 + (1 + count) * id_bits // 8:
                raise ValueError("a list of references has the wrong length")
            for _ in range(count):
                target = self._item(bits.read(id_bits))
                if kind == b"dimg":
                    source.inputs.append(target)
                elif kind == b"auxl":
                    target.auxiliaries.append(source)
                elif kind == b"cdsc":
                    source.describes += 1

    def _read_track(self, track: dict[bytes, memoryview]) -> None:
        if b"meta" in track:
            self._read_meta(track[b"meta"])
        table = track
        for kind in (b"mdia", b"minf", b"stbl"):
            table = self._children(table.get(kind, EMPTY))
        if not table:
            return
        if b"stco" in table and b"co64" in table:
            raise ValueError("a track has two lists of chunks")
        offsets, code = (table[b"co64"], "Q") if b"co64" in table else (table[b"stco"], "I")
        (chunks,), (length, samples) = (
            struct.unpack_from(">I", offsets, 4),
            struct.unpack_from(">II", table[b"stsz"], 4),
        )
        runs, durations = self._column(table[b"stsc"], 3, 1), self._column(table.get(b"stts", EMPTY), 2, 0)
        # The decoders list every frame, by whichever of these counts, before they decode the first.
        listed = max(samples, chunks * max(runs, default=0), sum(durations))
        self._cost.add("frames", memory=128 * listed, nanoseconds=200 * listed + chunks * len(runs))
        if not (chunks and samples):
            return
        (start,) = struct.unpack_from(f">{code}", offsets, 8)
        first = self._data[start:][: length or struct.unpack_from(">I", table[b"stsz"], 12)[0]]
        # The track's header ends with its width and height, in fixed point.
        size = struct.pack(">III", 0, *struct.unpack_from(">H2xH", track[b"tkhd"], 88 if track[b"tkhd"][0] else 76))
        for kind, entry in self._boxes(table[b"stsd"][8:]):
            if kind == b"av01":
                properties = [(b"ispe", memoryview(size)), *self._boxes(entry[78:])]
                self.tracks.append(Item(kind, [first], properties, table=table))

    def samples(self, track: Item) -> Iterator[tuple[memoryview, int]]:
        """Each frame of a track, and its duration."""
        table = track.table
        offsets, code = (table[b"co64"], ">Q") if b"co64" in table else (table[b"stco"], ">I")
        (same,), times = struct.unpack_from(">I", table[b"stsz"], 4), table.get(b"stts", EMPTY)
        lengths = repeat(same) if same else (length for (length,) in struct.iter_unpack(">I", table[b"stsz"][12:]))
        durations = chain.from_iterable(map(repeat, self._column(times, 2, 1), self._column(times, 2, 0)))
        runs = dict(zip(self._column(table[b"stsc"], 3, 0), self._column(table[b"stsc"], 3, 1), strict=True))
        count = duration = 0
        for chunk, (place,) in enumerate(
            islice(struct.iter_unpack(code, offsets[8:]), int.from_bytes(offsets[4:8])), 1
        ):
            self._cost.add_pieces("frames")
            for length in islice(lengths, count := runs.get(chunk, count)):
                self._cost.add_pieces("frames")
                yield self._data[place : place + length], (duration := next(durations, duration))
                place += length

    def _column(self, table: memoryview, columns: int, column: int) -> list[int]:
        rows = max(0, len(table) - 8) // (4 * columns)
        self._cost.add_pieces("frames", rows // 8)
        return [row[column] for row in struct.iter_unpack(f">{columns}I", table[8 : 8 + 4 * columns * rows])]
