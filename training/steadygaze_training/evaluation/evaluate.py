"""Run an evaluation's trials, and assemble its report."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from steadygaze.errors import ParameterError
from steadygaze_training.attacks.patches import Patches
from steadygaze_training.choices import GROUPS, Group
from steadygaze_training.evaluation import sections
from steadygaze_training.evaluation.abstaining import abstaining
from steadygaze_training.evaluation.cost import hardware
from steadygaze_training.evaluation.plan import Effort, Plan
from steadygaze_training.evaluation.sample import Sample
from steadygaze_training.evaluation.searches import searches
from steadygaze_training.evaluation.summary import Summary
from steadygaze_training.evaluation.surrogates import Surrogate
from steadygaze_training.evaluation.target import Target
from steadygaze_training.evaluation.trials import Outcome, Trial, TrialRunner
from steadygaze_training.report.blocks import Report, Row

TRIALS_FOLDER = "attacks"


def evaluate(
    served: Target,
    sample: Sample,
    effort: Effort,
    out: Path,
    *,
    groups: Collection[Group] = GROUPS,
    surrogates: Sequence[Surrogate] = (),
    patches: Patches | None = None,
    seed: int = 0,
    needs_weights: bool = False,
) -> Report:
    bundle, rate = served.bundle, served.false_alarm_rate
    plan = Plan(served, effort, surrogates, patches)
    trials = [trial for group in GROUPS if group in {*groups, "harmless"} for trial in plan.trials(group)]
    impossible = [group for group in plan.without_gradients if group != "patch"]
    if impossible and (len(trials) == len(plan.trials("harmless")) or (needs_weights and "weights" in impossible)):
        raise ParameterError(f"the attacks that you ask for need gradients, and {served.no_gradients}")
    (out / TRIALS_FOLDER).mkdir(parents=True, exist_ok=True)
    summary = Summary(_run(TrialRunner(served, sample, out / TRIALS_FOLDER, seed), trials), effort.budget)
    setting: Row = {
        "model": bundle.name,
        "model_version": bundle.version,
        "defence": bundle.manifest.defence,
        "graph": f"{served.device}, {bundle.manifest.graph(served.device).comparison.form}",
        "budget": str(effort.budget),
        "false_alarm_rate": rate,
        "images": sample.describe(),
        "seed": seed,
        "hardware": hardware(),
        "rules": "Attacks are untargeted, rounded to 8 bits, held to their budget, and judged as an upload is.",
    }
    blocks = [
        sections.attackers(summary),
        *sections.attacks(summary),
        *([searches(served, sample, effort, surrogates, out / TRIALS_FOLDER, seed)] if effort.searched else []),
        sections.harmless(summary, rate),
        *sections.detection(summary, rate),
        *abstaining(summary, served),
        *sections.sweeps(summary, effort.steps),
        sections.parts(summary, served, sample),
        sections.cost(served, sample),
        *sections.galleries(summary, sample, bundle.manifest),
    ]
    return Report(
        f"Evaluation of {bundle.name}",
        setting,
        blocks,
        sections.headlines(summary, partial="weights" in impossible),
        warnings=[*sample.warnings(bundle), *summary.hidden_gradients(), *_untested(served, impossible)],
        left_out=list(_left_out(served, effort, groups, surrogates=bool(surrogates), patches=bool(patches))),
    )


def _run(runner: TrialRunner, trials: list[Trial]) -> dict[Trial, Outcome]:
    work = sum(trial.images * (trial.passes + 1) for trial in trials)
    layout = "{percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left: {desc}"
    with tqdm(total=work, bar_format=layout, smoothing=0, disable=None, leave=False) as bar:

        def advance(amount: float, new: bool) -> None:
            nonlocal work
            # Cached work took no time, so counting it would distort the estimate of the time left.
            work -= 0 if new else amount
            bar.total = max(1, work)
            bar.update(min(amount, work - bar.n) if new else 0)

        outcomes = {}
        for trial in trials:
            bar.set_description_str(str(trial))
            outcomes[trial] = runner.run(trial, advance)
    return outcomes


def _untested(served: Target, impossible: Sequence[Group]) -> Iterator[str]:
    if impossible:
        white_box = "FGSM, PGD, DeepFool, C&W, DDN, AutoAttack, optimised patches and " * ("weights" in impossible)
        yield (
            f"The groups {', '.join(impossible)} did not run, so the figures flatter the model: {served.no_gradients}. "
            f"They hold {white_box}the adaptive attack."
        )


def _left_out(
    served: Target, effort: Effort, groups: Collection[Group], *, surrogates: bool, patches: bool
) -> Iterator[str]:
    if skipped := [group for group in GROUPS[1:] if group not in groups]:
        yield f"These groups of attacks, because of --only: {', '.join(skipped)}. The headline does not cover them."
    if "weights" in groups and effort.autoattack < effort.images:
        images = f" on all but {effort.autoattack:,} images" if effort.autoattack else ""
        yield f"AutoAttack{images}. Add it with --autoattack N, or --full."
    if not effort.searched:
        yield "Searches through the API, against the memory of recent images. Add them with --searches N, or --full."
    if not effort.full:
        more = ", C&W, DDN" * (effort.budget.norm == "l2")
        yield f"With the weights: I-, MI-, DI²- and TI-FGSM{more}; and longer searches. --full has them."
    if effort.budget.norm != "l2":
        yield "With the weights: DeepFool, C&W and DDN, which search in L2. Use --norm l2."
    if effort.few < effort.images:
        yield f"All but the first {effort.few:,} images, for the slow attacks. Each figure gives its own number."
    if "transfer" in groups and not surrogates:
        yield "Transfer attacks, for want of a surrogate. Train one with `steadygaze surrogate`, and pass --surrogate."
    if "patch" in groups and not patches:
        yield "Published patches. Pass a set as --patches."
    if not served.bundle.trained_on():
        yield "A check for training images among these, because the bundle does not record its own."
