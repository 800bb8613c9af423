"""Do a command's work on HDF5 files in a child process, without the files that stop libhdf5."""

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from crossfeed.cli.arrays import patterns
from crossfeed.cli.arrays.contents import Contents
from crossfeed.cli.data import Data
from crossfeed.cli.hdf5.checker import Checker
from crossfeed.cli.hdf5.contents import read_contents
from crossfeed.cli.isolation import StoppedError, each_file, isolated, reconnected
from crossfeed.cli.terminal import RefusalError
from crossfeed.errors import DataError, DataWarning, report_all
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.progress import hidden_bars

T = TypeVar("T")
D = TypeVar("D", bound=Data)


def past_crashes(data: D, work: Callable[[D], T]) -> T:
    """Returns `work(data)`. If that crashes or hangs, it runs again without the files to blame."""
    while data.files:
        try:
            return isolated(functools.partial(_reconnect_and_run, work, data))
        except StoppedError as error:
            if not (culprits := _culprits(data, error)):
                _warn_of_stopped(data, error)
                raise
        except (DataError, RefusalError) as error:
            _warn_of_stopped(data, error)
            raise
        data = _with_files(data, [file for file in data.files if file.name not in culprits])
        data = dataclasses.replace(data, stopped=[*data.stopped, *map(str, culprits.values())])
    raise report_all(data.stopped)


def tried_contents(data: Data, files: Sequence[SourceFile]) -> Contents:
    """Describes the files, and reads the first string or row of each key in each of them.

    Those are where libhdf5 fails most, and a call that is suggested should not crash at once.
    """
    contents = read_contents(files, data.axis)
    wanted = [patterns.matcher(name.strip("/")) for name in data.wanted]
    for key in contents.keys.values():
        if wanted and not any(each.fullmatch(m.name) for each in wanted for m in key.members):
            continue
        for member in {each.file: each for each in reversed(key.members)}.values():
            if member.stored.dtype.hasobject and all(shape := member.stored.shape):
                with contextlib.suppress(DataError):  # Whoever needs the value reports it.
                    member.open().read((range(1),) * len(shape))
    return contents


def _warn_of_stopped(data: Data, error: Exception) -> None:
    """Names the files that were taken out, since their absence may be the error's cause."""
    if data.stopped and data.stopped[0] not in str(error):
        warnings.warn(str(report_all(data.stopped)), DataWarning, stacklevel=2)


def _reconnect_and_run(work: Callable[[D], T], data: D) -> T:
    return work(_with_files(data, [*map(reconnected, data.files)]))


def _culprits(data: Data, error: StoppedError) -> dict[str, StoppedError]:
    """Finds all files that stop a child in one pass, so that the work need not restart for each."""

    def look(file: SourceFile) -> None:
        with hidden_bars(), contextlib.suppress(OSError):
            if is_known:
                for key in tried_contents(data, [file]).keys.values():
                    _ = key.images  # This reads a few values more.
            else:  # The loader was reading, and does not say where.
                list(Checker(data, only_through_h5py=True).problems(file, lambda _: None))

    names = [file.name for file in data.files]
    is_known = error.file in names
    # A crash may come from memory that an earlier file corrupted, so that is checked too.
    found = {error.file: error} if is_known and error.is_hang else {}
    for file, result in each_file(look, [file for file in data.files if file.name not in found]):
        if isinstance(result, StoppedError):
            found[file.name] = result
    if is_known and not found:
        return {error.file: error}
    return {name: found[name] for name in names if name in found}


def _with_files(data: D, files: list[SourceFile]) -> D:
    found = copy.copy(data.files)
    found[:] = files
    return dataclasses.replace(data, files=found)
