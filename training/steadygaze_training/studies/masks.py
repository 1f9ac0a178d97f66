"""Vyas and Kapadia's learned mask as a detector of attacks, compared with the flag.

The idea is that less of an attacked image has to be deleted to change its label.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from sklearn.metrics import auc

from steadygaze.runtime.runners import Floats
from steadygaze_training.attacks.base import LOUD, Attack
from steadygaze_training.attacks.deepfool import DeepFool
from steadygaze_training.attacks.gradient import FGSM, PGD
from steadygaze_training.batches import in_batches, to_pixels
from steadygaze_training.choices import FILLINGS
from steadygaze_training.report.blocks import ReportBlock, Row, Share, Table
from steadygaze_training.report.roc import roc
from steadygaze_training.studies.context import STEPS, StudyContext
from steadygaze_training.studies.learned_mask import learn_masks

TITLE = "The learned mask as a detector"
MASK_STEPS = 30


def run(study: StudyContext) -> Iterator[ReportBlock]:
    attacks: list[Attack] = [FGSM(LOUD), PGD(LOUD, STEPS), DeepFool()]
    model, attacked = study.served.defence.sentinel_logits, study.images.clone()
    for attack, part in zip(attacks, study.shares(len(attacks)), strict=False):
        attacked[part] = study.attacked(attack, model, part)
    fooled = study.right(model, study.images) & ~study.right(model, attacked)
    if fooled.sum() < 2:
        study.left_out.append("Everything: fewer than two attacks fooled the sentinel.")
        return
    sets = study.images[fooled.tolist()], attacked[fooled.tolist()]
    answers = [study.served.answer(study.served.inputs(to_pixels(images)), ["native"] * len(images)) for images in sets]
    scores = {"The flag": [one.score for one in answers], "Feature squeezing": [one.squeezing for one in answers]}
    for filling in FILLINGS:
        learn = partial(learn_masks, model, filling=filling, steps=MASK_STEPS)
        masks = (in_batches(learn, images, f"masks with {filling}") for images in sets)
        scores[f"Learned mask, {filling}"] = [torch.mean(one, (1, 2, 3)).cpu().numpy() for one in masks]
    rows: list[Row] = [
        {"detector": name, "auc": round(float(auc(*roc(*pair))), 3), "error": Share.where(crossed_mistakes(*pair))}
        for name, pair in scores.items()
    ]
    mistakes = np.concatenate([answers[0].flagged, ~answers[1].flagged])
    rows.append({"detector": "The flag, as calibrated", "auc": rows[0]["auc"], "error": Share.where(mistakes)})
    note = (
        f"Clean images, and their copies that fooled the sentinel: {'; '.join(map(str, attacks))}. A mask's score "
        "is the share of the image that it keeps. Each half of the images is judged at the other half's best threshold."
    )
    yield Table("detectors", "Error in telling attacked from clean", note, rows)


def crossed_mistakes(clean: Floats, attacked: Floats) -> list[bool]:
    mistakes: list[bool] = []
    for own, other in ((0, 1), (1, 0)):
        lines = np.concatenate([clean[other::2], attacked[other::2]])[:, None]
        line = lines[((clean[other::2] > lines).sum(1) + (attacked[other::2] <= lines).sum(1)).argmin()]
        mistakes += [*(clean[own::2] > line), *(attacked[own::2] <= line)]
    return mistakes
