"""The steps of an export: link the graph, choose its precisions, fit the flag's detector, and calibrate the flag."""

import logging
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import onnxruntime
from safetensors.numpy import save

from steadygaze.bundles.calibration import clean_scores, clean_sureness, dark_lead_per_gain, describe_rate
from steadygaze.bundles.offline import offline_runner
from steadygaze.bundles.replay import record_replay
from steadygaze.bundles.writing import seal, staged
from steadygaze.errors import BundleError
from steadygaze.imaging.decode import Pixels
from steadygaze.manifest import (
    DEVICES,
    FLAG_FILE,
    MAIN,
    RESIDUAL_FILE,
    TRAINED_ON_FILE,
    Calibration,
    FlagRule,
    Manifest,
    Provenance,
    Role,
    StoredNetwork,
)
from steadygaze.memory.radius import describe_radius, radius_for
from steadygaze_training.export.assembly import Assembly
from steadygaze_training.export.detector import make_detector
from steadygaze_training.export.graphs import GraphMaker
from steadygaze_training.export.plan import ExportPlan, split_data
from steadygaze_training.exportable import Exportable
from steadygaze_training.graphs.shell import SHIPPED_RESIDUAL, member_name

log = logging.getLogger(__name__)


def export(plan: ExportPlan, out: Path, *, overwrite: bool = False) -> None:
    sentinel, size = plan.sentinel, plan.sentinel.input.size
    for number, member in enumerate(plan.members, 1):
        if (member.labels, member.input) != (sentinel.labels, plan.members[0].input):
            raise BundleError(f"member {number} has other labels than the sentinel, or another input than member 1")
    with staged(out, overwrite=overwrite) as folder:
        split = split_data(plan)
        assembly = Assembly(plan, split.fit.pixels, _clear_lead(plan, split.fit.pixels))
        maker = GraphMaker(plan, split, assembly)
        chosen = {device: maker.choose(device) for device in DEVICES}
        detector = make_detector(plan, split, chosen["cpu"][1].model, chosen["cuda"][1].model)
        (folder / RESIDUAL_FILE).write_bytes(plan.residual.read_bytes())
        (folder / FLAG_FILE).write_bytes(save({**detector.weights}))
        runners = {}
        for device, (graph, candidate) in chosen.items():
            detector.put_into(candidate.model)
            (folder / graph.file).write_bytes(content := candidate.model.SerializeToString())
            runners[device] = offline_runner(content, device, size)
            if graph.factors:
                (folder / graph.factors).write_bytes(save({**candidate.factors}))
        record_replay(folder, runners, size, plan.second_input)
        log.info("calibrating the flag on %d images", len(split.calibration))
        lead_per_gain = dark_lead_per_gain(runners["cpu"], split.of_the_classes) if plan.stretch else None
        calibration = Calibration(
            scores=clean_scores(runners, split.calibration),
            sureness=clean_sureness(runners, split.of_the_classes, lead_per_gain),
            fitted_on=sorted([*split.fit.fingerprints, *(split.harmless.fingerprints if split.harmless else ())]),
            calibrated_on=sorted(split.calibration.fingerprints),
        )
        libraries = ["steadygaze", "torch" if sentinel.checkpoint else "onnx"]
        manifest = Manifest(
            labels=sentinel.labels,
            input=sentinel.input,
            stretch=plan.stretch,
            view=plan.view,
            clear_lead=assembly.clear_lead,
            networks=_store_networks(folder, plan),
            graphs={device: {MAIN: graph} for device, (graph, _) in chosen.items()},
            maps=assembly.maps,
            flag=FlagRule(
                method="fused",
                false_alarm_rate=split.false_alarm_rate,
                purified_size=assembly.purified_size,
                enlarges=assembly.enlarges or None,
                cautious=True,
                shift_threshold=detector.shift_threshold,
            ),
            memory_radius=(radius := radius_for(split.calibration.pixels)),
            lead_per_gain=lead_per_gain,
            provenance=Provenance(
                created=datetime.now(UTC).date().isoformat(),
                versions={name: version(name) for name in libraries} | {"onnxruntime": onnxruntime.__version__},
                seed=plan.seed,
                fit_images=len(split.fit),
                fit_attacks=detector.attacks,
                notes=plan.notes,
            ),
        )
        if plan.trained_on:
            (folder / TRAINED_ON_FILE).write_bytes(bytes.fromhex("".join(sorted(plan.trained_on))))
        seal(folder, manifest, calibration)
    log.info(describe_radius(radius))
    for arrival, count in calibration.counts.items():
        log.info(describe_rate(arrival, count, split.false_alarm_rate))


def _clear_lead(plan: ExportPlan, pixels: Pixels) -> float | None:
    if not plan.cascade or len(plan.members) < 2 or plan.second_input:
        return None
    from steadygaze_training.export.cascade import clear_lead

    return clear_lead(plan, pixels)


def _store_networks(folder: Path, plan: ExportPlan) -> list[StoredNetwork]:
    origin = "The weights that ship with steadygaze" if plan.residual == SHIPPED_RESIDUAL else "Its owner's weights"
    return [
        _store_network(folder / "sentinel.safetensors", plan.sentinel, "sentinel"),
        *(
            _store_network(folder / f"{member_name(index)}.safetensors", member, "member", vote)
            for index, (member, vote) in enumerate(zip(plan.members, plan.votes, strict=True))
        ),
        StoredNetwork(
            role="residual",
            input=plan.sentinel.input,
            file=RESIDUAL_FILE,
            architecture="Residual network",
            training=f"{origin}, trained on a bank of attacks and on harmless images.",
        ),
    ]


def _store_network(path: Path, network: Exportable, role: Role, vote: float = 1.0) -> StoredNetwork:
    if checkpoint := network.checkpoint:
        checkpoint.save(path)
    return StoredNetwork(
        role=role,
        input=network.input,
        file=path.name if checkpoint else None,
        architecture=network.architecture,
        training=network.training,
        vote=vote,
        weights_sha256=checkpoint.digest if checkpoint else None,
        map_layer=network.map_layer,
        attack_check=network.attack_check,
    )
