from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import Literal, get_args, get_origin

from pydantic import ValidationError

from steadygaze.errors import ParameterError, first_fault
from steadygaze.server import serve
from steadygaze.settings import Settings


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "Each option is also a variable: --max-queue is STEADYGAZE_MAX_QUEUE, and so on."
    parser.add_argument("bundles", nargs="*", metavar="BUNDLE", default=SUPPRESS, help="folders (default: cifar10)")
    for name, field in Settings.model_fields.items():
        if field.description:
            parser.add_argument(
                f"--{name.replace('_', '-')}",
                default=SUPPRESS,
                choices=get_args(field.annotation) if get_origin(field.annotation) is Literal else None,
                help=field.description + (f" (default: {field.default})" if field.default is not None else ""),
            )


def run(arguments: Namespace) -> None:
    try:
        settings = Settings(**{name: value for name, value in vars(arguments).items() if name != "command"})
    except ValidationError as error:
        raise ParameterError(f"bad option or STEADYGAZE_ variable {first_fault(error)}") from None
    serve(settings)
