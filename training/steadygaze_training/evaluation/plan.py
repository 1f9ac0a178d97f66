"""The evaluation's plan: which attacks each kind of attacker runs, and on how many images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from torch import Tensor

from steadygaze.bundles.calibration import DARKNESS
from steadygaze.defaults import UNSURE_RATE
from steadygaze.errors import NoGradientsError
from steadygaze.manifest import VIEW_NAMES
from steadygaze_training.attacks.adaptive import AdaptiveAttack
from steadygaze_training.attacks.autoattack import AutoAttack, Square
from steadygaze_training.attacks.base import LOUD, Attack, Budget, Model
from steadygaze_training.attacks.by_name import papers_iterated, papers_nine
from steadygaze_training.attacks.carlini_wagner import CarliniWagner
from steadygaze_training.attacks.ddn import MinimalDDN
from steadygaze_training.attacks.deepfool import DeepFool
from steadygaze_training.attacks.gradient import FGSM, PGD, Convincing
from steadygaze_training.attacks.iterative import MIFGSM
from steadygaze_training.attacks.patches import CrossedPatches, Patches, patch_budget
from steadygaze_training.batches import to_images, to_pixels
from steadygaze_training.choices import Group
from steadygaze_training.data.harmless import each_image, recompressed
from steadygaze_training.defence.squeezers import add_noise, squeeze_bits
from steadygaze_training.evaluation.resizing import SPARSE_FACTOR, HiddenImage, behind_scaling, enlarge
from steadygaze_training.evaluation.surrogates import Surrogate
from steadygaze_training.evaluation.target import Target
from steadygaze_training.evaluation.trials import Trial
from steadygaze_training.networks.ensemble import Ensemble
from steadygaze_training.size_profiles import profile_for

HUGE = Budget("linf", 64 / 255)
BUDGET_FACTORS = (0.25, 0.5, 1, 2, 4)
CLEAN = "Clean"


@dataclass(frozen=True)
class Effort:
    """An evaluation's budget, sample sizes and attack lengths."""

    budget: Budget
    """The threat model that the headline figures are measured under."""
    images: int
    few: int
    """The smaller number of images for the slow attacks, the sweeps and the trials of single parts."""
    steps: int
    queries: int
    autoattack: int = 0
    """The number of images that AutoAttack runs on."""
    full: bool = False
    apgd: bool = False
    """Whether AutoAttack's two APGD attacks run on all the images."""
    searched: int = 0
    requests: int = 1000
    """The number of images that the searches through the API run on, and the requests that each may send."""

    @classmethod
    def usual(cls, size: int, *, full: bool) -> Self:
        profile = profile_for(size)
        if full:
            return cls(
                profile.threat_model,
                1000,
                500,
                20,
                250,
                autoattack=1000,
                full=True,
                searched=profile.searched,
                requests=profile.requests,
            )
        return cls(
            profile.threat_model,
            profile.images,
            profile.few_images,
            profile.steps,
            profile.queries,
            requests=profile.requests,
        )

    def on(self, images: int) -> Self:
        return replace(self, images=images, few=min(self.few, images), autoattack=min(self.autoattack, images))


def _noisy(noise: float, images: Tensor) -> Tensor:
    return squeeze_bits(add_noise(images, noise / 255), 8)


def darkened(images: Tensor) -> Tensor:
    return squeeze_bits(DARKNESS * images, 8)


def _as_jpeg(images: Tensor) -> Tensor:
    pixels = each_image(partial(recompressed, quality=75), to_pixels(images), np.random.default_rng(0))
    return to_images(pixels).to(images.device)


class Plan:
    def __init__(
        self, served: Target, effort: Effort, surrogates: Sequence[Surrogate], patches: Patches | None
    ) -> None:
        self._served, self._effort = served, effort
        self.without_gradients: list[Group] = []
        """The groups of which some trials have been left out for want of gradients."""
        self._surrogates, self._patches, self._size = surrogates, patches, served.bundle.manifest.input.size

    def trials(self, group: Group) -> list[Trial]:
        """Without gradients, only those that need none. Each group has them first."""
        trials = []
        try:
            for trial in getattr(self, f"_{group}")():
                trials.append(replace(trial, group=group))
        except NoGradientsError:
            self.without_gradients.append(group)
        return trials

    def _trial(self, aim: str, model: Model, attack: Attack, *, few: bool = False, cost: float = 1) -> Trial:
        images, steps = self._effort.few if few else self._effort.images, getattr(attack, "steps", 1)
        passes = {DeepFool: 6, Square: steps / 2, AutoAttack: 2500}.get(type(attack), steps)
        return Trial("weights", aim, model, attack, images, 2.5 * cost * passes)

    def _white_box(self, attack: Attack, *, few: bool = False) -> Trial:
        trial = self._trial("the networks that decide", self._served.answer_logits, attack, few=few)
        return replace(trial, spares_wrong=True)

    def _harmless(self) -> Iterator[Trial]:
        changes: dict[str, Callable[[Tensor], Tensor]] = {
            "Saved as JPEG of quality 75": _as_jpeg,
            "Gaussian noise of 3 levels": partial(_noisy, 3),
            "Gaussian noise of 8 levels": partial(_noisy, 8),
            f"Darkened ×{DARKNESS}": darkened,
        }
        clean = Trial(
            "harmless",
            CLEAN,
            self._served.sentinel_logits if self._served.no_gradients else self._served.defence.sentinel,
            None,
            self._effort.images,
        )
        yield clean
        for name, change in changes.items():
            yield replace(clean, aim=name, prepare=change, comparable=False)

    def _transfer(self) -> Iterator[Trial]:
        nine = papers_nine(LOUD, steps=self._effort.steps, queries=self._effort.queries)
        attacks = dict.fromkeys([*nine, MIFGSM(self._effort.budget, self._effort.steps)])
        for surrogate in self._surrogates:
            digest = surrogate.checkpoint.digest
            for attack in attacks:
                yield replace(self._trial(surrogate.name, surrogate, attack, cost=0.25), made_from=digest)

    def _unaware(self) -> Iterator[Trial]:
        profile, steps = profile_for(self._size), self._effort.steps
        cost = 1 if self._served.defence.ensemble is None else 0.2
        trial = partial(self._trial, "the undefended network", self._served.defence.sentinel_logits, cost=cost)
        yield trial(FGSM(LOUD))
        yield trial(PGD(LOUD, steps), few=profile.loud_pgd_is_slow)
        yield trial(PGD(profile.faint, 2 * steps))
        yield trial(DeepFool(rivals=profile.deepfool_rivals))

    def _query(self) -> Iterator[Trial]:
        attack = Square(self._effort.budget, 4 * self._effort.queries)
        yield replace(self._trial("the served graph", self._served.logits, attack, few=True), spares_wrong=True)

    def _weights(self) -> Iterator[Trial]:
        effort = self._effort
        budget, steps = effort.budget, effort.steps
        attacks: list[Attack] = [
            FGSM(budget),
            *(papers_iterated(budget, steps) if effort.full else [PGD(budget, steps)]),
        ]
        # DeepFool, C&W and DDN search in L2. Clipping their result to an L∞ budget would not be a real attack.
        if budget.norm == "l2":
            attacks.append(DeepFool(budget, steps))
            attacks += [CarliniWagner(budget, 3 * steps), MinimalDDN(budget, 5 * steps)] if effort.full else []
        yield from map(self._white_box, attacks)
        if not self._served.no_gradients and (ensemble := self._served.defence.ensemble) and ensemble.clear_lead:
            # The switch gives an attacker two aims: to make the first member clearly wrong, or to fool the whole vote.
            whole = Ensemble(ensemble.members, ensemble.shares)
            for aim, network in {"the cascade's first member": ensemble.members[0], "the vote of all": whole}.items():
                model = partial(self._served.defence.answer_logits, network=network)
                yield replace(self._white_box(PGD(budget, steps)), aim=aim, model=model)
        if budget != LOUD:
            yield self._white_box(PGD(LOUD, steps), few=True)
        if effort.apgd:
            # It attacks every image that PyTorch gets right, so that the lower of the two accuracies can be given.
            yield replace(self._white_box(AutoAttack(budget, only_apgd=True)), spares_wrong=False)
        if effort.autoattack:
            yield replace(self._white_box(AutoAttack(budget)), images=effort.autoattack, part=10)

    def _everything(self) -> Iterator[Trial]:
        served, budget, steps = self._served, self._effort.budget, self._effort.steps
        model = behind_scaling(served.defence.answer_logits, self._size)

        def evading(
            aim: str, attack: AdaptiveAttack, model: Model = served.differentiable, *, few: bool = True
        ) -> Trial:
            return replace(self._trial(aim, model, attack, few=few, cost=1.5), arrival=served.laxest)

        evader = AdaptiveAttack(budget, served.logits_and_alarm, 2 * steps)
        yield evading(f"the label and the flag, sent for the {served.laxest} calibration", evader, few=False)
        dark = evading(f"the image darkened ×{DARKNESS}", replace(evader, steps=steps))
        yield replace(dark, prepare=darkened, comparable=False)
        if least := served.least_sure(UNSURE_RATE):
            differentiable, judged = served.aimed_at(least)
            for trial in (
                evading("the label, the flag and unsure", replace(evader, served=judged), differentiable, few=False),
                replace(self._white_box(Convincing(budget, steps)), spares_wrong=False),
            ):
                yield trial
                aim = f"{trial.aim}, darkened ×{DARKNESS}"
                yield replace(trial, aim=aim, images=self._effort.few, prepare=darkened, comparable=False)
        # An image of twice the side has four times the pixels, so the same change per pixel has twice the L2 norm.
        wider = replace(budget, radius=budget.radius * (2 if budget.norm == "l2" else 1))
        evader = AdaptiveAttack(wider, behind_scaling(served.logits_and_alarm, self._size), steps)
        scaling = evading("an upload of twice the size", evader, behind_scaling(served.differentiable, self._size))
        # Enlarging an image and scaling it down again already changes it by more than a usual budget, so these trials
        # do not count as within the budget.
        yield replace(scaling, prepare=partial(enlarge, factor=2), arrival="photo", comparable=False, part=25)
        hidden = self._trial(f"an upload of {SPARSE_FACTOR} times the size", model, HiddenImage(), few=True)
        yield replace(
            hidden, prepare=partial(enlarge, factor=SPARSE_FACTOR), arrival="photo", comparable=False, part=25
        )

    def _patch(self) -> Iterator[Trial]:
        effort = self._effort
        if self._patches:
            yield replace(self._trial("no model", self._served.logits, self._patches), made_from=self._patches.digest)
        if effort.images > 1:
            attack = CrossedPatches(patch_budget(self._size), 8 * effort.steps)
            yield replace(self._white_box(attack), passes=10, part=effort.images, spares_wrong=False)

    def _sweeps(self) -> Iterator[Trial]:
        budget, steps = self._effort.budget, self._effort.steps
        budgets = [Budget.of(budget.norm, budget.radius * factor) for factor in BUDGET_FACTORS]
        attacks = [PGD(one, steps) for one in (*budgets, HUGE) if one.radius]
        attacks += [PGD(budget, count) for count in sorted({1, 2, steps // 2, 2 * steps} - {0, steps})]
        return (self._white_box(attack, few=True) for attack in dict.fromkeys(attacks))

    def _parts(self) -> Iterator[Trial]:
        """Attack each network on its own, and then the defence with the label computed from each view in turn."""
        defence, attack = self._served.defence, PGD(self._effort.budget, self._effort.steps)
        yield self._trial("the sentinel alone", defence.sentinel_logits, attack, few=True, cost=0.3)
        stored = self._served.bundle.manifest.members
        for number, member in enumerate(defence.ensemble.members if defence.ensemble else []):
            aim = f"member {number + 1} alone ({stored[number].architecture})"
            yield self._trial(aim, partial(defence.answer_logits, network=member), attack, few=True, cost=0.5)
        for view in VIEW_NAMES:
            aim = f"the {view} view deciding" + ", as served" * (view == defence.view)
            yield self._trial(aim, partial(defence.answer_logits, view=view), attack, few=True)
