"""The cascade: where the first member leads clearly it answers alone, and the CPU graph skips the other."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from steadygaze.runtime.runners import INPUT, CpuRunner
from steadygaze_training.batches import to_images
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.defence.squeezers import stretch
from steadygaze_training.export.assembly import Assembly
from steadygaze_training.export.cascade import clear_lead
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.graphs.skipping import skipping
from steadygaze_training.networks.base import BaseNetwork
from steadygaze_training.networks.ensemble import Ensemble
from steadygaze_training.tracing.networks import exportable
from tiny import stripes, write_checkpoints

PIXELS = stripes(40, seed=7)[0]


class Scaled(BaseNetwork):
    look = None

    def __init__(self, factor):
        super().__init__((0, 0, 0), (1, 1, 1))
        self.factor = factor

    def outputs(self, leads):
        return (nn.functional.pad(self.factor * leads[:, None], (0, 1)),)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = write_checkpoints(tmp_path_factory.mktemp("networks"))
    networks = (Checkpoint.load(folder / f"{name}.safetensors") for name in ("sentinel", "fpas", "anl"))
    sentinel, *members = map(exportable, networks)
    return ExportPlan(sentinel, members, [1, 1], "raw", {})


@pytest.fixture(scope="module")
def first_leads(plan):
    logits = np.sort(plan.members[0].checkpoint.network(stretch(to_images(PIXELS))).numpy())
    return logits[:, -1] - logits[:, -2]


@pytest.fixture(scope="module")
def graphs(plan, first_leads):
    whole = Assembly(plan, PIXELS, float(np.quantile(first_leads, 0.3))).graph()
    return whole.SerializeToString(), skipping(whole, ["member-2"]).SerializeToString()


def test_the_vote_hands_over_to_the_first_member_without_a_jump():
    leads = torch.linspace(0, 4, 4001)
    found = Ensemble([Scaled(1), Scaled(0.2)], [1, 1], clear_lead=2)(leads)[:, 0]
    assert torch.allclose(found[:1200], 0.6 * leads[:1200])
    assert torch.equal(found[2001:], leads[2001:])
    assert found.diff().abs().max() < 0.003


@pytest.mark.parametrize("rows", [slice(None), slice(8), slice(-8, None), slice(1), slice(-1, None)])
def test_skipping_changes_no_output_whichever_images_are_in_doubt(graphs, first_leads, rows):
    batch = PIXELS[first_leads.argsort()[rows]]
    for whole, skipped in zip(*(CpuRunner(graph)(batch) for graph in graphs), strict=True):
        assert np.allclose(whole, skipped, atol=1e-4)


def test_only_the_images_in_doubt_reach_the_second_member(graphs, first_leads, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(graphs[1], options, ["CPUExecutionProvider"])
    session.run(None, {INPUT: PIXELS})
    events = [event["args"] for event in json.loads(Path(session.end_profiling()).read_bytes())]
    batches = {event["output_type_shape"][0]["float"][0] for event in events if "Conv" in event.get("op_name", "")}
    assert batches == {40, (first_leads < np.quantile(first_leads, 0.3)).sum()}


def test_members_that_disagree_get_no_cascade(plan):
    assert clear_lead(ExportPlan(plan.sentinel, [plan.members[0]] * 2, [1, 5], "raw", {}), PIXELS) == 1
    contrary = Checkpoint(
        plan.members[1].checkpoint.description, torch.nn.Sequential(plan.members[1].checkpoint.network, Rolled())
    )
    assert (
        clear_lead(ExportPlan(plan.sentinel, [plan.members[0], exportable(contrary)], [1, 5], "raw", {}), PIXELS)
        is None
    )


class Rolled(nn.Module):
    def forward(self, logits):
        return logits.roll(1, 1)
