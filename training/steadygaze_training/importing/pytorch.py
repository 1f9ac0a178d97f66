"""Import a PyTorch classifier: from timm, torchvision or transformers, or from the user's own function."""

import json
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from steadygaze.errors import ParameterError, SteadygazeError
from steadygaze_training.batches import to_images
from steadygaze_training.checkpoint import Checkpoint, Description
from steadygaze_training.graphs.running import noise
from steadygaze_training.importing.labels import IMAGENET_CLASSES, imagenet_labels, told_apart
from steadygaze_training.importing.preprocessing import Preprocessing, measured
from steadygaze_training.importing.source import Source
from steadygaze_training.importing.weights import MismatchError, Tensors, fitted, read_tensors, under_module
from steadygaze_training.networks.base import load_tensors
from steadygaze_training.networks.imported import SCRATCH, TRANSFORMING, TRUSTED_FUNCTIONS, Imported

OWN_WEIGHTS = "Its owner's weights"
AMBIGUOUS = (
    "the weights of torchvision's {0} do not record transform_input, which changes its answers. Name it "
    "torchvision:{0}.IMAGENET1K_V1 if it was fine-tuned from those weights, or torchvision:{0}.scratch if not"
)
UNLIKELY_CLASSES = 1009
"""A network is built with this many, to find the tensors of its head by their size."""


class Found(NamedTuple):
    architecture: Imported
    model: nn.Module
    preprocessing: Preprocessing
    labels: list[str] | None = None
    origin: str = OWN_WEIGHTS


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """The libraries raise every kind of exception for a wrong name or a failed download."""
    try:
        yield
    except (SteadygazeError, MemoryError):
        raise
    except Exception as error:
        raise ParameterError(f"cannot load the network {name}: {textwrap.shorten(str(error), 300)}") from error


def _filled(architecture: Imported, tensors: Tensors, source: Source) -> tuple[Imported, nn.Module]:
    """The architecture with as many outputs as `tensors` have, and its model with them loaded."""

    def with_outputs(outputs: int) -> Imported:
        options = (
            architecture.options | {"outputs": outputs} | ({"size": source.given.size} if source.given.size else {})
        )
        return architecture.model_copy(update={"options": options})

    wanted = with_outputs(UNLIKELY_CLASSES).model().state_dict()
    head = [name for name, tensor in wanted.items() if tensor.shape[:1] == (UNLIKELY_CLASSES,)]
    if not head:
        raise ParameterError(f"{architecture} has no classifier")
    own = fitted(tensors, wanted, head, source)
    architecture = with_outputs(len(own[head[0]]))
    load_tensors(model := architecture.model(), own)
    return architecture, model


def _timm_preprocessing(model: Any, *, test_size: bool = False) -> Preprocessing:
    from timm.data import create_transform, resolve_model_data_config  # type: ignore[attr-defined]

    pipeline: Any = create_transform(**resolve_model_data_config(model, use_test_size=test_size))
    return measured(lambda picture: pipeline(picture).numpy())


def _from_timm(name: str, source: Source, tensors: Tensors | None) -> Found:
    import timm

    if tensors:
        if name in TRANSFORMING:
            raise ParameterError(f"{AMBIGUOUS.format(name)}. timm's own is {name}.tv_in1k")
        architecture, model = _filled(Imported(library="timm", name=name), tensors, source)
        return Found(architecture, model, _timm_preprocessing(model))
    config: Any = timm.get_pretrained_cfg(name)
    sized: Any = {"img_size": source.given.size} if source.given.size and config.fixed_input_size else {}
    published: Any = timm.create_model(name, pretrained=True, **sized)
    architecture, model = _filled(Imported(library="timm", name=name), published.state_dict(), source)
    labels = published.pretrained_cfg.get("label_names")
    labels = imagenet_labels() if not labels and published.num_classes == IMAGENET_CLASSES else labels
    preprocessing = _timm_preprocessing(published, test_size=source.test_size and not source.given.size)
    return Found(architecture, model, preprocessing, labels, f"The published weights (licence: {config.license})")


def _from_torchvision(name: str, source: Source, tensors: Tensors | None) -> Found:
    from torchvision.models import get_model, get_model_weights

    name, _, tag = name.partition(".")
    if tensors and name in TRANSFORMING and not tag:
        raise ParameterError(AMBIGUOUS.format(name))
    from_scratch = bool(tensors) and tag == SCRATCH
    weights = get_model_weights(name)["DEFAULT" if from_scratch or not tag else tag.upper()]
    pipeline = weights.transforms()
    preprocessing = measured(lambda picture: pipeline(picture).numpy())
    sized = replace(source, given=replace(source.given, size=source.given.size or preprocessing.size))
    state = tensors or get_model(name, weights=weights).state_dict()
    architecture, model = _filled(
        Imported(library="torchvision", name=name, options={SCRATCH: True} if from_scratch else {}), state, sized
    )
    if tensors:
        return Found(architecture, model, preprocessing)
    return Found(
        architecture, model, preprocessing, weights.meta["categories"], f"torchvision's weights {weights.name}"
    )


def _by_architecture(source: Source) -> Found:
    """A plain name means timm's network. If the weights are not its, torchvision's of that name is tried too."""
    import timm
    from torchvision import models

    library, _, name = source.name.removeprefix("timm/").rpartition(":")
    readers = [_from_timm] * (not library and timm.is_model(name))
    readers += [_from_torchvision] * (
        name.partition(".")[0] in models.list_models(models) and (bool(library) or "." not in name)
    )
    if not readers:
        raise ParameterError(
            f"neither timm nor torchvision has a network {name}"
            if not library
            else f"torchvision has no classifier {name}"
        )
    tensors, faults = read_tensors(source.weights) if source.weights else None, []
    for reader in readers:
        try:
            return reader(name, source, tensors)
        except MismatchError as error:
            faults.append(error)
    raise ParameterError(
        f"the weights are not those of a {name}: {faults[0]}. For a network with layers of your own, give "
        "package.module:function in place of its name"
    )


def _with_own_weights(config: Any, source: Source) -> tuple[Any, dict[str, Any]]:
    """Loaded by transformers itself, which knows the names that its earlier releases gave the tensors."""
    import transformers

    assert source.weights is not None
    tensors = read_tensors(source.weights)
    kind: Any = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    kind = kind[0] if isinstance(kind, tuple) else kind
    tensors = under_module(tensors, kind.base_model_prefix, source.weights_prefix)
    outputs = next(
        (len(one) for name, one in tensors.items() if re.fullmatch(r"classifier\.(\d+\.)?weight", name)), None
    )
    config.num_labels = outputs or config.num_labels
    model, report = kind.from_pretrained(None, config=config, state_dict=tensors, output_loading_info=True)
    return model, report


def _from_transformers(source: Source) -> Found:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    safe: Any = {"trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(source.name, **safe)
    if source.weights:
        model, report = _with_own_weights(config, source)
    else:
        loader = transformers.AutoModelForImageClassification
        model, report = loader.from_pretrained(source.name, output_loading_info=True, **safe)
    if missing := report["missing_keys"]:
        raise ParameterError(
            f"{source.weights or source.name} is not a trained classifier: it has no weights for {min(missing)}"
        )
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(source.name, **safe)
        preprocessing = measured(lambda picture: processor(picture, return_tensors="pt").pixel_values[0].numpy())
    except OSError:
        preprocessing = Preprocessing()
    config, names = model.config, model.config.id2label
    labels = told_apart([str(names[index]) for index in range(len(names))])
    # Entries that start with an underscore hold the folder that the model was loaded from.
    options = json.loads(
        config.to_json_string(use_diff=False),
        object_hook=lambda entries: {key: one for key, one in entries.items() if key[:1] != "_"},
    )
    architecture = Imported(library="transformers", name=config.model_type, options=options)
    (rebuilt := architecture.model()).load_state_dict(model.state_dict())
    origin = OWN_WEIGHTS if source.weights or Path(source.name).exists() else f"The published weights of {source.name}"
    return Found(
        architecture, rebuilt, preprocessing, labels if len(labels) > 1 and labels[0] != "LABEL_0" else None, origin
    )


def _from_function(source: Source) -> Found:
    TRUSTED_FUNCTIONS.set(TRUSTED_FUNCTIONS.get() | {source.name})
    architecture = Imported(library="function", name=source.name)
    model = architecture.model()
    if source.weights:
        load_tensors(model, fitted(read_tensors(source.weights), model.state_dict(), [], source))
    return Found(
        architecture, model, _timm_preprocessing(model) if getattr(model, "pretrained_cfg", None) else Preprocessing()
    )


def import_pytorch(source: Source) -> Checkpoint:
    name = source.name
    with _loading(name):
        if Path(name, "config.json").is_file() or ("/" in name and not name.startswith("timm/")):
            found = _from_transformers(source)
        elif ":" in name and not name.startswith("torchvision:"):
            found = _from_function(source)
        else:
            found = _by_architecture(source)
    rule, *colours = source.preprocessing(found.preprocessing)
    architecture = found.architecture.model_copy(update=dict(zip(("mean", "std", "bgr"), colours, strict=True)))
    if any(isinstance(module, torch.jit.ScriptModule) for module in found.model.modules()):
        raise ParameterError(
            f"{name} is TorchScript, which PyTorch no longer exports; return the original module, or give an ONNX file"
        )
    network, images = architecture.around(found.model.cpu()), to_images(noise(2, rule.size))
    try:
        network.examine(images, len(source.labels or found.labels or []))
        classes = network(images).shape[1]
    except Exception as error:
        cause = textwrap.shorten(str(error), 200)
        raise ParameterError(f"{name} gives no logits for colour images of {rule.size} px: {cause}") from error
    description = Description(
        architecture=architecture.model_copy(update=network.findings),
        labels=source.labels_for(classes, found.labels),
        input=rule,
        training=f"{found.origin}, unchanged. steadygaze trained nothing.",
    )
    return Checkpoint(description, network)
