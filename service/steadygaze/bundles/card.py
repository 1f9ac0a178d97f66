"""The model card, written from the manifest so that it cannot disagree with it."""

import re

from steadygaze.manifest import AttackCheck, Calibration, Comparison, Manifest, StoredNetwork

LABELS_SHOWN = 30

DEFENCES = {
    "adversarial_training": "An ensemble gives the label, from the {view} view. A separate sentinel feeds the flag.",
    "preprocessing_only": (
        "**This model is not adversarially trained.** One network gives the label, from the {view} view, and "
        "feeds the flag. An attacker who takes gradients through the flag defeats it."
    ),
}
DOUBTED = (
    "**This model has not been shown to be robust.** A member gives the label, but did not pass the attack below. A "
    "separate sentinel feeds the flag."
)
FLAGS = {
    "fused": "The flag combines the residual network with the sentinel's answers for the raw view and a purified view.",
    "three_views": "The flag compares the sentinel's answers for the raw, the smoothed and the squeezed view.",
}
FITTED = "Fitted on {images:,} images, harmlessly changed copies of them, and these attacks on the sentinel: {attacks}."
ADOPTED = (
    "The sentinel could not be attacked, so the flag has the weights that were fitted for `imagenet`. They were "
    "rescaled to this network's signals on {images:,} images and harmlessly changed copies of them."
)
UNLABELLED = "They had no labels, so a graph is rejected if it changes over 1% of the confident answers."
NO_MAPS = "**It has no heatmaps,** because no true Grad-CAM could be derived for its networks."

LIMITS = """\
- The flag is an alarm, not a guarantee. An attacker who knows the flag can stay under it.
- The false-alarm rate holds on average, for images like the calibration images. For other images, run
  `steadygaze calibrate`.
- Every image gets one of the labels, even if it shows none of them. Only some such answers are marked `unsure`.
- The heatmap shows where the evidence for the label lay. It does not show where an image was changed."""


def model_card(manifest: Manifest, calibration: Calibration) -> str:
    size, provenance = manifest.input.size, manifest.provenance
    labels = ", ".join(map(_literal, manifest.labels[:LABELS_SHOWN]))
    votes = sum(member.vote for member in manifest.members)
    networks = [(f"member, {one.vote / votes:.0%} of the vote", one) for one in manifest.members]
    lines = [
        "# Model card",
        "",
        f"A steadygaze bundle for {len(manifest.labels):,} classes at {size} × {size} px: "
        + labels
        + (", and the others in `manifest.json`." if len(manifest.labels) > LABELS_SHOWN else "."),
        "",
        f"An upload of another size is {manifest.input}."
        + f" For the member, it is {manifest.second_input}." * bool(manifest.second_input),
        "",
        (
            DOUBTED if manifest.members and manifest.defence == "preprocessing_only" else DEFENCES[manifest.defence]
        ).format(view=manifest.view)
        + " A flagged image gets the label of the purified view." * bool(manifest.flagged_view)
        + f" The first member answers alone if it leads by {manifest.clear_lead} logits." * bool(manifest.clear_lead),
        "",
        "## Networks",
        "",
        *(
            f"- **{network.architecture}** ({role}). {network.training}{_findings(network, maps=manifest.maps)}"
            for role, network in [*networks, *((one.role, one) for one in manifest.networks if one.role != "member")]
        ),
        "",
        *([] if manifest.maps else [NO_MAPS, ""]),
        "## Graphs",
        "",
        "Each graph was compared with the same networks in fp32, on clean images. "
        + (
            "One that loses over a point of accuracy is rejected."
            if manifest.graph("cpu").comparison.accuracy is not None
            else UNLABELLED
        ),
        "If there were few images and a label differed, the count also includes shifted copies of the images.",
        "",
        "| Device | Precision | Images | Accuracy | In fp32 | Same label | |",
        "|---|---|---|---|---|---|---|",
    ]
    for device in manifest.graphs:
        graph = manifest.graph(device)
        lines += [_row(device, comparison, "rejected") for comparison in graph.rejected]
        lines.append(_row(device, graph.comparison, "published"))
    lines += [
        "",
        "## Flag",
        "",
        FLAGS[manifest.flag.method],
        (FITTED if provenance.fit_attacks else ADOPTED).format(
            images=provenance.fit_images, attacks="; ".join(provenance.fit_attacks)
        ),
        calibration_line(calibration),
        "",
        "## What it cannot do",
        "",
        LIMITS,
        "",
        provenance.notes,
    ]
    return "\n".join(lines).rstrip() + "\n"


def calibration_line(calibration: Calibration) -> str:
    counts = " and ".join(f"{count:,} {arrival} images" for arrival, count in sorted(calibration.counts.items()))
    return f"Calibrated on each graph with {counts}, used for nothing else."


def _findings(network: StoredNetwork, *, maps: bool) -> str:
    layer = f" Its heatmap is the Grad-CAM of {_literal(network.map_layer)}." if maps and network.map_layer else ""
    return f"{layer} {describe_check(network.attack_check)}" if network.attack_check else layer


def describe_check(check: AttackCheck) -> str:
    measure = "accuracy" if check.labelled else "agreement with the sentinel's clean answers"
    return (
        f"On {check.images} images, its {measure} went from {check.before:.0%} to {check.after:.0%} under "
        f"{check.attack}. {check.verdict}"
    )


def _row(device: str, comparison: Comparison, outcome: str) -> str:
    shares = (comparison.accuracy, comparison.pytorch_accuracy, comparison.same_label)
    cells = [
        device,
        comparison.form,
        f"{comparison.images:,}",
        *("not measured" if share is None else f"{share:.1%}" for share in shares),
    ]
    return f"| {' | '.join(cells)} | {outcome} |"


def _literal(text: str) -> str:
    """Escape users' text, so that Markdown shows it literally."""
    return re.sub(r"([^\w\s,'-]|_)", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
