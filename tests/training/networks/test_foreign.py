import pytest
import torch
from torch import nn

from pictures import crops
from steadygaze_training.batches import to_images
from steadygaze_training.networks.imported import Imported

IMAGES = to_images(crops(2, size=16))


class Ending(nn.Module):
    def __init__(self, outputs, ending):
        super().__init__()
        torch.manual_seed(0)
        self.features, self.flat, self.active = nn.Conv2d(3, 64, 4, 4), nn.Flatten(2), nn.ReLU()
        self.head, self.ending = nn.Linear(64, outputs), ending

    def logits(self, images):
        return 9 * self.head(self.active(self.flat(self.features(images))).mean(2))

    def forward(self, images):
        return self.ending(self.logits(images))


@pytest.mark.parametrize(
    ("outputs", "ending"),
    [
        (3, lambda logits: logits.squeeze()),
        (3, lambda logits: logits.softmax(1)),
        (3, lambda logits: logits.log_softmax(1).exp()),
        (3, lambda logits: (logits.repeat(1, 2), {"scores": logits})),
        (1, lambda logits: logits.squeeze()),
        (1, lambda logits: logits.sigmoid()[:, 0]),
        (2, lambda logits: logits.softmax(1)[:, 1]),
    ],
)
def test_any_ending_gives_the_models_probabilities_and_the_map_of_its_cells(outputs, ending):
    network = Imported(library="function", name="a:b").around(model := Ending(outputs, ending))
    network.examine(IMAGES, max(2, outputs))
    look, logits = network.look(IMAGES[:1]), model.logits(IMAGES[:1])
    expected = logits.softmax(1) if outputs > 1 else torch.cat([-logits, logits], 1).sigmoid()
    assert torch.allclose(look.logits.softmax(1), expected, atol=1e-5)
    assert look.class_map(torch.tensor([1])).shape == (1, 4, 4)
