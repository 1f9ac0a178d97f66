import numpy as np
import torch
from PIL import Image, ImageFilter

from pictures import crops
from steadygaze_training.attacks.base import Budget, craft
from steadygaze_training.attacks.gradient import PGD
from steadygaze_training.batches import to_images, to_pixels
from steadygaze_training.data.harmless import noisy, recompressed
from steadygaze_training.defence.detector import FusedDetector
from steadygaze_training.defence.residual import ResidualNetwork
from steadygaze_training.defence.signal_names import FUSED_SIGNALS, RISING_SIGNALS
from steadygaze_training.defence.squeezers import Purifier
from steadygaze_training.graphs.shell import SHIPPED_RESIDUAL
from steadygaze_training.importing.opening import open_network


def test_the_purified_view_is_pillows_reduction_in_six_bits():
    pixels = crops(1, size=224)
    purified = Purifier(224, 128)(to_images(pixels))
    expected = np.asarray(Image.fromarray(pixels[0]).resize((128, 128), Image.Resampling.BILINEAR))
    assert np.abs(to_pixels(purified)[0].astype(int) - expected).max() <= 3
    assert torch.allclose(63 * purified, (63 * purified).round(), atol=1e-4)


def test_the_residual_ignores_brightness_and_even_gradients():
    network, images = ResidualNetwork(), 0.5 * to_images(crops(1, size=64))
    assert torch.allclose(network.residual(images), network.residual(images + torch.linspace(0, 0.4, 64)), atol=2e-3)


def test_the_shipped_residual_network_tells_an_attack_from_harmless_changes():
    network, random = ResidualNetwork.of(SHIPPED_RESIDUAL.read_bytes()), np.random.default_rng(0)
    clean = Image.fromarray(crops(1, size=224)[0])
    images, bare = to_images(np.asarray(clean)[None]), open_network("resnet50.a1_in1k").network
    torch.manual_seed(0)
    (attacked,) = to_pixels(craft(PGD(Budget("linf", 4 / 255), 3), bare, images, bare(images).argmax(1)))
    changed = [noisy(clean, random, 4), recompressed(clean, random, 70), clean.filter(ImageFilter.SHARPEN)]
    attack, *harmless = network(to_images(np.stack([attacked, clean, *changed])))[:, 0].tolist()
    assert attack > max(harmless) + 1


def test_the_score_only_grows_with_evidence_and_each_reason_follows_its_own():
    torch.manual_seed(0)
    clean, attacked = torch.randn(2, 400, len(FUSED_SIGNALS))
    attacked[:200, FUSED_SIGNALS.index("residual_mean")] += 6
    attacked[200:, FUSED_SIGNALS.index("fall")] += 6
    # Left to itself, the fit would learn that a high rise is harmless.
    attacked[:, FUSED_SIGNALS.index("rise")] -= 2
    detector = FusedDetector()
    detector.fit(clean, attacked)
    for step in torch.eye(len(FUSED_SIGNALS))[: len(RISING_SIGNALS)]:
        assert (detector(attacked + 5 * step) > detector(attacked)).all()
    assert (detector.reason_scores(attacked).argmax(1) == (torch.arange(400) >= 200)).float().mean() > 0.97
