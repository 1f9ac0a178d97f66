"""How FPAS and ANL affect attention under the nine transfer attacks, compared with networks that have neither."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from steadygaze_training.batches import to_pixels
from steadygaze_training.defence.attention import attention_overlap, attention_shift, normalise
from steadygaze_training.networks.base import BaseNetwork
from steadygaze_training.report.blocks import Card, Gallery, ReportBlock, Row, Share, Table
from steadygaze_training.report.pictures import mapped, thumbnail
from steadygaze_training.studies.context import StudyContext
from steadygaze_training.studies.measures import mean, true_class_maps, weakening
from steadygaze_training.studies.networks import PLAIN, WITH_ANL, WITH_FPAS

TITLE = "What the modules do to attention"
OVERLAPS = (0.6, 0.7, 0.8)
SHOWN = 4


@dataclass(frozen=True)
class Maps:
    """One network's Grad-CAM maps before and after attack, with a row for each image under each attack."""

    clean: Tensor
    attacked: Tensor

    @property
    def overlap(self) -> Tensor:
        return attention_overlap(self.clean, self.attacked)


def run(study: StudyContext) -> Iterator[ReportBlock]:
    attacked, attacks = torch.cat(list(study.transferred.values())), len(study.transferred)

    def maps_of(network: BaseNetwork) -> Maps:
        clean = true_class_maps(network, study.images, study.labels).repeat(attacks, 1, 1)
        return Maps(clean, true_class_maps(network, attacked, study.labels.repeat(attacks)))

    lineups = {"plain adversarial training": (PLAIN,), "FPAS": (WITH_FPAS,), "ANL": (WITH_FPAS, WITH_ANL)}
    found = {name: one.members[-1] for name, roles in lineups.items() if (one := study.networks.lineup(*roles))}
    study.left_out += [f"The network with {name}, which is not at hand." for name in lineups.keys() - found.keys()]
    maps = {name: maps_of(network) for name, network in ({"undefended": study.networks.undefended} | found).items()}
    pairs = [
        (name, baseline) for name in found for baseline in maps if name != baseline and baseline not in ("FPAS", "ANL")
    ]
    shift = attention_shift(maps["undefended"].clean, maps["undefended"].attacked)
    shifted = shift > shift.mean()

    rows: list[Row] = []
    for name, baseline in pairs:
        ours, theirs = maps[name].overlap[shifted], maps[baseline].overlap[shifted]
        counts = {"pulled_back": Share.where((ours > theirs).cpu()), "worse": Share.where((ours < theirs).cpu())}
        rows.append({"network": name, "beside": baseline, "its_iou": mean(ours), "their_iou": mean(theirs)} | counts)
    note = (
        "For the attacked images whose attention shifted in the undefended network: the overlap of the clean and the "
        "attacked map's cores. Each image counts once for each attack, so the intervals are too narrow."
    )
    yield Table("guidance", "Attention pulled back (Eq. 10, 11)", note, rows)

    rows = []
    for name, baseline in pairs:
        gain = weakening(maps[name].clean, maps[name].attacked) - weakening(
            maps[baseline].clean, maps[baseline].attacked
        )
        for least in OVERLAPS:
            kept = gain[(maps[name].overlap > least) & (maps[baseline].overlap > least)]
            figures: Row = {"defence_value": mean(kept), "enhanced": Share.where((kept > 0).cpu())}
            rows.append({"network": name, "beside": baseline, "iou_above": least, **figures})
    note = "For the images whose attention stayed in place in both networks: how much less it weakened in the first."
    yield Table("enhancement", "Attention enhanced (Eq. 12 to 15)", note, rows)

    cards, names = [], study.served.bundle.manifest.labels
    for row in np.random.default_rng(0).permutation(shifted.nonzero()[:, 0].tolist())[:SHOWN].tolist():
        attack, image = divmod(row, len(study.sample))
        seen, clean = to_pixels(attacked[row : row + 1])[0], study.sample.images.pixels[image]
        pictures = {"Attacked": thumbnail(seen)}
        for name, own in maps.items():
            for state, pixels, heat in (("clean", clean, own.clean), ("attacked", seen, own.attacked)):
                pictures[f"{name.split()[0]}, {state}"] = mapped(
                    pixels, normalise(heat[row : row + 1])[0].cpu().numpy()
                )
        cards.append(Card(f"{names[study.sample.truth[image]]}; {study.nine[attack]}", pictures))
    yield Gallery("Before and after", "Drawn at random from the images whose attention shifted.", cards)
