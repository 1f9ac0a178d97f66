from io import BytesIO

import numpy as np
import pytest
import torch
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from safetensors.torch import save_file
from torch import nn

from pictures import CAT, crops
from steadygaze.errors import BundleError
from steadygaze.imaging.decode import decode
from steadygaze_training.batches import to_images
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.defence.attention import normalise
from steadygaze_training.defence.loading import load_defence
from steadygaze_training.export.factorising import factorise
from steadygaze_training.networks.anl import ANL
from steadygaze_training.networks.convnet import ConvNet
from steadygaze_training.networks.ensemble import Ensemble
from steadygaze_training.networks.factors import FactorisedConv, apply_factors, factors_of

# For the example cat, from the code that trained the networks: sentinel, FPAS member, ANL member.
TRAINED_LOGITS = [
    [-0.384, -0.275, -1.236, 5.808, -0.889, -1.56, 0.096, -0.629, -0.508, -0.407],
    [-0.73, -0.743, -0.763, 5.774, -0.118, -1.297, 1.291, -1.175, -1.023, -1.206],
    [-0.29, -0.438, -0.413, 4.845, -0.434, -0.785, 0.066, -1.006, -0.814, -0.735],
]


class UnresizedGradCAM(GradCAM):
    def get_target_width_height(self, _):
        return None


def autograd_map(model, layer, images, classes):
    with UnresizedGradCAM(model, [layer]) as cam:
        cam(images.clone().requires_grad_(), [ClassifierOutputTarget(index) for index in classes.tolist()])
        stored = cam.activations_and_grads
        features, gradients = (np.asarray(values[0].detach()) for values in (stored.activations, stored.gradients))
        return cam.get_cam_image(images, layer, None, features, gradients).clip(min=0)


def networks(defence):
    return [defence.sentinel, *defence.ensemble.members]


def test_shipped_networks_compute_what_they_did_in_training(defence, shipped):
    image = to_images(decode(BytesIO(CAT), shipped.manifest.input).pixels[None])
    assert np.allclose(torch.cat([network(image) for network in networks(defence)]), TRAINED_LOGITS, atol=0.01)


@pytest.mark.parametrize("index", range(4), ids=["sentinel", "fpas", "anl", "convnet"])
def test_a_networks_map_equals_pytorch_grad_cam(defence, index):
    torch.manual_seed(0)
    network = [*networks(defence), ConvNet(layers=((8, 3), "pool", (8, 3))).build(10).eval()][index]
    images, classes = to_images(crops(10)), torch.arange(10)
    ours = network.class_map(network.features(images), classes).relu().detach()
    theirs = torch.from_numpy(autograd_map(network, network.neck, images, classes))
    assert theirs.max() > 0
    assert (ours - theirs * ours[0].numel()).abs().max() < 1e-4
    assert (normalise(ours) - normalise(theirs)).abs().max() < 1e-4


def test_ensemble_map_is_the_grad_cam_of_its_own_weighted_logit(defence):
    first, second = defence.ensemble.members

    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.members, self.tap = nn.ModuleList([first, second]), nn.Identity()

        def forward(self, images):
            ours, theirs = self.tap(torch.cat([first.features(images), second.features(images)], 1)).chunk(2, 1)
            return 0.75 * first.logits(ours) + 0.25 * second.logits(theirs)

    ensemble, joined, images = Ensemble([first, second], [3, 1]), Joined(), to_images(crops(3))
    classes = ensemble(images).argmax(1)
    ours = normalise(ensemble.look(images).class_map(classes).relu())
    assert torch.allclose(ensemble(images), joined(images), atol=1e-5)
    assert (ours - normalise(torch.from_numpy(autograd_map(joined, joined.tap, images, classes)))).abs().max() < 1e-4


def test_anl_starts_as_the_identity_and_then_adds_scaled_dot_product_attention():
    torch.manual_seed(0)
    block, features = ANL(16), torch.randn(2, 16, 3, 4)
    assert torch.equal(block(features), features)
    nn.init.normal_(block.value.weight)
    cells = features.flatten(2).mT
    context = nn.functional.scaled_dot_product_attention(block.query(cells), block.key(cells), block.value(cells))
    assert torch.allclose(block(features), features + context.mT.reshape(features.shape), atol=1e-5)


def test_a_factorised_member_does_about_half_the_work_for_nearly_the_same_logits(defence, shipped):
    from torch.utils.flop_counter import FlopCounterMode

    torch.manual_seed(0)
    member, unseen = defence.ensemble.members[0], to_images(crops(8, seed=1))
    light, work = factorise(member, to_images(crops(16))), []
    for network in (light, member):
        with FlopCounterMode(display=False) as counter:
            network(unseen)
        work.append(counter.get_total_flops())
    assert work[0] < 0.6 * work[1]
    assert (light(unseen) - member(unseen)).abs().mean() < 0.15

    restored = Checkpoint.load(shipped.path / shipped.manifest.members[0].file).network
    apply_factors(restored, factors_of(light))
    assert torch.allclose(restored(unseen), light(unseen), atol=1e-4)


def test_attacks_get_the_networks_that_each_graph_has(shipped):
    for device in shipped.manifest.graphs:
        modules = load_defence(shipped, device).modules()
        assert (
            any(isinstance(module, FactorisedConv) for module in modules)
            == shipped.manifest.graph(device).comparison.factorised
        )


def test_a_checkpoint_keeps_every_bit(shipped, tmp_path):
    checkpoint = Checkpoint.load(shipped.path / "sentinel.safetensors")
    checkpoint.network.head.weight += 1e-6
    checkpoint.save(tmp_path / "copy")
    copy = Checkpoint.load(tmp_path / "copy")
    assert copy.description == checkpoint.description
    torch.testing.assert_close(copy.network.state_dict(), checkpoint.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (None, "not a steadygaze checkpoint"),
        ({"steadygaze": '{"format_version": 2}'}, "newer format"),
        ({"steadygaze": '{"format_version": 1}'}, "bad description: architecture"),
    ],
)
def test_a_foreign_checkpoint_is_refused_with_the_cause(tmp_path, metadata, cause):
    save_file({"weight": torch.zeros(1)}, tmp_path / "file", metadata)
    with pytest.raises(BundleError, match=cause):
        Checkpoint.load(tmp_path / "file")
