"""The output tensors, and the reply that carries them."""

import json
import struct
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from starlette.responses import Response

from steadygaze.errors import BadRequestError, ForbiddenError
from steadygaze.http.open_inference.request import InferRequest
from steadygaze.inference.disclosure import Disclosure
from steadygaze.schemas import ModelInfo

HEADER_LENGTH = "Inference-Header-Content-Length"
NUMPY_TYPES = {"BYTES": "O", "BOOL": "?", "INT64": "<i8", "FP32": "<f4"}


class Tensor(NamedTuple):
    datatype: str
    shape: list[int]
    """For one image."""
    value: Callable[[Disclosure], Any]


def outputs_of(info: ModelInfo, *, label_only: bool) -> dict[str, Tensor]:
    """A withheld image has an empty label, the class -1, and zeros for its scores and its map."""
    least = {
        "label": Tensor("BYTES", [], lambda one: (one.label or "").encode()),
        "class_index": Tensor("INT64", [], lambda one: -1 if one.class_index is None else one.class_index),
    }
    rest = {
        "confidence": Tensor("FP32", [], lambda one: one.reading.probabilities.max()),
        "probabilities": Tensor("FP32", [len(info.labels)], lambda one: one.reading.probabilities),
        "flagged": Tensor("BOOL", [], attrgetter("flag.flagged")),
        "kind": Tensor("BYTES", [], lambda one: one.flag and one.flag.kind.encode()),
        "p_value": Tensor("FP32", [], attrgetter("flag.p_value")),
        "unsure": Tensor("BOOL", [], lambda one: one.label is not None and bool(one.whole.unsure)),
        "seen": Tensor("FP32", [], attrgetter("whole.seen")),
        "near_copies": Tensor("INT64", [], lambda one: one.probing.near_copies if one.probing else 0),
        "frozen": Tensor("BOOL", [], lambda one: bool(one.probing and one.probing.frozen)),
    }
    if info.maps:
        rest["heatmap"] = Tensor("FP32", [-1, -1], lambda one: one.reading.heatmap)
    return least if label_only else least | rest


def wanted_outputs(header: InferRequest, outputs: Mapping[str, Tensor], *, label_only: bool) -> dict[str, bool]:
    """The outputs that the request names, or else all of them, each with whether to send it as binary."""
    binary = bool(header.parameters and header.parameters.binary_data_output)
    wanted = {}
    for output in header.outputs or ():
        if output.name not in outputs:
            refusal = ForbiddenError if label_only else BadRequestError
            raise refusal(f"there is no output {output.name[:80]!r} here; choose from {', '.join(outputs)}")
        own = output.parameters.binary_data if output.parameters else None
        wanted[output.name] = binary if own is None else own
    return wanted or dict.fromkeys(outputs, binary)


def reply(
    about: Mapping[str, str],
    outputs: Mapping[str, Tensor],
    wanted: Mapping[str, bool],
    results: Sequence[Disclosure],
) -> Response:
    entries, tails = [], []
    for name, binary in wanted.items():
        datatype, _, value = outputs[name]
        array = np.array([value(result) for result in results], NUMPY_TYPES[datatype])
        entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if not binary:
            entry["data"] = [text.decode() for text in array] if datatype == "BYTES" else array.ravel().tolist()
        else:
            texts = (struct.pack("<I", len(text)) + text for text in array)
            tails.append(b"".join(texts) if datatype == "BYTES" else array.tobytes())
            entry["parameters"] = {"binary_data_size": len(tails[-1])}
        entries.append(entry)
    head = json.dumps({**about, "outputs": entries}, separators=(",", ":")).encode()
    if not tails:
        return Response(head, media_type="application/json")
    return Response(b"".join([head, *tails]), 200, {HEADER_LENGTH: str(len(head))}, "application/octet-stream")
