"""`steadygaze explain`: draw an image's Grad-CAM heatmap beside its learned mask."""

import os
from argparse import Namespace
from pathlib import Path

import torch
from PIL import Image

from steadygaze.bundles.bundle import Bundle
from steadygaze.errors import ParameterError
from steadygaze.imaging.decode import decode
from steadygaze.imaging.folders import free_name
from steadygaze.inference.overlay import fitted_size, overlay
from steadygaze.inference.side_by_side import PANEL, Panel, caption, side_by_side
from steadygaze.schemas import Prediction
from steadygaze_training.batches import to_images, to_pixels
from steadygaze_training.defence.attention import normalise
from steadygaze_training.defence.loading import load_defence
from steadygaze_training.devices import accelerated
from steadygaze_training.networks.imported import TRUSTED_FUNCTIONS
from steadygaze_training.studies.learned_mask import learn_masks, perturber


def run(arguments: Namespace) -> None:
    out = arguments.out or free_name(Path(), f"{arguments.image.stem}-explained", ".png")
    if os.path.lexists(out):
        raise ParameterError(f"{out} already exists; choose another --out")
    TRUSTED_FUNCTIONS.set(frozenset(arguments.functions))
    bundle = Bundle.open(arguments.bundle)
    if not bundle.manifest.maps:
        raise ParameterError(f"the bundle {bundle.name} has no heatmaps to compare a learned mask with")
    with arguments.image.open("rb") as file:
        picture = decode(file, bundle.manifest.input, bundle.manifest.second_input)
    defence, decides = accelerated(load_defence(bundle)), arguments.target == "answer"
    model = defence.answer_logits if decides else defence.sentinel_logits
    image = to_images(picture.pixels[None]).to(defence.device)
    torch.manual_seed(arguments.seed)
    mask, analysis = learn_masks(model, image, arguments.filling, arguments.steps), defence.analyse(image)
    perturbed = perturber(image, arguments.filling)(mask)
    index = int(model(image).argmax())
    before, after = (
        caption(Prediction(label=bundle.manifest.labels[index], class_index=index, confidence=float(share[0, index])))
        for share in (model(image).softmax(1), model(perturbed).softmax(1))
    )
    grad_cam = analysis.heatmap[0] if decides else analysis.view_heatmaps[0, 0]
    deleted, size = f"{1 - float(mask.mean()):.0%} deleted", fitted_size(picture, PANEL)
    # The mask is learned on the sentinel's square, and the answer's own map lies on the members' region.
    if decides and picture.second:
        grad_cam = defence.analyse(image, to_images(picture.second.pixels[None]).to(image)).heatmap[0]
    panels = [
        Panel("Picture", before, picture.preview.resize(size, Image.Resampling.BILINEAR)),
        Panel("Grad-CAM", "", overlay([(picture.deciding if decides else picture, grad_cam.cpu().numpy())], PANEL)),
        Panel("Learned mask", deleted, overlay([(picture, normalise(1 - mask[0])[0].cpu().numpy())], PANEL)),
        Panel(
            f"With {arguments.filling} there", after, Image.fromarray(to_pixels(perturbed)[0]).resize((min(size),) * 2)
        ),
    ]
    side_by_side(panels, "Bright: where the evidence for the label lies.").save(out, "PNG")
    print(f"wrote {out}: {before!r} became {after!r}, with {deleted}")
