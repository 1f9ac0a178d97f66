"""Each subcommand's options. They are separate from its work, so that help needs no slow imports."""

from argparse import SUPPRESS, ArgumentParser
from pathlib import Path
from typing import Literal, get_args, get_origin

from steadygaze.cli.arguments import add_bundle, add_bundle_output, add_device, count, number
from steadygaze.defaults import CALIBRATED, FAILED_CHECK, SHIPPED


def serve(parser: ArgumentParser) -> None:
    from steadygaze.settings import Settings

    parser.epilog = "Each option is also a variable: --max-queue is STEADYGAZE_MAX_QUEUE, and so on."
    parser.add_argument(
        "bundles", nargs="*", metavar="BUNDLE", default=SUPPRESS, help="folders, imagenet, or cifar10 (the default)"
    )
    for name, field in Settings.model_fields.items():
        if field.description:
            parser.add_argument(
                f"--{name.replace('_', '-')}",
                default=SUPPRESS,
                choices=get_args(field.annotation) if get_origin(field.annotation) is Literal else None,
                help=field.description + (f" (default: {field.default})" if field.default is not None else ""),
            )


def classify(parser: ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = f"It exits with 1 if a file was bad, and with {FAILED_CHECK} under --fail-on-flag."
    add("paths", type=Path, nargs="+", metavar="PATH", help="images, or folders of them")
    add("--model", metavar="BUNDLE", help=f"a bundle's folder, or with --url a model's name (default: {SHIPPED})")
    add("--url", help="ask this running service; its key goes in the variable STEADYGAZE_API_KEY")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="one object a line: the API's answer, and path")
    form("--csv", action="store_true", help="safe to open in a spreadsheet")
    add("--overlays", type=Path, metavar="DIR", help="save each picture there, under its heatmap")
    add("--fail-on-flag", action="store_true", help=f"exit with {FAILED_CHECK} if any image is flagged")
    add("--false-alarm-rate", type=number(below=1), metavar="RATE", help="(default: the bundle's, or the service's)")
    add("--top-k", type=count, default=5, metavar="N", help="labels in the JSON (default: %(default)s)")
    add("--heatmap", choices=["overlay", "grid", "none"], help="how much of it is in the JSON (default: overlay)")
    add_device(parser)


def calibrate(parser: ArgumentParser) -> None:
    add_bundle(parser)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="trusted images; no labels needed")
    parser.add_argument("--only", nargs="+", choices=CALIBRATED, default=CALIBRATED, help="leave the rest as it is")
    add_bundle_output(parser)
    add_device(parser)
    parser.add_argument(
        "--false-alarm-rate",
        type=number(below=1),
        metavar="RATE",
        help="the lowest rate that you will use; it needs 1 / RATE - 1 images (default: the bundle's)",
    )
