"""The evaluation report's headline figures, tables, charts and galleries."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from sklearn.metrics import auc

from steadygaze.manifest import Manifest
from steadygaze.runtime.runners import Floats
from steadygaze_training.attacks.gradient import PGD
from steadygaze_training.batches import in_batches
from steadygaze_training.devices import torch_device
from steadygaze_training.evaluation.cost import arithmetic, milliseconds
from steadygaze_training.evaluation.sample import Sample
from steadygaze_training.evaluation.summary import ATTACKERS, Summary
from steadygaze_training.evaluation.target import Mask, Target
from steadygaze_training.evaluation.trials import Outcome, Trial
from steadygaze_training.report.blocks import Card, Chart, Gallery, Headline, ReportBlock, Row, Share, Table
from steadygaze_training.report.pictures import mapped, roc_curves, share_curves, thumbnail
from steadygaze_training.report.roc import roc

FAILURES_SHOWN = 12
DETECTORS = {"flag": "score", "feature_squeezing": "squeezing"}


def attackers(summary: Summary) -> Table:
    rows: list[Row] = []
    for group, name in ATTACKERS.items():
        if trials := summary.of(group):
            tried = slice(max(trial.images for trial in trials))
            bounded = tried if any(map(summary.keeps_to_budget, trials)) else slice(0)
            rows.append(
                {
                    "attacker": name,
                    "wrong_within_the_budget": Share.where(summary.worst([group], unflagged=False)[bounded]),
                    "and_unflagged": Share.where(summary.worst([group])[bounded]),
                    "wrong_and_unflagged_at_any_size": Share.where(summary.worst([group], bounded=False)[tried]),
                }
            )
    note = f"The worst case for each image, over all of an attacker's attacks. The budget is {summary.budget}."
    return Table("attackers", "By attacker", f"{note} Mistakes on the clean image count too.", rows)


def attacks(summary: Summary) -> Iterator[Table]:
    note = (
        "An attack succeeded if it turned a right label wrong, and failed if the label stayed right. It fooled the "
        "sentinel if it did the same to the sentinel's answer. The last column is the share of the flags that were "
        "attention shift."
    )
    for group, name in ATTACKERS.items():
        if rows := [_attack_row(trial, outcome, summary.clean) for trial, outcome in summary.of(group).items()]:
            yield Table(group, f"An attacker who {name[0].lower()}{name[1:]}", note, rows)
            note = ""


def _fooled_sentinel(outcome: Outcome, clean: Outcome) -> Mask:
    was_right = clean.answers.sentinel[: len(outcome.truth)] == outcome.truth
    return np.asarray(was_right & (outcome.answers.sentinel != outcome.truth))


def _attack_row(trial: Trial, outcome: Outcome, clean: Outcome) -> Row:
    answers, was_right = outcome.answers, ~clean.wrong[: trial.images]
    return {
        "attack": str(trial.attack),
        "made_on": trial.aim,
        "that_model_right": Share.where(outcome.own_label == outcome.truth),
        "label_right": Share.where(~outcome.wrong),
        "both_right": Share.where(~outcome.wrong & (outcome.own_label == outcome.truth)),
        "wrong_and_unflagged": Share.where(outcome.through),
        "flagged_of_successful": Share.where(answers.flagged[was_right & outcome.wrong]),
        "flagged_of_failed": Share.where(answers.flagged[was_right & ~outcome.wrong & (outcome.l2 > 0)]),
        "flagged_of_all": Share.where(answers.flagged),
        "flagged_if_sentinel_fooled": Share.where(answers.flagged[_fooled_sentinel(outcome, clean)]),
        "shift": Share.where(answers.kind[answers.flagged] == "attention_shift"),
    }


def harmless(summary: Summary, rate: float) -> Table:
    rows: list[Row] = [
        {
            "images": trial.aim,
            "label_right": Share.where(~outcome.wrong),
            "flagged": Share.where(outcome.answers.flagged),
            "undefended_network_right": Share.where(outcome.own_label == outcome.truth),
        }
        for trial, outcome in summary.of("harmless").items()
    ]
    return Table("harmless", "False alarms", f"No attack here. The flag is set to {rate:.1%} of clean images.", rows)


def detection(summary: Summary, rate: float) -> Iterator[ReportBlock]:
    rows: list[Row] = []
    panels = {}
    for group, name in ATTACKERS.items():
        pooled: dict[tuple[str, str], list[Floats]] = {}
        for trial, outcome in summary.of(group).items():
            turned = outcome.wrong & ~summary.clean.wrong[: trial.images]
            effects = {"label": turned, "sentinel only": _fooled_sentinel(outcome, summary.clean) & ~turned}
            for effect, chosen in ((effect, chosen) for effect, chosen in effects.items() if chosen.any()):
                rows.append({"attack": str(trial), "fooled": effect, "images": int(chosen.sum())})
                for detector, field in DETECTORS.items():
                    scores = getattr(outcome.answers, field)[chosen]
                    pooled.setdefault((detector, effect), []).append(scores)
                    alarms, caught = roc(getattr(summary.clean.answers, field), scores)
                    rows[-1][f"{detector}_auc"] = round(float(auc(alarms, caught)), 3)
                    rows[-1][f"{detector}_catches"] = round(float(caught[alarms <= rate].max()), 3)
        if pooled:
            panels[name.replace(", ", ",\n")] = {
                f"{detector.replace('_', ' ')}: {effect}": roc(
                    getattr(summary.clean.answers, DETECTORS[detector]), np.hstack(scores)
                )
                for (detector, effect), scores in sorted(pooled.items())
            }
    note = "Clean images against attacked ones: those that fooled the label, and those that fooled only the sentinel."
    if panels:
        yield Chart("The flag's ROC curves", f"{note} Feature squeezing sees the same views.", roc_curves(panels))
    catches = f"What each catches is read off its curve at {rate:.1%} false alarms, not from the calibration."
    yield Table("detection", "The flag beside plain feature squeezing", f"{note} {catches}", rows)


def sweeps(summary: Summary, steps: int) -> Iterator[ReportBlock]:
    trials = {trial.attack: one for trial, one in summary.of("sweeps").items() if isinstance(trial.attack, PGD)}
    if not trials:
        return
    images = slice(len(next(iter(trials.values())).truth))
    by_budget = {str(attack.budget): one for attack, one in trials.items() if attack.steps == steps}
    by_steps = {attack.steps: one for attack, one in trials.items() if attack.budget == summary.budget}
    for across, note, points in (
        ("budget", f"PGD-{steps}, with the weights.", by_budget),
        ("steps", f"PGD at {summary.budget}, with the weights.", {str(n): by_steps[n] for n in sorted(by_steps)}),
    ):
        points = {"0": summary.clean} | points
        right = [Share.where(~one.wrong[images]) for one in points.values()]
        safe = [Share.where(~one.through[images]) for one in points.values()]
        chart = share_curves(across.capitalize(), list(points), {"Label right": right, "Right or flagged": safe})
        yield Chart(f"Accuracy against {across}", note, chart)
        rows: list[Row] = [
            {across: tick, "label_right": one, "right_or_flagged": other}
            for tick, one, other in zip(points, right, safe, strict=True)
        ]
        yield Table(f"by_{across}", f"The figures against {across}", "", rows)


def parts(summary: Summary, served: Target, sample: Sample) -> Table:
    rows: list[Row] = []
    for trial, outcome in summary.of("parts").items():
        images, labels = sample.tensors(torch_device(), slice(trial.images))
        rows.append(
            {
                "part": trial.aim[0].upper() + trial.aim[1:],
                "clean": Share.where((in_batches(trial.model, images).argmax(1) == labels).cpu()),
                "attack": str(trial.attack),
                "attacked": Share.where(outcome.own_label == outcome.truth),
            }
        )
    note = "Labels right, with each attacked through its own weights. These are not served, so PyTorch judges them."
    return Table("parts", "Each network alone, and each view deciding", note, rows)


def galleries(summary: Summary, sample: Sample, manifest: Manifest) -> Iterator[Gallery]:
    labels = manifest.labels

    def card(trial: Trial, outcome: Outcome, index: int) -> Card:
        seen, answers = outcome.pictures[index], outcome.answers
        pictures = {
            "Clean": thumbnail(sample.images.pixels[index]),
            "Attacked": thumbnail(seen),
        }
        if manifest.maps:
            pictures["Its map"] = mapped(seen, answers.heatmap[index])
        flag = "flagged" if answers.flagged[index] else "not flagged"
        verdict = f"{labels[outcome.truth[index]]} → {labels[answers.label[index]]}, {flag}"
        return Card(f"{verdict}. {trial}. {sample.images.paths[index].name}", pictures)

    strongest = (
        max(trials.items(), key=lambda item: item[1].through.mean()) for trials in map(summary.of, ATTACKERS) if trials
    )
    examples = [card(trial, outcome, 0) for trial, outcome in strongest]
    yield Gallery("What the attacks look like", "The first image, under each attacker's best attack.", examples)
    failures = [
        (not trial.comparable, outcome.l2[index], index, trial)
        for trial, outcome in summary.of(*ATTACKERS).items()
        for index in outcome.pictures
        if outcome.through[index] and not summary.clean.wrong[index]
    ]
    smallest: dict[int, Trial] = {}
    for *_, index, trial in sorted(failures, key=lambda failure: failure[:2]):
        smallest.setdefault(index, trial)
    cards = [card(trial, summary.outcomes[trial], index) for index, trial in islice(smallest.items(), FAILURES_SHOWN)]
    yield Gallery("Failures", "Right when clean, and wrong and unflagged when attacked. Smaller changes first.", cards)


def headlines(summary: Summary, *, partial: bool) -> list[Headline]:
    within = f"at the worst of {'only the weak attacks that ran' if partial else 'all attacks'} within {summary.budget}"
    beyond = "wrong and unflagged with larger budgets, patches and dark copies too"
    any_size = summary.worst(ATTACKERS, bounded=False) | summary.worst()
    found = [
        Headline("wrong_and_unflagged", f"wrong and unflagged, {within}", Share.where(summary.worst())),
        Headline("robust_accuracy", f"right, {within}", Share.where(~summary.worst(unflagged=False))),
        Headline("wrong_and_unflagged_at_any_size", beyond, Share.where(any_size)),
        Headline("clean_accuracy", "right without an attack", Share.where(~summary.clean.wrong)),
    ]
    covered = min((trial.images for trial in summary.outcomes if summary.keeps_to_budget(trial)), default=len(any_size))
    if covered < len(any_size):
        text = "wrong and unflagged within the budget, on the images that met the slow attacks too"
        found.insert(
            1, Headline("wrong_and_unflagged_under_every_attack", text, Share.where(summary.worst()[:covered]))
        )
    return found


def cost(served: Target, sample: Sample) -> Table:
    pixels = sample.images.pixels[:1]
    row = {} if served.no_gradients else arithmetic(served.defence, torch.from_numpy(pixels).to(torch_device()))
    row["milliseconds"] = milliseconds(lambda: served.runner(*served.inputs(pixels)))
    note = "For one image, with all views, maps and the flag. The time is the served graph's, on one thread."
    return Table("cost", "Cost", note, [row])
