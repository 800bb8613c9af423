"""HDF5's part of `inspect`, `preview`, `verify` and `bench`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

from crossfeed.cli.arrays.commands import ArrayData
from crossfeed.cli.arrays.contents import Contents
from crossfeed.cli.arrays.selection import Choice
from crossfeed.cli.calls import Call
from crossfeed.cli.commands.bench import Storage
from crossfeed.cli.hdf5.checker import Checker
from crossfeed.cli.hdf5.screening import past_crashes, tried_contents
from crossfeed.errors import listing
from crossfeed.loaders.arrays.opening import ArrayFiles
from crossfeed.loaders.hdf5.source import Hdf5Files

T = TypeVar("T")


class Hdf5Data(ArrayData):
    checker = Checker
    has_file_filter = True
    fallback = "h5py"
    rechunking = "`crossfeed convert` rechunks the files"

    def guarded(self, work: Callable[[Self], T]) -> T:
        return past_crashes(self, work)

    def contents(self) -> Contents:
        return tried_contents(self, self.files)

    def array_files(self, paths: Sequence[str]) -> ArrayFiles:
        return Hdf5Files(paths)

    def stable_call(self, choice: Choice) -> Call:
        return dataclasses.replace(choice.call(), name="load_hdf5")

    @staticmethod
    def cpu_bottleneck(storage: Storage, busy: str) -> tuple[str, str]:
        if storage.slow_keys:
            return (
                f"h5py, which reads {listing(storage.slow_keys)} one read at a time: {busy}.",
                "crossfeed convert SRC DST rewrites arrays for parallel reading. For strings and "
                "variable-length rows, convert to TFRecord.",
            )
        cause, remedy = ArrayData.cpu_bottleneck(storage, busy)
        if storage.compression:
            remedy = "Use more CPUs, or spend disk: crossfeed convert SRC DST --compression none"
            remedy += " (or lz4)." if storage.compression == "gzip" else "."
        return cause, remedy
