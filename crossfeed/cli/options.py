"""The options that several commands share, and the types of options."""

import functools
import math
from collections.abc import Callable
from typing import Any

import click

from crossfeed.cli.formats import FORMATS

formats = click.Choice(list(FORMATS))
targets = click.Choice(sorted({name for row in FORMATS.values() for name in row.converters}))

Command = Callable[..., Any]


def _axis(text: str) -> int | None:
    if text.lower() == "none":
        return None
    try:
        return int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither an integer nor 'none'.") from None


def shape(text: str) -> tuple[int, ...]:
    sizes = text.strip("()[], ").replace("x", ",").split(",")
    if not all(size.strip().isdecimal() and int(size) for size in sizes):
        raise click.BadParameter(f"{text!r} is not like 28,28 or 64,64,3.")
    return tuple(map(int, sizes))


def dtype(text: str) -> str:
    from crossfeed.loaders.tfrecord.stored_format import NUMBERS

    if text not in NUMBERS:
        raise click.BadParameter(f"{text!r} is not one of {', '.join(NUMBERS)}.")
    return text


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise click.BadParameter(f"{text!r} is not a positive number.")
    return float(text)


format = click.option("--format", type=formats, help="Which files to take from a mixed folder.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
axis = click.option(
    "--axis",
    type=_axis,
    default="0",
    metavar="N|none",
    help="The axis that holds the samples (0). With none, each dataset is one sample.",
)


def keys(meaning: str) -> Callable[[Command], Command]:
    return click.option("-k", "--key", "keys", multiple=True, help=f"{meaning} May be repeated.")


def data(command: Command, any_suffix: bool = False) -> Command:
    """Gives the command the files that its PATH arguments lead to."""

    @click.argument("paths", metavar="PATH...", nargs=-1, required=True)
    @format
    @functools.wraps(command)
    def with_data(paths: Any, format: Any, keys: Any, axis: Any = 0, **others: Any) -> Any:
        from crossfeed.cli.data import find_data

        return command(find_data(paths, format, keys, axis, any_suffix), **others)

    return with_data


def data_of_any_suffix(command: Command) -> Command:
    """Gives the command also the files of its format that a loader would pass over."""
    return data(command, any_suffix=True)
