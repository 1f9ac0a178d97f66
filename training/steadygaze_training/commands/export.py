from argparse import ArgumentParser, Namespace
from pathlib import Path

from steadygaze.commands.arguments import add_bundle_output, number
from steadygaze.errors import ParameterError
from steadygaze.folders import find_images, find_labelled_images
from steadygaze.manifest import VIEW_NAMES
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.export import ExportPlan, export


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--sentinel",
        type=Path,
        required=True,
        metavar="FILE",
        help="the undefended network that feeds the flag",
    )
    add(
        "--members",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="the adversarially trained networks",
    )
    add("--votes", type=number(), nargs="+", metavar="WEIGHT", help="one for each member (default: equal)")
    add("--view", choices=VIEW_NAMES, help="decides the label (default: raw, or squeezed without members)")
    add("--data", type=Path, required=True, metavar="DIR", help="class folders, held out of training")
    add("--photos", type=Path, metavar="DIR", help="more images to calibrate on; no labels needed")
    add("--no-factorise", action="store_true", help="keep the members whole in the CPU graph, which is slower")
    add("--notes", type=Path, metavar="FILE", help="Markdown in UTF-8, to end the model card with")
    add("--seed", type=int, default=0, help="decides the split and the attacks (default: %(default)s)")
    add_bundle_output(parser)


def run(arguments: Namespace) -> None:
    votes = arguments.votes or [1.0] * len(arguments.members)
    if len(votes) != len(arguments.members):
        raise ParameterError(f"--votes has {len(votes)} weights for {len(arguments.members)} members")
    try:
        notes = arguments.notes.read_text("utf-8-sig") if arguments.notes else ""
    except UnicodeError as error:
        raise ParameterError(f"{arguments.notes} is not UTF-8; save it as that") from error
    sentinel = Checkpoint.load(arguments.sentinel)
    plan = ExportPlan(
        sentinel=sentinel,
        members=[Checkpoint.load(path) for path in arguments.members],
        votes=votes,
        view=arguments.view or ("raw" if arguments.members else "squeezed"),
        images=find_labelled_images(arguments.data, sentinel.description.labels),
        photos=find_images([arguments.photos]) if arguments.photos else (),
        factorise=not arguments.no_factorise,
        notes=notes,
        seed=arguments.seed % 2**32,
    )
    export(plan, arguments.out, overwrite=arguments.overwrite)
    print(f"wrote {arguments.out}")
