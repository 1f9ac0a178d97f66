"""Open a model by what its name looks like. PyTorch is imported only for those that need it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from steadygaze.errors import ParameterError
from steadygaze_training.exportable import Exportable
from steadygaze_training.importing.onnx_file import import_onnx
from steadygaze_training.importing.preprocessing import Preprocessing
from steadygaze_training.importing.source import Source

if TYPE_CHECKING:
    from steadygaze_training.checkpoint import Checkpoint

WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".tar", ".bin", ".ckpt")

log = logging.getLogger(__name__)


def _checkpoint(source: Source) -> "Checkpoint":
    from steadygaze_training.checkpoint import Checkpoint
    from steadygaze_training.importing.pytorch import import_pytorch

    path = Path(source.name)
    if path.suffix.lower() not in WEIGHTS_SUFFIXES and not path.is_file():
        return import_pytorch(source)
    if not Checkpoint.is_one(path):
        raise ParameterError(
            f"{path} is not a steadygaze checkpoint. Weights alone do not say which network they are for, so name its "
            f"architecture: resnet50 {source.prefix}weights FILE"
        )
    if source.weights or source.given != Preprocessing():
        raise ParameterError(f"{path} is a steadygaze checkpoint, which has its own weights and preprocessing")
    return Checkpoint.load(path)


def open_network(name: str) -> "Checkpoint":
    """A checkpoint, or a published network at the size that it was trained at."""
    return _checkpoint(Source(name, test_size=False))


def open_source(source: Source) -> Exportable:
    source.given.check(source.prefix)
    log.info("loading %s", source.name)
    if source.name.lower().endswith(".onnx"):
        if source.weights:
            raise ParameterError(f"an ONNX file has its own weights; leave {source.prefix}weights out")
        return import_onnx(source)
    from steadygaze_training.tracing.networks import exportable

    checkpoint = _checkpoint(source)
    labels = source.labels_for(len(checkpoint.description.labels), checkpoint.description.labels)
    return exportable(replace(checkpoint, description=checkpoint.description.model_copy(update={"labels": labels})))
