"""The `steadygaze` command. It imports only the subcommand that is run, so that help is instant."""

import logging
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

COMMANDS = {
    "serve": ("steadygaze", "serve bundles over HTTP"),
    "calibrate": ("steadygaze", "copy a bundle, with its p-values set on your own images"),
    "train": ("steadygaze_training", "train a defence on a folder of images, and write its bundle"),
    "export": ("steadygaze_training", "turn checkpoints into a bundle"),
    "attack": ("steadygaze_training", "write adversarial copies of images, to try the flag on"),
}
TRAIN_EXTRA = {"ml_dtypes", "onnx", "onnxscript", "safetensors", "tensorboard", "timm", "torch", "torchvision"}


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    parser = ArgumentParser(prog="steadygaze", description="Serve image classifiers that are hard to fool.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {name: subparsers.add_parser(name, help=text, description=text) for name, (_, text) in COMMANDS.items()}
    name = parser.parse_args(words[:1]).command if not words or words[0] not in COMMANDS else words[0]

    from steadygaze.errors import SteadygazeError

    try:
        command = import_module(f"{COMMANDS[name][0]}.commands.{name}")
        command.configure(parsers[name])
        arguments = parser.parse_args(words)
        logging.basicConfig(format="%(message)s")
        for package in ("steadygaze", "steadygaze_training"):
            logging.getLogger(package).setLevel(logging.INFO)
        # Unwinding on SIGTERM removes a half-written bundle.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        command.run(arguments)
    except ModuleNotFoundError as error:
        if error.name not in TRAIN_EXTRA:
            raise
        sys.exit(f"steadygaze: {name} needs the train extra; in a checkout, run: pip install '.[train]'")
    except (SteadygazeError, OSError) as error:
        sys.exit(f"steadygaze: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
