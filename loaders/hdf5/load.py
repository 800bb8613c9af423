"""`load_hdf5`: HDF5 files as a `tf.data.Dataset`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import h5py
import tensorflow as tf
from numpy.typing import DTypeLike

from crossfeed.loaders import arguments
from crossfeed.loaders.arrays.fields import Selector
from crossfeed.loaders.arrays.keys import Keys
from crossfeed.loaders.arrays.table import Windows
from crossfeed.loaders.core.order import Order, Shuffle
from crossfeed.loaders.files.find import Paths
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.hdf5.build import open_reader
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.tfdata import lineage
from crossfeed.loaders.tfdata.dataset import dataset_from_reader


def load_hdf5(
    paths: Paths,
    key: Any,
    *,
    batch_size: int | None = None,
    drop_remainder: bool = False,
    shuffle: Shuffle = False,
    seed: int | None = None,
    num_shards: int = 1,
    shard_index: int = 0,
    axis: int | None = 0,
    frames: int | None = None,
    stride: int = 1,
    iterate: Sequence[int] = (),
    select: Mapping[int, Selector] | None = None,
    dtype: DTypeLike | None = None,
    decode: bool = False,
    channels: Literal[1, 3] | None = None,
    shift: int | None = None,
    skip_frames: int = 0,
    max_frames: int | None = None,
    short: Literal["error", "skip"] = "error",
    shapes: Literal["same", "pad", "ragged"] = "same",
    conventions: bool | None = None,
    file_filter: Callable[[h5py.File], Any] | None = None,
    skip_damaged: bool | Literal["files", "samples"] = False,
    limits: Limits | None = None,
    remote: Remote | None = None,
) -> tf.data.Dataset:
    """Samples of HDF5 datasets, with static shapes and a known length.

    By default a sample is one entry along axis 0, exactly as stored. Each sample comes once per
    pass over all shards, and no window of frames crosses a file or a group.

        images_and_labels = load_hdf5("train/", ("images", "labels"), batch_size=64, shuffle=True)

    Args:
        paths: A file, folder, glob or URL, or a list of them.
        key: A dataset's name, a `Field`, an `Attribute` or an `Origin`; or tuples and dicts of
            them, whose structure the elements then have.
        batch_size: None yields single samples.
        drop_remainder: Leave out a short last batch.
        shuffle: True is a uniform shuffle, new for each pass. "blocks" keeps samples that share
            a chunk near each other, for data far larger than the cache.
        seed: Makes the order reproducible.
        num_shards, shard_index: Read only one of several disjoint parts.
        axis, frames, stride, iterate, select, dtype, decode, channels: As in `Field`, for the keys
            that are plain strings.
        shift: Frames from one sample's start to the next. By default windows do not overlap.
        skip_frames: Frames to pass over at the start of each file or group.
        max_frames: Use at most this many frames after those.
        short: What to do about a file or group with too few frames for one sample.
        shapes: Whether samples may differ in shape, and how they are batched then.
        conventions: Apply what MATLAB 7.3 or netCDF4 means by the values. False gives what h5py
            reads, and so does None, with a warning if a convention would change it.
        file_filter: Gets each open file, and says whether to use it.
        skip_damaged: Warn of damage and go on: "files" that cannot be indexed, or "samples" that
            cannot be read too. True means "samples", with which the length is unknown.
        limits: Budgets of memory, threads and open files.
        remote: Options for URLs.

    Raises:
        DataError: For damaged or unfit data: here if it can be known, or else from the iterator.
        FileNotFoundError: If a path is missing or holds no HDF5 files.
    """
    order = Order(
        batch_size=batch_size,
        drop_remainder=drop_remainder,
        shuffle=shuffle,
        seed=seed,
        num_shards=num_shards,
        shard_index=shard_index,
    )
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
    arguments.choice("skip_damaged", skip_damaged, (False, True, "files", "samples"))
    if skip_damaged and skip_damaged != "files":
        skip_damaged = "samples"
    if not (file_filter is None or callable(file_filter)):
        raise TypeError(f"file_filter must be a function of an h5py.File, got {file_filter!r}")
    limits = Limits() if limits is None else limits
    if not isinstance(limits, Limits):
        raise TypeError(f"limits must be a crossfeed.Limits, got {limits!r}")

    reader = open_reader(
        paths,
        keys,
        windows,
        order,
        limits,
        shapes_vary=shapes != "same",
        conventions=conventions,
        file_filter=file_filter,
        skip_damaged=skip_damaged,
        remote=remote,
    )
    dataset = dataset_from_reader(reader, order, threads=limits.thread_count, pad=shapes == "pad")
    settings = "hdf5", keys.tree, windows, shapes, bool(conventions), skip_damaged
    return lineage.annotate(dataset, reader.identify(order, settings))
