"""What an operator sees of a flagged upload. It is drawn from the decoded pixels, so the file is never served."""

import hashlib
from datetime import UTC, datetime

import numpy as np
from PIL import Image, ImageFilter

from steadygaze.imaging.decode import Pixels
from steadygaze.inference.assessment import Assessment, Original
from steadygaze.inference.overlay import data_url, fitted_size, overlay
from steadygaze.inference.whole import Whole
from steadygaze.review.schemas import Evidence, Pictures, Sighted
from steadygaze.schemas import ClassifyOptions

SIDE, THUMBNAIL_SIDE = 448, 96
MAGNIFICATION, OF_SMALL_IMAGES, SMALL_SIDE = 12, 4, 64
"""In a small image, the picture's own detail is much stronger."""


def magnified_residual(pixels: Pixels) -> Image.Image:
    """What a 3 × 3 mean removes, around mid-grey. It is the fine detail that the residual network reads."""
    residual = pixels.astype(np.int16) - np.asarray(Image.fromarray(pixels).filter(ImageFilter.BoxBlur(1)))
    gain = MAGNIFICATION if len(pixels) > SMALL_SIDE else OF_SMALL_IMAGES
    image = Image.fromarray((128 + gain * residual).clip(0, 255).astype(np.uint8))
    return image.resize((len(pixels) * max(1, SIDE // len(pixels)),) * 2, Image.Resampling.NEAREST)


def evidence_of(assessment: Assessment) -> Evidence:
    (picture, reading, *_), model = assessment.whole.suspect, assessment.model
    maps = {
        "answer": (picture.deciding, reading.heatmap),
        "raw": (picture, reading.view_heatmaps[0]),
        "purified": (picture, reading.view_heatmaps[-1]),
    }
    pictures = {name: data_url(overlay([one], SIDE)) if model.info.maps else None for name, one in maps.items()}
    pictures["picture"] = data_url(picture.preview.resize(fitted_size(picture, SIDE)))
    pictures["residual"] = data_url(magnified_residual(picture.pixels))
    answer = model.writer.describe(assessment.whole, ClassifyOptions(heatmap="grid"), assessment.probing)
    answer.views = model.writer.describe(Whole.of([assessment.whole.suspect]), ClassifyOptions(heatmap="none")).views
    return Evidence(answer=answer, pictures=Pictures.model_validate(pictures))


def summary_of(assessment: Assessment, original: Original) -> Sighted:
    info, (_, caller, place, _), whole = assessment.model.info, assessment.upload, assessment.whole
    picture = whole.suspect.picture
    recalled = next(finding.recalled for finding in assessment.findings if finding.picture is picture)
    origin = recalled.found.origin if recalled else original.sha256
    return Sighted(
        time=datetime.now(UTC),
        sha256=original.sha256,
        model=info.model,
        model_version=info.model_version,
        key=caller.key or "",
        request_id=caller.request_id or "",
        place=place,
        label=assessment.label,
        p_value=whole.flag.p_value,
        reasons=whole.flag.reasons,
        search=hashlib.sha256(repr((info.model, caller.key, origin)).encode()).hexdigest()[:12],
        thumbnail=data_url(picture.preview.resize(fitted_size(picture, THUMBNAIL_SIDE))),
    )
