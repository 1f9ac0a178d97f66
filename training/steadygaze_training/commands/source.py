"""Turn a model's name and its options into a `Source`."""

from argparse import Namespace
from dataclasses import fields

from steadygaze_training.importing.preprocessing import Preprocessing
from steadygaze_training.importing.source import Source


def source_from(name: str, arguments: Namespace, prefix: str) -> Source:
    """`prefix` starts the names of this model's options."""
    own = {key.removeprefix(prefix): value for key, value in vars(arguments).items() if key.startswith(prefix)}
    own = {key: tuple(value) if isinstance(value, list) else value for key, value in own.items()}
    given = Preprocessing(**{field.name: own[field.name] for field in fields(Preprocessing)})
    dashed = f"--{prefix.replace('_', '-')}"
    return Source(name, own["weights"], given=given, weights_prefix=own["weights_prefix"], prefix=dashed)
