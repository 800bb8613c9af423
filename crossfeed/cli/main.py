"""The commands and their options. Each imports its work only when it runs, to start quickly."""

import contextlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from crossfeed import __version__
from crossfeed.cli import options
from crossfeed.cli.commands import cache as stored
from crossfeed.cli.terminal import RefusalError, complain
from crossfeed.errors import DataError, DataWarning
from crossfeed.loaders.progress import hidden_bars

_FAILED, _SIGNALLED = 1, 128


def _print_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        from crossfeed.loaders.arrays.compiled import loop

        click.echo(f"crossfeed {__version__}\n{loop.description()}")
        context.exit()


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the version and the read path, and exit.",
)
def crossfeed() -> None:
    """Look at, check, time and convert data: HDF5, TFRecord, Zarr, NumPy and image folders.

    A PATH is a file, a folder, a glob, a URL, or name@N for a set of TFRecord shards.
    """


@crossfeed.command()
@options.data
@options.keys("Report only this key, and load it in the call.")
@options.axis
@options.as_json
def inspect(data: Any, as_json: bool) -> None:
    """List keys, shapes and storage, and the Python call that loads them."""
    from crossfeed.cli.commands.inspect import inspect

    inspect(data, as_json)


@crossfeed.command()
@options.data
@click.option("-o", "--output", required=True, type=Path, metavar="FILE", help="A PNG or JPEG.")
@options.keys("The key to show. Further ones are its labels.")
@options.axis
@click.option("-n", "--count", type=click.IntRange(1, 256), default=16, help="Samples (16).")
@click.option("--seed", type=click.IntRange(0), help="Choose at random, not the first ones.")
@click.option("--shape", type=options.shape, metavar="H,W[,C]", help="Of flat or raw samples.")
@click.option("--dtype", type=options.dtype, default="uint8", help="Of raw bytes (uint8).")
def preview(data: Any, output: Path, **request: Any) -> None:
    """Draw a labelled grid of images or clips."""
    from crossfeed.cli.commands.preview import Request, preview

    preview(data, output, Request(**request))


@crossfeed.command()
@options.data_of_any_suffix
@options.keys("Read only this dataset.")
def verify(data: Any) -> int:
    """Read everything, and list each damaged file. Exits with 1 if there is one."""
    from crossfeed.cli.commands.verify import verify

    return 0 if verify(data) else _FAILED


@crossfeed.command()
@options.data
@options.keys("Load this key. By default, those that inspect suggests.")
@options.axis
@click.option("--batch-size", type=click.IntRange(1), default=32, help="Samples in a batch (32).")
@click.option("--seconds", type=options.seconds, default=2.0, help="Of each of 4 to 6 runs (2).")
def bench(data: Any, batch_size: int, seconds: float) -> None:
    """Measure loading, name the bottleneck, and say what to change."""
    from crossfeed.cli.commands.bench import bench

    bench(data, batch_size, seconds)


@crossfeed.command()
@click.argument("src")
@click.argument("dst")
@options.format
@click.option("--to", type=options.targets, help="The format of DST, if its name does not tell.")
@options.keys("Rechunk or convert only this key.")
@options.axis
@click.option(
    "--compression",
    metavar="NAME",
    help="none or gzip; also lzf, lz4, zstd or blosc for HDF5, and zlib for TFRecord.",
)
@click.option("--num-shards", type=click.IntRange(1, 99_999), default=1, help="TFRecord files (1).")
@click.option("--pad", is_flag=True, help="Fill up ragged features, and store their lengths.")
@click.option("--overwrite", is_flag=True, help="Replace files, and remove stale output.")
def convert(src: str, format: Any, keys: Sequence[str], axis: int | None, **request: Any) -> None:
    """Rechunk HDF5 for shuffled reading, or convert between HDF5 and TFRecord."""
    from crossfeed.cli.commands.convert import Request, convert
    from crossfeed.cli.data import find_data

    convert(find_data([src], format, keys, axis), Request(**request))


@crossfeed.group(invoke_without_command=True)
@click.pass_context
def cache(context: click.Context) -> None:
    """List or clear stored indexes, downloads and decoded images."""
    if context.invoked_subcommand is None:
        stored.list_cache(as_json=False)


@cache.command("list")
@options.as_json
def list_cache(as_json: bool) -> None:
    """Show the size of each kind of entry."""
    stored.list_cache(as_json)


@cache.command("clear")
@click.argument("kinds", nargs=-1, type=click.Choice(list(stored.KINDS)))
@click.option("--all", "everything", is_flag=True, help="Clear every kind.")
def clear_cache(kinds: Sequence[str], everything: bool) -> None:
    """Delete entries. They are made again when they are needed."""
    if not (kinds or everything):
        raise click.UsageError(f"Name some of {', '.join(stored.KINDS)}, or pass --all.")
    stored.clear_cache(list(stored.KINDS) if everything else kinds)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        with _tidy_streams(), _stopping_cleanly():
            return int(crossfeed.main(arguments, "crossfeed", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "crossfeed"
        complain("error", f"{error.format_message()} See `{command} --help`.")
        return error.exit_code
    except click.Abort:
        return _SIGNALLED + signal.SIGINT
    except Exception as error:
        if os.environ.get("CROSSFEED_TRACEBACK"):
            raise
        complain("error", _explained(error))
        return _FAILED


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno:
        where = f"{os.fsdecode(error.filename2 or error.filename)!r}: " if error.filename else ""
        return f"{where}{os.strerror(error.errno)}."
    if isinstance(error, DataError | RefusalError | OSError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error} (CROSSFEED_TRACEBACK=1 shows where.)"


@contextlib.contextmanager
def _tidy_streams() -> Iterator[None]:
    """Prints each warning once, as one line, and shows progress bars only on a terminal."""
    shown: set[str] = set()

    def show(message: Any, *details: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            complain("warning", message)

    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("always", DataWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        if not sys.stderr.isatty():
            stack.enter_context(hidden_bars())
        yield


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Makes SIGTERM unwind the stack as Ctrl-C does, so that partial files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNALLED + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
