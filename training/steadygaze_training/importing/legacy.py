"""Read a weights file in the format from before PyTorch 1.6, which `torch.load` opens only if it may run its code.

The file is five pickles (a magic number, a version, a platform, the content, and the keys of its storages), and then
each storage's length and bytes. No name in a pickle is ever imported, and a pickle handles only plain records.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def inert(name: str) -> type:
    """A stand-in for a class or function that a checkpoint names, such as those of its hyperparameters."""

    class Inert:
        def __new__(cls, *arguments: Any) -> Any:
            # PyTorch puts items only into real dicts, and subclasses of dict are made without arguments.
            return super().__new__(cls) if arguments and "dict" not in name.lower() else OrderedDict()

        def __setstate__(self, state: Any) -> None:
            pass

        def __call__(self, *arguments: Any) -> NoReturn:
            raise pickle.UnpicklingError("it calls a method")

    return Inert


@dataclass(frozen=True)
class _View:
    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BufferedReader, types: dict[str, torch.dtype]) -> None:
        # Python 2 wrote many of these files, and its strings can hold any bytes.
        super().__init__(file, encoding="latin-1")
        self._types = types

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda key, offset, shape, strides, *_: _View(key, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda view, *_: view
            case "torch" | "torch.cuda", _ if name in STORAGES:
                return name
        return inert(f"{module}.{name}")

    def persistent_load(self, identity: Any) -> Any:
        match identity:
            case "storage", str(kind), str(key), _, _, None:
                self._types[key] = STORAGES[kind]
                return key
        raise pickle.UnpicklingError("it holds a model, or a storage of an unknown kind")


def is_legacy(start: bytes) -> bool:
    """Whether a file that begins with these 32 bytes has that format."""
    return start.startswith(pickle.PROTO) and MAGIC in start


def _with_tensors(stored: Any, storages: Mapping[str, Tensor]) -> Any:
    match stored:
        case _View():
            # This refuses a view that reaches outside its storage.
            return storages[stored.key].as_strided(stored.shape, stored.strides, stored.offset)
        case Mapping():
            return {key: _with_tensors(value, storages) for key, value in stored.items()}
        case list() | tuple():
            return [_with_tensors(value, storages) for value in stored]
    return None


def load_legacy(path: Path) -> Any:
    """The file's nested dicts and lists, with their tensors. Everything else is None."""
    types: dict[str, torch.dtype] = {}
    storages = {}
    with path.open("rb") as file:
        *_, stored, keys = (_Unpickler(file, types).load() for _ in range(5))
        for key in keys:
            size = int.from_bytes(file.read(8), "little") * types[key].itemsize
            if size > path.stat().st_size - file.tell():
                raise EOFError("it ends inside a tensor")
            content = torch.empty(size, dtype=torch.uint8)
            file.readinto(content.numpy().data)
            storages[key] = content.view(types[key])
    return _with_tensors(stored, storages)
