"""The `steadygaze` command. It imports only the subcommand that is run, so that help is instant."""

import logging
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextvars import copy_context
from importlib import import_module
from types import ModuleType

from steadygaze.cli.escaping import printable
from steadygaze.errors import SteadygazeError

COMMANDS = {
    "serve": ("steadygaze.cli", "serve bundles over HTTP"),
    "classify": ("steadygaze.cli", "classify files and folders, here or through a running service"),
    "calibrate": ("steadygaze.cli", "copy a bundle, with its p-values set on your own images"),
    "train": ("steadygaze_training", "train a defence on a folder of images, and write its bundle"),
    "protect": ("steadygaze_training", "add heatmaps and the flag to a classifier that you have, as a bundle"),
    "export": ("steadygaze_training", "turn checkpoints into a bundle"),
    "attack": ("steadygaze_training", "write adversarial copies of images, to try the flag on"),
    "evaluate": ("steadygaze_training", "attack a bundle in many ways, and report what gets through"),
    "surrogate": ("steadygaze_training", "train an AlexNet or a VGG, for evaluate to transfer attacks from"),
    "residual": ("steadygaze_training", "train the residual network, which reads attacks from fine image detail"),
    "explain": ("steadygaze_training", "learn the mask that takes an image's label away, and draw it beside Grad-CAM"),
    "study": ("steadygaze_training", "run the two papers' experiments"),
}
TRAIN_EXTRA = {
    *("jinja2", "matplotlib", "ml_dtypes", "onnx", "onnx_ir", "onnxscript", "pyautoattack", "safetensors"),
    *("scipy", "sklearn", "tensorboard", "timm", "torch", "torchvision", "transformers"),
}


def _run(command: ModuleType, arguments: Namespace) -> None:
    from steadygaze.runtime.devices import DEVICE_CHOICE

    DEVICE_CHOICE.set(getattr(arguments, "device", "auto"))
    command.run(arguments)


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    parser = ArgumentParser(prog="steadygaze", description="Serve image classifiers that are hard to fool.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {name: subparsers.add_parser(name, help=text, description=text) for name, (_, text) in COMMANDS.items()}
    name = parser.parse_args(words[:1]).command if not words or words[0] not in COMMANDS else words[0]

    try:
        getattr(import_module(f"{COMMANDS[name][0]}.commands.options"), name)(parsers[name])
        arguments = parser.parse_args(words)
        command = import_module(f"{COMMANDS[name][0]}.commands.{name}")
        logging.basicConfig(format="%(message)s")
        for package in ("steadygaze", "steadygaze_training"):
            logging.getLogger(package).setLevel(logging.INFO)
        # Unwinding on SIGTERM removes a half-written bundle.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        copy_context().run(_run, command, arguments)
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in TRAIN_EXTRA:
            raise
        extra = "onnx" if name == "protect" and error.name != "torch" and ".onnx" in " ".join(words) else "train"
        sys.exit(f"steadygaze: {name} needs the {extra} extra; in a checkout, run: pip install '.[{extra}]'")
    except BrokenPipeError:
        # The reader has gone, as `head` does, and Python would complain again as it flushes on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (SteadygazeError, OSError) as error:
        sys.exit(f"steadygaze: {printable(' '.join(str(error).split()))}")
    except KeyboardInterrupt:
        # An orderly exit would wait for each thread that is still asking a stalled service.
        sys.stdout.flush()
        os._exit(130)
