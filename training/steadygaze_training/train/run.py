"""A whole training run: train the sentinel, train the boosted members, and export the bundle."""

import logging
from collections.abc import Sequence
from pathlib import Path

from steadygaze.bundles.writing import check_replaceable
from steadygaze_training.export.bundle import export
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.tracing.networks import exportable
from steadygaze_training.train.distributed import joined_processes
from steadygaze_training.train.estimate import announce_time
from steadygaze_training.train.prepare import Material, start
from steadygaze_training.train.recipe import Recipe
from steadygaze_training.train.stages import train_lineup, train_undefended
from steadygaze_training.train.workspace import Workspace

log = logging.getLogger(__name__)


def train(
    recipe: Recipe,
    material: Material,
    out: Path,
    *,
    seed: int = 0,
    overwrite: bool = False,
    photos: Sequence[Path] = (),
    notes: str = "",
) -> None:
    """Train, and write the bundle `out`. If the run is killed, the same call resumes from the last saved step."""
    out = out.resolve()
    workspace = Workspace(out)
    check_replaceable(out, overwrite=overwrite)
    with joined_processes() as processes:
        context = start(recipe, material, workspace, processes, seed)
        announce_time(context)
        sentinel = train_undefended(context, "sentinel", on_views=True)
        members, votes = train_lineup(context, recipe.members.lineup)
    if processes.leads:
        index = context.index
        held_out = {index.paths[row]: index.classes[row] for row in index.held_out}
        trained_on = context.rows.fingerprints(index.training) | (
            context.origin.trained_on if context.origin else set()
        )
        networks = exportable(sentinel), [*map(exportable, members)]
        taught = bool({*index.model_labelled} & {*index.held_out})
        plan = ExportPlan(
            *networks, votes, recipe.view, held_out, taught, photos, trained_on=trained_on, notes=notes, seed=seed
        )
        export(plan, out, overwrite=overwrite)
        workspace.finish()
        log.info("wrote %s", out)
