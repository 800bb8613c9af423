"""`crossfeed convert`: write drafts, verify them, and only then give them their names."""

import errno
import os
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from crossfeed.cli.data import Data
from crossfeed.cli.formats import FORMATS
from crossfeed.cli.overwriting import refuse_if_read
from crossfeed.cli.recognition import format_by_name
from crossfeed.cli.terminal import RefusalError, counted, say, size_text
from crossfeed.errors import DataError, listing
from crossfeed.loaders.files.atomic_write import drafts_beside, publish, refuse_special

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Request:
    dst: str
    to: str | None
    compression: str | None
    num_shards: int
    pad: bool
    overwrite: bool

    @property
    def target(self) -> Path:
        return Path(self.dst).expanduser()

    @property
    def is_folder(self) -> bool:
        return self.dst.endswith(os.sep) or self.target.is_dir()


class Plan(NamedTuple):
    finals: dict[str, Path]  # Where each draft goes, by its name.
    write: Callable[[Path], list[str]]  # Fills a folder with the drafts. Returns lines to print.
    stale: Sequence[Path] = ()  # Earlier output under other names, which is removed.


def convert(data: Data, request: Request) -> None:
    plan: Plan = _converter(data, request).plan(data, request)
    refuse_if_read([*plan.finals.values(), *plan.stale], data)
    _check_free(plan.finals.values(), request.overwrite)

    identities = [file.identity() for file in data.files]
    with drafts_beside(request.target) as folder:
        try:
            lines = plan.write(folder)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise RefusalError(
                f"{request.dst!r} cannot be written: {os.strerror(error.errno)}. Nothing was kept. "
                "Make room, or choose another DST."
            ) from error
        for file, identity in zip(data.files, identities, strict=True):
            if not file.is_still(identity):
                raise DataError(f"{file.name!r} changed meanwhile. Convert it once it is complete.")
        finals = {folder / name: final for name, final in plan.finals.items()}
        publish(finals, request.overwrite, plan.stale)
    size = size_text(sum(final.stat().st_size for final in plan.finals.values()))
    name = request.dst + f"@{request.num_shards}" * (request.num_shards > 1)
    say(f"Wrote and verified {name}: {counted(len(plan.finals), 'file')}, {size}", bold=True)
    for line in lines:
        say(line)
    if plan.stale:
        say(f"Removed from an earlier conversion: {listing([*map(str, plan.stale)])}.")


def _converter(data: Data, request: Request) -> Any:
    """Checks the request, and imports the module for it, which has `COMPRESSIONS` and `plan`."""
    if "://" in request.dst:
        raise RefusalError("DST must be a local path.")
    source, rows = data.format, FORMATS.values()
    if not source.converters:
        read = " and ".join(row.title for row in rows if row.converters)
        raise RefusalError(
            f"convert reads only {read}, and SRC holds {source.title} {source.noun}s. Load those "
            "as they are, with the call that `crossfeed inspect` prints."
        )
    to = request.to or format_by_name(request.target.name)
    if to is None and (request.is_folder or not is_one_file(data)):
        to = source.name if source.name in source.converters else None
    if to is None:
        written = [row for row in rows if any(row.name in other.converters for other in rows)]
        suffixes = " or ".join(row.suffix for row in written)
        flags = " or ".join(f"--to {row.name}" for row in written)
        raise RefusalError(f"End DST in {suffixes}, or pass {flags}.")
    if to not in source.converters:
        title = source.title + " already" * (to == source.name)
        targets = " or ".join(FORMATS[name].title for name in source.converters)
        raise RefusalError(f"SRC is {title}. It can be converted to {targets}.")
    converter = pkgutil.resolve_name(source.converters[to])
    if request.compression not in (None, *converter.COMPRESSIONS):
        raise RefusalError(f"For {to}, --compression is one of {listing(converter.COMPRESSIONS)}.")
    if request.num_shards > 1 and not FORMATS[to].has_shards:
        sharded = " or ".join(row.title for row in rows if row.has_shards)
        raise RefusalError(f"--num-shards applies only when writing {sharded}.")
    if request.pad and not source.is_ragged:
        ragged = " or ".join(row.title for row in rows if row.is_ragged)
        raise RefusalError(f"--pad applies only when reading {ragged}.")
    if request.is_folder and to != source.name:
        raise RefusalError(f"{request.dst!r} is a folder. Give the name of a file.")
    return converter


def _check_free(finals: Iterable[Path], overwrite: bool) -> None:
    for final in finals:
        refuse_special(final)
        if os.path.lexists(final) and not overwrite:
            raise RefusalError(f"{str(final)!r} exists. Pass --overwrite to replace it.")


def is_one_file(data: Data) -> bool:
    return len(data.files) == 1 and not os.path.isdir(os.path.expanduser(data.paths[0]))
