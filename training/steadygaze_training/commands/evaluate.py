"""`steadygaze evaluate`: measure a bundle's accuracy and its flag under attack, and write a report."""

import logging
import sys
from argparse import Namespace
from dataclasses import replace

from tqdm.contrib.logging import logging_redirect_tqdm

from steadygaze.bundles.bundle import Bundle
from steadygaze.defaults import FAILED_CHECK
from steadygaze.errors import ParameterError
from steadygaze_training.attacks.patches import Patches
from steadygaze_training.choices import GROUPS
from steadygaze_training.commands.budget import budget_from
from steadygaze_training.evaluation.evaluate import evaluate
from steadygaze_training.evaluation.plan import Effort
from steadygaze_training.evaluation.sample import Sample
from steadygaze_training.evaluation.surrogates import load_surrogates
from steadygaze_training.evaluation.target import Target
from steadygaze_training.networks.imported import TRUSTED_FUNCTIONS
from steadygaze_training.report.page import write_report

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    if not 0 <= (arguments.fail_under or 0) <= 1:
        raise ParameterError(f"--fail-under is a share from 0 to 1; write 65% as 0.65, not {arguments.fail_under:g}")
    if (
        arguments.only
        and "weights" not in arguments.only
        and (arguments.autoattack or arguments.apgd or arguments.fail_under)
    ):
        raise ParameterError("--autoattack, --apgd and --fail-under need the weights' attacks; add weights to --only")
    TRUSTED_FUNCTIONS.set(frozenset(arguments.functions))
    bundle = Bundle.open(arguments.bundle)
    labels, rule = bundle.manifest.labels, bundle.manifest.input
    usual = Effort.usual(rule.size, full=arguments.full)
    effort = replace(
        usual,
        budget=budget_from(arguments, usual.budget),
        steps=arguments.steps or usual.steps,
        autoattack=arguments.autoattack or usual.autoattack,
        apgd=arguments.apgd,
        searched=arguments.searches or usual.searched,
        requests=arguments.requests or usual.requests,
    )
    limit = arguments.limit or max(effort.images, effort.autoattack, 2 * effort.searched)
    sample = Sample.draw(arguments.data, labels, rule, limit=limit, seed=arguments.seed)
    sample.check_outside(arguments.out)
    served = Target(bundle, arguments.device, arguments.false_alarm_rate)
    with logging_redirect_tqdm():
        report = evaluate(
            served,
            sample,
            effort.on(len(sample)),
            arguments.out,
            groups=arguments.only or GROUPS,
            surrogates=load_surrogates(arguments.surrogate, labels),
            patches=Patches.load(arguments.patches, rule.size) if arguments.patches else None,
            seed=arguments.seed,
            needs_weights=bool(arguments.autoattack or arguments.apgd or arguments.fail_under),
        )
    page = write_report(report, arguments.out, "report")
    for headline in report.headlines:
        print(f"{headline.value} {headline.text}")
    for title, lines in {"Warning": report.warnings, "Left out": report.left_out}.items():
        print(*(f"{title}: {line}\n" for line in lines), sep="", end="")
    print(f"wrote {page}")
    through = report.headlines[0].value
    if through and (safe := (through.of - through.count) / through.of) < (arguments.fail_under or 0):
        log.error(
            "steadygaze: %.1f%% stay right or flagged, which is under %.1f%%", 100 * safe, 100 * arguments.fail_under
        )
        sys.exit(FAILED_CHECK)
