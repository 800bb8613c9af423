"""`open_hdf5`: HDF5 files as a `Source`, without TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import h5py
from numpy.typing import DTypeLike

from crossfeed.loaders import arguments
from crossfeed.loaders.arrays.fields import Channels, Selector
from crossfeed.loaders.arrays.keys import Keys
from crossfeed.loaders.arrays.meanings.comparison import settle_meanings
from crossfeed.loaders.arrays.reader import ArrayReader
from crossfeed.loaders.arrays.source import ArraySource
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.table import SampleTable, Windows
from crossfeed.loaders.arrays.unwritten import MissingChunks, check_written
from crossfeed.loaders.core.fingerprint import Call
from crossfeed.loaders.core.source import Source
from crossfeed.loaders.files.finding.find import Paths, as_list, find_files, local_names
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.hdf5.finding import HDF5
from crossfeed.loaders.hdf5.index import index_files
from crossfeed.loaders.limits import Limits, checked_limits


def open_hdf5(
    paths: Paths,
    key: Any,
    *,
    axis: int | None = 0,
    frames: int | None = None,
    stride: int = 1,
    iterate: Sequence[int] = (),
    select: Mapping[int, Selector] | None = None,
    dtype: DTypeLike | None = None,
    decode: bool = False,
    channels: Channels | None = None,
    shift: int | None = None,
    skip_frames: int = 0,
    max_frames: int | None = None,
    short: Literal["error", "skip"] = "error",
    shapes: Literal["same", "pad", "ragged"] = "same",
    conventions: bool | None = None,
    missing_chunks: MissingChunks = "warn",
    file_filter: Callable[[h5py.File], Any] | None = None,
    skip_damaged: bool | Literal["files", "samples"] = False,
    limits: Limits | None = None,
    remote: Remote | None = None,
) -> Source:
    """Opens HDF5 datasets as a source of numbered samples. It imports no framework.

    By default a sample is one entry along axis 0, exactly as stored. No window of frames crosses
    a file or a group.

        source = open_hdf5("train/", ("images", "labels"))
        image, label = source[0]

    Args:
        paths: A file, folder, glob or URL, or a list of them.
        key: A dataset's name, a `Field`, an `Attribute` or an `Origin`; or tuples and dicts of
            them, whose structure the elements then have.
        axis, frames, stride, iterate, select, dtype, decode, channels: As in `Field`, for the keys
            that are plain strings.
        shift: Frames from one sample's start to the next. By default windows do not overlap.
        skip_frames: Frames to pass over at the start of each file or group.
        max_frames: Use at most this many frames after those.
        short: What to do about a file or group with too few frames for one sample.
        shapes: Whether samples may differ in shape, and how they are batched then.
        conventions: Deliver what netCDF, MATLAB, AnnData, pandas or NWB means by the values, in
            the same terms for all files. False gives what h5py reads, and so does None, with a
            warning if that is not what they mean.
        missing_chunks: What to do about chunks that were never written: "fill" them as h5py does,
            "warn" too unless the dataset names a fill value, or raise an "error".
        file_filter: Gets each open file, and says whether to use it.
        skip_damaged: Warn of damage and go on: "files" that cannot be indexed, or "samples" that
            cannot be read too. True means "samples", with which the length is unknown.
        limits: Budgets of memory, threads and open files.
        remote: Options for URLs.

    Raises:
        DataError: For damaged or unfit data: here if it can be known, or else when it is read.
        FileNotFoundError: If a path is missing or holds no HDF5 files.
    """
    cutting = {"axis": axis, "frames": frames, "stride": stride, "iterate": iterate}
    values = {"dtype": dtype, "decode": decode, "channels": channels}
    keys = Keys(key, {**cutting, "select": select or {}, **values})
    fields = [field for field, _ in keys.fields]
    windows = Windows(
        span=max(field.reach for field in fields),
        step=arguments.optional_integer("shift", shift, 1)
        or max(field.offset + field.frame_count * field.stride for field in fields),
        skip=arguments.integer("skip_frames", skip_frames, 0),
        limit=arguments.optional_integer("max_frames", max_frames, 1),
        skip_short=arguments.choice("short", short, ("error", "skip")) == "skip",
    )
    if all(field.axis is None for field in fields) and (shift or skip_frames or max_frames):
        raise ValueError(
            "shift, skip_frames and max_frames count frames, and with axis=None there are none. "
            "To take a part of each dataset, pass select={0: slice(start, stop)}."
        )
    arguments.choice("shapes", shapes, ("same", "pad", "ragged"))
    arguments.choice("conventions", conventions, (None, False, True))
    arguments.choice("missing_chunks", missing_chunks, ("warn", "fill", "error"))
    arguments.choice("skip_damaged", skip_damaged, (False, True, "files", "samples"))
    if skip_damaged and skip_damaged != "files":
        skip_damaged = "samples"
    if not (file_filter is None or callable(file_filter)):
        raise TypeError(f"file_filter must be a function of an h5py.File, got {file_filter!r}")
    listed, limits = as_list(paths), checked_limits(limits)
    options: dict[str, Any] = {"conventions": conventions, "skip_damaged": skip_damaged}
    options |= {"missing_chunks": missing_chunks, "limits": limits, "remote": remote}
    reader = open_reader(
        listed, keys, windows, shapes_vary=shapes != "same", file_filter=file_filter, **options
    )

    # A filter is often a lambda, which would not pickle, and local files need it no more.
    chosen = local_names(reader.files)
    options |= {"shift": shift, "skip_frames": skip_frames, "max_frames": max_frames}
    options |= {"short": short, "shapes": shapes, "file_filter": None if chosen else file_filter}
    recipe = partial(open_hdf5, chosen or listed, keys.tree, **options)
    given = {
        "key": keys.tree,
        "shift": windows.step,
        "skip_frames": windows.skip or None,
        "max_frames": windows.limit,
        "short": windows.skip_short and short,
        "shapes": shapes != "same" and shapes,
        "conventions": bool(conventions),
        "skip_damaged": skip_damaged or False,
    }
    version_1 = "hdf5", keys.tree, windows.in_version_1(), shapes, bool(conventions), skip_damaged
    return ArraySource(reader, shapes == "pad", recipe, Call("hdf5", given), version_1)


def open_reader(
    paths: Paths,
    keys: Keys,
    windows: Windows,
    limits: Limits,
    *,
    shapes_vary: bool = False,
    conventions: bool | None = None,
    missing_chunks: MissingChunks = "warn",
    file_filter: Callable[[h5py.File], Any] | None = None,
    skip_damaged: bool | str = False,
    remote: Remote | None = None,
) -> ArrayReader:
    """Finds, indexes and checks the files. The options are those of `open_hdf5`."""
    resources = Resources(limits)
    sources = find_files(paths, HDF5, resources.open_files, remote)
    framed = [lookup for field, lookup in keys.fields if field.axis is not None]
    lookups = [each._replace(by_convention=bool(conventions)) for each in keys.lookups]
    files, problems = index_files(
        sources,
        lookups,
        resources.open_files,
        file_filter,
        bool(skip_damaged),
        conventions,
        framed,
    )
    table = SampleTable(files, lookups, keys.fields, windows, problems)
    settle_meanings(table, conventions, shapes_vary)
    may_skip = skip_damaged == "samples"
    reader = keys.reader(table, resources, shapes_vary, may_skip, conventions is not False)
    check_written(table, missing_chunks)
    return reader
