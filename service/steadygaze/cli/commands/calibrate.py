from argparse import Namespace

from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.calibration import calibrate


def run(arguments: Namespace) -> None:
    bundle = Bundle.open(arguments.bundle)
    rate, overwrite = arguments.false_alarm_rate, arguments.overwrite
    calibrate(bundle, arguments.data, arguments.out, false_alarm_rate=rate, overwrite=overwrite, only=arguments.only)
    print(f"wrote {arguments.out}")
