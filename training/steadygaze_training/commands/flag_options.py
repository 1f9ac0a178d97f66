"""The options that `export` and `protect` share."""

from argparse import Namespace
from dataclasses import replace

from steadygaze.errors import DataError
from steadygaze.imaging.folders import find_images
from steadygaze.review.store import Store
from steadygaze_training.export.plan import ExportPlan


def with_flag_options(plan: ExportPlan, arguments: Namespace) -> ExportPlan:
    photos, calibration = find_images(arguments.photos), find_images(arguments.calibration)
    residual = arguments.residual or plan.residual
    harmless = [file for folder in arguments.reviewed for file in Store(folder).harmless()]
    if arguments.reviewed and not harmless:
        raise DataError("no upload in --reviewed has been judged harmless")
    return replace(
        plan, photos=photos, calibration=calibration, harmless=harmless, residual=residual, seed=arguments.seed
    )
