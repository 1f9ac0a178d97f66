import numpy as np
import pytest
import torch

from pictures import crops
from steadygaze.manifest import InputRule
from steadygaze.runtime.runners import CpuRunner, Reading
from steadygaze_training.checkpoint import Checkpoint, Description
from steadygaze_training.defence.model import FusedDefence
from steadygaze_training.defence.residual import ResidualNetwork
from steadygaze_training.defence.squeezers import Purifier
from steadygaze_training.export.assembly import Assembly
from steadygaze_training.export.detector import reference_weights
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.graphs.shell import SHIPPED_RESIDUAL
from steadygaze_training.networks.convnet import ConvNet
from steadygaze_training.tracing.networks import exportable


@pytest.mark.parametrize(("size", "classes"), [(20, 2), (60, 11), (150, 4)])
def test_the_shipped_shells_compute_what_the_defence_does_in_pytorch(size, classes):
    """If this fails after a change to the defence, run `python -m benchmarks.ship_shells`."""
    torch.manual_seed(0)
    architecture, labels = ConvNet(layers=((8, 3), "pool", (8, 3))), [*map(str, range(classes))]
    network, pixels = architecture.build(classes).eval().requires_grad_(False), crops(2, size=size)
    network.head.weight *= 30
    description = Description(architecture=architecture, labels=labels, input=InputRule(size=size), training="")
    assembly = Assembly(
        ExportPlan(exportable(Checkpoint(description, network)), [], [], "raw", {}, stretch=False), pixels
    )
    purifier = Purifier(size, assembly.purified_size, enlarges=assembly.enlarges)
    residual = ResidualNetwork.of(SHIPPED_RESIDUAL.read_bytes())
    defence = FusedDefence(network, [], [], "raw", stretches=False, purifier=purifier, residual=residual)
    defence.detector.load_state_dict({name: torch.tensor(one) for name, one in reference_weights().items()})
    found = CpuRunner(assembly.graph().SerializeToString())(pixels)
    in_pytorch = Reading.of([output.numpy() for output in defence(torch.from_numpy(pixels))])
    for name, ours, expected in zip(Reading._fields, found, in_pytorch, strict=True):
        # A pixel of the purified view can round the other way.
        assert np.abs(ours - expected).mean() < (0.02 if "score" in name else 0.002), name
