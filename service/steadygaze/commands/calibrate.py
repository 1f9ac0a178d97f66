from argparse import ArgumentParser, Namespace
from pathlib import Path

from steadygaze.bundle import Bundle
from steadygaze.calibration import calibrate
from steadygaze.commands.arguments import add_bundle, add_bundle_output, number
from steadygaze.flag import DEFAULT_FALSE_ALARM_RATE


def configure(parser: ArgumentParser) -> None:
    add_bundle(parser)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="trusted images; no labels needed")
    add_bundle_output(parser)
    parser.add_argument(
        "--false-alarm-rate",
        type=number(below=1),
        default=DEFAULT_FALSE_ALARM_RATE,
        metavar="RATE",
        help="the lowest rate that you will use; it needs 1 / RATE - 1 images (default: %(default)s)",
    )


def run(arguments: Namespace) -> None:
    bundle = Bundle.open(arguments.bundle)
    rate, overwrite = arguments.false_alarm_rate, arguments.overwrite
    calibrate(bundle, arguments.data, arguments.out, false_alarm_rate=rate, overwrite=overwrite)
    print(f"wrote {arguments.out}")
