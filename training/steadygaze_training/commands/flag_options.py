"""The options that `export` and `protect` share."""

from argparse import Namespace
from dataclasses import replace

from steadygaze.imaging.folders import find_images
from steadygaze_training.export.plan import ExportPlan


def with_flag_options(plan: ExportPlan, arguments: Namespace) -> ExportPlan:
    photos, calibration = find_images(arguments.photos), find_images(arguments.calibration)
    residual = arguments.residual or plan.residual
    return replace(plan, photos=photos, calibration=calibration, residual=residual, seed=arguments.seed)
