"""Find and read images in users' folders."""

import logging
import os
import stat
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from steadygaze.cpus import usable_cpus
from steadygaze.errors import DataError, SteadygazeError
from steadygaze.imaging.decode import FORMAT_NAMES, SUFFIXES, Pixels, decode, fingerprint
from steadygaze.manifest import Arrival, InputRule

CHUNK = 256
NAMES_SHOWN = 12
LONGEST_STEM = 230

log = logging.getLogger(__name__)


def _visible(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))


def _is_folder(entry: Path) -> bool:
    """A link into a forbidden place counts as a file, and fails alone. A folder that cannot be entered raises."""
    return os.path.isdir(entry) if stat.S_ISLNK(mode := entry.lstat().st_mode) else stat.S_ISDIR(mode)  # noqa: PTH112


def _skip(folder: Path, error: OSError) -> None:
    log.warning("skipping %r: %s", str(folder), error.strerror)


def images_below(folder: Path, on_unreadable: Callable[[Path, OSError], None] = _skip) -> list[Path]:
    """The images at any depth of a folder, in a stable order. Hidden files and other kinds are ignored."""
    suffixes = {"", *SUFFIXES}
    seen: set[Path] = set()

    def walk(parent: Path) -> Iterator[Path]:
        seen.add(parent.resolve())
        try:
            entries = [(entry, _is_folder(entry)) for entry in _visible(parent)]
        except OSError as error:
            on_unreadable(parent, error)
            return
        for entry, is_folder in entries:
            if is_folder:
                yield from () if entry.resolve() in seen else walk(entry)
            elif entry.suffix.lower() in suffixes:
                yield entry

    return list(walk(folder))


def find_images(paths: Iterable[Path], on_unreadable: Callable[[Path, OSError], None] = _skip) -> list[Path]:
    """The files named, and the images in the folders named."""
    found: list[Path] = []
    for path in paths:
        # `Path.exists` would report a path in a forbidden folder as missing.
        try:
            path.stat()
        except (FileNotFoundError, NotADirectoryError) as error:
            raise DataError(f"{path} does not exist") from error
        inside = images_below(path, on_unreadable) if path.is_dir() else [path]
        if not inside:
            raise DataError(f"{path} holds no {FORMAT_NAMES} files")
        found += inside
    return found


def free_name(folder: Path, stem: str, suffix: str) -> Path:
    """A path that is not taken, not even by a dangling symlink, so that nothing is overwritten or written through."""
    stem = os.fsencode(stem)[:LONGEST_STEM].decode(errors="ignore")
    names = (folder / (f"{stem}-{number}{suffix}" if number > 1 else f"{stem}{suffix}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def class_folders(root: Path) -> dict[str, Path]:
    """The folders in `root` by name. Names are normalised to NFC, because macOS stores them decomposed."""
    if not root.is_dir():
        raise DataError(f"{root} is not a folder")
    return {unicodedata.normalize("NFC", entry.name): entry for entry in _visible(root) if _is_folder(entry)}


def class_indices(labels: Sequence[str], aliases: Mapping[str, int]) -> dict[str, int]:
    """The class index for each name that a class's folder may have."""
    return {**aliases, **{unicodedata.normalize("NFC", label): index for index, label in enumerate(labels)}}


def find_labelled_images(
    root: Path, labels: Sequence[str], aliases: Mapping[str, int] | None = None
) -> dict[Path, int]:
    """The class index of each image in a folder of class folders, which may also be named by `aliases`."""
    folders = class_folders(root)
    indices = class_indices(labels, aliases or {})
    if not folders:
        raise DataError(f"{root} has no class folders, such as {root / labels[0]}")
    if unknown := sorted(folders.keys() - indices.keys()):
        found = {indices.get(name) for name in folders}
        absent = [label for index, label in enumerate(labels) if index not in found]
        raise DataError(
            f"{root} has folders that are not classes of the model: {_some(unknown)}"
            + (f"; the model's classes without a folder are {_some(absent)}" if absent else "")
        )
    return {path: indices[name] for name, folder in folders.items() for path in images_below(folder)}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {len(names) - NAMES_SHOWN:,} more" if names[NAMES_SHOWN:] else "")


class Row(NamedTuple):
    path: Path
    pixels: Pixels
    arrival: Arrival
    second: Pixels | None


def read_images(paths: Sequence[Path], rule: InputRule, second: InputRule | None = None) -> Iterator[Row]:
    """Decode as the service does, in order and in bounded memory. An unreadable file is named and skipped."""

    def read_one(path: Path) -> Row | None:
        try:
            with path.open("rb") as file:
                picture = decode(file, rule, second)
        except (SteadygazeError, OSError) as error:
            log.warning("skipping %r: %s", str(path), error)
            return None
        return Row(path, picture.pixels, picture.arrival, picture.second.pixels if picture.second else None)

    with ThreadPoolExecutor(min(8, usable_cpus())) as pool:
        chunks = (pool.map(read_one, paths[start : start + CHUNK]) for start in range(0, len(paths), CHUNK))
        yield from filter(None, tqdm(chain.from_iterable(chunks), "reading", len(paths), leave=False, disable=None))


@dataclass(frozen=True)
class ImageSet:
    """Images as a model sees them, in memory."""

    paths: list[Path]
    pixels: Pixels
    arrivals: NDArray[np.str_]
    second: Pixels | None = None
    """The images under the members' input rule, if they have their own."""

    @classmethod
    def read(cls, paths: Sequence[Path], rule: InputRule, second: InputRule | None = None) -> Self:
        rows = list(read_images(paths, rule, second))
        if not rows:
            raise DataError("none of the files is a readable image")
        return cls.of(rows)

    @classmethod
    def of(cls, rows: Iterable[Row]) -> Self:
        read, pixels, arrivals, second = zip(*rows, strict=True)
        return cls(list(read), np.stack(pixels), np.array(arrivals), None if second[0] is None else np.stack(second))

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def inputs(self) -> tuple[Pixels, ...]:
        return (self.pixels,) if self.second is None else (self.pixels, self.second)

    @property
    def fingerprints(self) -> list[str]:
        return [fingerprint(image) for image in self.pixels]

    def take(self, indices: Iterable[int]) -> Self:
        chosen = list(indices)
        second = None if self.second is None else self.second[chosen]
        return type(self)([self.paths[index] for index in chosen], self.pixels[chosen], self.arrivals[chosen], second)

    def distinct(self, *, without: Iterable[str] = ()) -> Self:
        """One of each image, leaving out those with the fingerprints `without`."""
        excluded = set(without)
        places = {mark: index for index, mark in enumerate(self.fingerprints) if mark not in excluded}
        return self.take(sorted(places.values()))
