"""`steadygaze export`: make a bundle from checkpoints."""

from argparse import Namespace

from steadygaze.errors import ParameterError
from steadygaze.imaging.decode import fingerprint
from steadygaze.imaging.folders import find_images, find_labelled_images, read_images
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.commands.flag_options import with_flag_options
from steadygaze_training.export.bundle import export
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.importing.labels import folder_aliases
from steadygaze_training.tracing.networks import exportable


def run(arguments: Namespace) -> None:
    votes = arguments.votes or [1.0] * len(arguments.members)
    if len(votes) != len(arguments.members):
        raise ParameterError(f"--votes has {len(votes)} weights for {len(arguments.members)} members")
    sentinel = Checkpoint.load(arguments.sentinel)
    labels = sentinel.description.labels
    trained_on = find_images([arguments.trained_on]) if arguments.trained_on else []
    plan = ExportPlan(
        sentinel=exportable(sentinel),
        members=[exportable(Checkpoint.load(path)) for path in arguments.members],
        votes=votes,
        view=arguments.view or "raw",
        images=find_labelled_images(arguments.data, labels, folder_aliases(labels)),
        trained_on={fingerprint(pixels) for _, pixels, *_ in read_images(trained_on, sentinel.description.input)},
        factorise=not arguments.no_factorise,
        cascade=not arguments.no_cascade,
        notes=arguments.notes or "",
    )
    export(with_flag_options(plan, arguments), arguments.out, overwrite=arguments.overwrite)
    print(f"wrote {arguments.out}")
