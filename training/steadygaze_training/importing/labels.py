"""Class names: from a user's file, or ImageNet's."""

import ast
import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadygaze.errors import ParameterError
from steadygaze.manifest import MANIFEST_FILE
from steadygaze_training.graphs.shell import MODELS

IMAGENET_CLASSES = 1000
GAP = r"(?P<gap>\s*[:,;=\t]\s*|\s+-\s+|\s+)"
NUMBER_FIRST = re.compile(rf"(?P<index>\d+){GAP}(?P<name>.+)")
NUMBER_LAST = re.compile(rf"(?P<name>.+?){GAP}(?P<index>\d+),?")
HEADING = re.compile(r"(class_?)?(index|id)[,;\t]\w+|\w+[,;\t](class_?)?(index|id)", re.IGNORECASE)
WORDNET_ID = re.compile(r"n\d{8}[\s,:]+(.+)")

log = logging.getLogger(__name__)


class Pairs(list[tuple[Any, Any]]):
    """A mapping as it was written, with any repeated keys."""


def imagenet_labels() -> list[str]:
    """torchvision's ImageNet class names, which are unique: they tell the two cranes and the two maillots apart."""
    return list(json.loads((MODELS / "imagenet" / MANIFEST_FILE).read_bytes())["labels"])


def _is_imagenet(labels: Sequence[str]) -> bool:
    """Whether these are ImageNet's classes in their usual order, however they are spelled."""
    if len(labels) != IMAGENET_CLASSES:
        return False
    pairs = zip(imagenet_labels(), labels, strict=True)
    return sum(usual.lower() in label.lower().replace("_", " ") for usual, label in pairs) > 0.7 * IMAGENET_CLASSES


def folder_aliases(labels: Sequence[str]) -> dict[str, int]:
    """Other folder names for the classes, with their indices. Only ImageNet has any, such as n01440764 and tench."""
    if not _is_imagenet(labels):
        return {}
    spellings = (MODELS / "imagenet-wordnet-ids.txt").read_text().split(), imagenet_labels()
    return {name: index for names in spellings for index, name in enumerate(names)}


def told_apart(labels: Sequence[str]) -> list[str]:
    """Add its index to each name that two classes share."""
    counts = Counter(labels)
    if repeated := [label for label, count in counts.items() if count > 1]:
        log.info("several classes are called %r, so each gets its index added", repeated[0])
    return [f"{label} ({index})" if counts[label] > 1 else label for index, label in enumerate(labels)]


def _python_literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Dict):
        return Pairs(
            (key and ast.literal_eval(key), _python_literal(one))
            for key, one in zip(node.keys, node.values, strict=True)
        )
    return ast.literal_eval(node)


def _parse(text: str) -> Any:
    """JSON, or a Python dict or list, which is read and never run."""
    try:
        return json.loads(text, object_pairs_hook=Pairs)
    except ValueError:
        return _python_literal(ast.parse(text, mode="eval").body)


def _by_index(pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
    for key, value in pairs:
        if key in ("id2label", "names", "labels", "classes") and isinstance(value, list):
            return _by_index(value) if isinstance(value, Pairs) else value
    if all(type(value) is int for _, value in pairs):
        pairs = [(value, key) for key, value in pairs]
    if not all(str(key).isdecimal() for key, _ in pairs):
        raise ParameterError("maps neither each index to a name nor each name to an index")
    counts = Counter(int(key) for key, _ in pairs)
    if repeated := [index for index, count in counts.items() if count > 1]:
        raise ParameterError(f"gives the index {repeated[0]} twice")
    if missing := [index for index in range(len(pairs)) if index not in counts]:
        raise ParameterError(f"has no name for the index {missing[0]}; the network's outputs are numbered from 0")
    return [name for _, name in sorted(pairs, key=lambda pair: int(pair[0]))]


def _from_lines(lines: list[str]) -> list[str]:
    if HEADING.fullmatch(lines[0]):
        lines = lines[1:] or [""]
    for pattern in (NUMBER_FIRST, NUMBER_LAST):
        if len(numbered := [match for line in lines if (match := pattern.fullmatch(line))]) == len(lines):
            break
    else:
        return lines
    names, indices = (
        [match["name"].removesuffix(",") for match in numbered],
        [int(match["index"]) for match in numbered],
    )
    if all(len(name) > 1 and name[0] == name[-1] in "'\"" for name in names):
        names = [name[1:-1] for name in names]
    if all(not match["gap"].strip(" ") for match in numbered):
        # Beside a plain space the number may be part of the name, as in "2 stars" or "grade 3".
        repeats = len(set(names)) < len(names) and len(names) != IMAGENET_CLASSES
        if repeats or max(indices) > len(lines) or indices == list(range(1, len(lines) + 1)):
            return lines
    return _by_index(list(zip(indices, names, strict=True)))


def parse_labels(text: str, *, structured: bool = False) -> list[str]:
    """The message of a `ParameterError` from here reads on from the file's name."""
    text = text.strip()
    if structured or text[:1] + text[-1:] == "{}" or re.match(r"\[\s*[\"'\[]", text):
        try:
            names = _parse(text)
        except (ValueError, SyntaxError, RecursionError) as error:
            raise ParameterError("is neither JSON nor a Python dict or list") from error
        if not isinstance(names, list):
            raise ParameterError("is not a list of names, nor a mapping from each index to a name")
        paired = all(type(one) in (list, tuple) and len(one) == 2 and int in map(type, one) for one in names)
        names = _by_index(names) if isinstance(names, Pairs) or paired else names
        # Keras pairs each name with its WordNet id.
        names = [name[1] if type(name) in (list, tuple) and len(name) == 2 else name for name in names]
        if not all(isinstance(name, str) for name in names):
            raise ParameterError("has a class name that is not text")
    else:
        names = _from_lines([line.strip() for line in text.splitlines()] or [""])
    labels = [name.strip() for name in names]
    if all(with_ids := [WORDNET_ID.fullmatch(label) for label in labels]):
        labels = [match[1] for match in with_ids if match]
    if len(labels) < 2 or not all(labels):
        raise ParameterError("needs two or more names, one a line, with no empty line between them")
    if (repeated := [label for label, count in Counter(labels).items() if count > 1]) and len(
        labels
    ) < IMAGENET_CLASSES:
        raise ParameterError(f"names two classes {repeated[0]!r}; tell them apart")
    return told_apart(labels)


def read_labels(path: Path) -> list[str]:
    """Class names in the order of the network's outputs. `imagenet` stands for ImageNet's, unless it names a file."""
    if str(path) == "imagenet" and not path.is_file():
        return imagenet_labels()
    try:
        text = path.read_text("utf-8-sig")
        if "\0" in text:
            raise UnicodeError
        return parse_labels(text, structured=path.suffix.lower() == ".json")
    except UnicodeError as error:
        raise ParameterError(f"{path} is not UTF-8; save it as that") from error
    except ParameterError as error:
        raise ParameterError(f"{path} {error}") from error
