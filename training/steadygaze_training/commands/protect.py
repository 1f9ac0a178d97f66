"""`steadygaze protect`: make a bundle from a classifier that was trained elsewhere."""

from argparse import Namespace
from dataclasses import replace

from tqdm.contrib.logging import logging_redirect_tqdm

from steadygaze.bundles.writing import check_replaceable
from steadygaze.errors import DataError, ParameterError
from steadygaze.imaging.folders import find_images
from steadygaze_training.commands.flag_options import with_flag_options
from steadygaze_training.commands.source import source_from
from steadygaze_training.export.bundle import export
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.export.protect import BUILT_IN_NETWORK, copy_built_in, protection_plan
from steadygaze_training.exportable import Exportable
from steadygaze_training.importing.labels import read_labels
from steadygaze_training.importing.opening import open_source


def _with_robust(plan: ExportPlan, robust: Exportable, arguments: Namespace) -> ExportPlan:
    from steadygaze_training.commands.budget import budget_from
    from steadygaze_training.export.robust import with_robust_member
    from steadygaze_training.size_profiles import profile_for

    return with_robust_member(plan, robust, budget_from(arguments, profile_for(robust.input.size).threat_model))


def _check(arguments: Namespace) -> None:
    check_replaceable(arguments.out, overwrite=arguments.overwrite)
    if not arguments.robust:
        for key, value in vars(arguments).items():
            if value is not None and (key.startswith("robust_") or key in ("norm", "budget")):
                raise ParameterError(f"--{key.replace('_', '-')} goes with --robust")
    others = arguments.photos or arguments.calibration or arguments.reviewed or arguments.residual or arguments.robust
    if arguments.data:
        find_images([arguments.data])
    elif others or arguments.source.removeprefix("timm/") != BUILT_IN_NETWORK:
        raise DataError(
            f"{arguments.source} needs --data: a folder of a few hundred ordinary images like those that you will "
            f"send, to fit and calibrate the flag on. Only {BUILT_IN_NETWORK} comes with a calibration"
        )


def run(arguments: Namespace) -> None:
    _check(arguments)
    notes, labels = arguments.notes or "", read_labels(arguments.labels) if arguments.labels else None
    source = replace(source_from(arguments.source, arguments, ""), labels=labels, test_size=bool(arguments.data))
    warning = "It is not adversarially trained: an attacker who aims at the flag defeats it."
    with logging_redirect_tqdm():
        network, robust = open_source(source), None
        if arguments.robust:
            robust = open_source(replace(source_from(arguments.robust, arguments, "robust_"), labels=network.labels))
        if arguments.data:
            plan = with_flag_options(protection_plan(network, arguments.data, notes), arguments)
            plan = _with_robust(plan, robust, arguments) if robust else plan
            export(plan, arguments.out, overwrite=arguments.overwrite)
            for check in filter(None, (member.attack_check for member in plan.members)):
                warning = "The robust network decides." if check.passed else "Its network was not shown to be robust."
        else:
            copy_built_in(network, arguments.out, notes=notes, overwrite=arguments.overwrite)
    print(f"wrote {arguments.out}. {warning}")
