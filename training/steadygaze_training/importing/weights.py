"""Read the tensors of a weights file without running its code, and find a network's own among them."""

import logging
import pickle
import re
import textwrap
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from steadygaze.errors import ParameterError
from steadygaze_training.importing.legacy import inert, is_legacy, load_legacy
from steadygaze_training.importing.source import Source

Tensors = dict[str, Tensor]

# The prefixes that DistributedDataParallel and torch.compile add to each tensor's name.
WRAPPERS = ("module", "_orig_mod")
ONLY_FOR_TRAINING = re.compile(r"aux|criterion|loss|metric|acc|n_averaged", re.IGNORECASE)
NORMALISATION = re.compile(r"(^|\.)((pixel|image|img)_)?(mean|std|mu|sigma)$")
AVERAGED = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])", re.IGNORECASE)
NAMES_SHOWN = 3

log = logging.getLogger(__name__)


class MismatchError(ParameterError):
    pass


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part not in WRAPPERS)


def _flattened(stored: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(stored, Tensor):
        yield _unwrapped(prefix), stored
    elif isinstance(stored, Mapping | list | tuple):
        for key, value in stored.items() if isinstance(stored, Mapping) else enumerate(stored):
            yield from _flattened(value, f"{prefix}{key}.")


def _members(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def read_tensors(path: Path) -> Tensors:
    """Every tensor in the file, named by its path through the nested dicts."""
    advice = "save the weights alone, with torch.save(model.state_dict(), FILE)"
    with path.open("rb") as file:
        start = file.read(32)
    try:
        if is_legacy(start):
            stored = load_legacy(path)
        elif start[8:9] == b"{":
            stored = load_file(path)
        elif not zipfile.is_zipfile(path):
            raise ParameterError(f"{path} is damaged, or is not a weights file; {advice}")
        elif any(name.endswith("/constants.pkl") for name in _members(path)):
            raise ParameterError(f"{path} is a TorchScript program, which is never run; {advice}")
        else:
            unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            with torch.serialization.safe_globals([(inert(name), name) for name in unknown]):
                stored = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ParameterError(
            f"{path} holds something other than weights and plain data, such as code, which is never run, or was "
            f"saved with another pickle protocol than PyTorch's own; {advice}"
        ) from error
    except (
        SafetensorError,
        OSError,
        RuntimeError,
        ValueError,
        EOFError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
    ) as error:
        cause = textwrap.shorten(str(error), 120)
        raise ParameterError(f"{path} is damaged, or is not a weights file ({cause}); {advice}") from error
    if not (tensors := dict(_flattened(stored))):
        raise ParameterError(f"{path} holds no state dict. A whole pickled model is code, which is never run; {advice}")
    return tensors


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN:,} more" * (len(names) > NAMES_SHOWN)
    return ", ".join(list(names)[:NAMES_SHOWN]) + more if names else "nothing"


def _under(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): one for name, one in tensors.items() if name.startswith(prefix)}


def _find_prefix(tensors: Tensors, wanted: Collection[str]) -> str:
    starts = ((name, match.end()) for name in tensors for match in re.finditer(r"^|\.", name))
    counts = Counter(name[:start] for name, start in starts if name[start:] in wanted)
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())] or [""]
    plain = [prefix for prefix in best if not AVERAGED.search(prefix)] or best
    if len(plain) > 1 and counts[plain[0]] > len(wanted) / 2:
        raise ParameterError(f"the file holds several networks; choose one of {_some(plain)} with --weights-prefix")
    if other := [prefix for prefix in best if prefix not in plain]:
        log.info("using the weights under %r; --weights-prefix %s takes their moving average", plain[0], other[0])
    return plain[0]


def under_module(tensors: Tensors, module: str, prefix: str | None) -> Tensors:
    """The tensors of the network that has a top-level module of that name."""
    names = {name[match.end() :] for name in tensors if (match := re.search(rf"(^|\.)(?={module}\.)", name))}
    return _under(tensors, _find_prefix(tensors, names) if prefix is None else f"{_unwrapped(prefix)}.".lstrip("."))


def _check_normalisation(beside: Tensors, source: Source) -> None:
    """A wrapper can hold a normalisation beside the network, which the architecture's own would silently replace."""
    found = {name: one.flatten() for name, one in beside.items() if NORMALISATION.search(name) and one.numel() == 3}
    if found and not (source.given.mean and source.given.std):
        values = "; ".join(
            f"{name} is {' '.join(f'{value:.4g}' for value in one.tolist())}" for name, one in found.items()
        )
        raise ParameterError(
            f"the file has a normalisation of its own ({values}); give {source.prefix}mean and {source.prefix}std"
        )


def fitted(tensors: Tensors, state: Mapping[str, Tensor], head: Collection[str], source: Source) -> Tensors:
    """The tensors for a network with that state dict. Those of its `head` can have any number of classes."""
    wanted = {_unwrapped(name): tensor for name, tensor in state.items()}
    prefix = source.weights_prefix
    start = _find_prefix(tensors, wanted) if prefix is None else f"{_unwrapped(prefix)}.".lstrip(".")
    own = {name: one for name, one in wanted.items() if name.endswith("num_batches_tracked")} | _under(tensors, start)
    spare = [name for name in own if name not in wanted and not ONLY_FOR_TRAINING.search(name.partition(".")[0])]
    _check_normalisation({name: one for name, one in tensors.items() if not name.startswith(start)}, source)
    missing = [name for name in wanted if name not in own]
    # A head such as Sequential(Dropout, Linear) has one layer's tensors under a longer name.
    moved = {(name.partition(".")[0], name.rpartition(".")[2]): name for name in spare}
    targets = {(name.partition(".")[0], name.rpartition(".")[2]): name for name in missing if name in head}
    if len(moved) == len(spare) == len(missing) and moved.keys() == targets.keys():
        own |= {targets[key]: own[name] for key, name in moved.items()}
    elif missing or spare:
        raise MismatchError(f"the file lacks {_some(missing)}; the network has no place for {_some(spare)}")
    for name, tensor in wanted.items():
        if own[name].shape[name in head :] != tensor.shape[name in head :]:
            raise MismatchError(f"{name} is {[*own[name].shape]} in the file, and {[*tensor.shape]} in the network")
    return {name: own[_unwrapped(name)] for name in state}
