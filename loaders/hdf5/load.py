"""`load_hdf5`: HDF5 files as a `tf.data.Dataset`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import h5py
import tensorflow as tf
from numpy.typing import DTypeLike

from crossfeed.loaders.arrays.cutting.patches import Patches
from crossfeed.loaders.arrays.cutting.windows import Edges
from crossfeed.loaders.arrays.fields import Channels, Selector
from crossfeed.loaders.arrays.indexing.unwritten import MissingChunks
from crossfeed.loaders.core.ordering.order import Order, Shuffle
from crossfeed.loaders.files.finding.find import Paths
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.hdf5.source import open_hdf5
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.torch_keywords import translating_torch_keywords


@translating_torch_keywords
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
    channels: Channels | None = None,
    shift: int | None = None,
    skip_frames: int = 0,
    max_frames: int | None = None,
    edges: Edges = None,
    groups: str | Iterable[str] | None = None,
    join: bool | str = False,
    gaps: Literal["error", "break"] = "error",
    patches: Patches | None = None,
    short: Literal["error", "skip"] = "error",
    shapes: Literal["same", "pad", "ragged"] = "same",
    conventions: bool | None = None,
    missing_chunks: MissingChunks = "warn",
    file_filter: Callable[[h5py.File], Any] | None = None,
    skip_damaged: bool | Literal["files", "samples"] = False,
    limits: Limits | None = None,
    remote: Remote | None = None,
) -> tf.data.Dataset:
    """Loads samples of HDF5 datasets, with static shapes and a known length.

    It is `open_hdf5(...).dataset(...)`. `Batches` describes `batch_size`, `drop_remainder`,
    `shuffle`, `seed`, `num_shards` and `shard_index`, and `open_hdf5` the other arguments. All
    ranks must pass the same `seed`, or their shards overlap.

        images_and_labels = load_hdf5("train/", ("images", "labels"), batch_size=64, shuffle=True)
    """
    order = Order(batch_size, drop_remainder, shuffle, seed, num_shards, shard_index)
    source = open_hdf5(
        paths,
        key,
        axis=axis,
        frames=frames,
        stride=stride,
        iterate=iterate,
        select=select,
        dtype=dtype,
        decode=decode,
        channels=channels,
        shift=shift,
        skip_frames=skip_frames,
        max_frames=max_frames,
        edges=edges,
        groups=groups,
        join=join,
        gaps=gaps,
        patches=patches,
        short=short,
        shapes=shapes,
        conventions=conventions,
        missing_chunks=missing_chunks,
        file_filter=file_filter,
        skip_damaged=skip_damaged,
        limits=limits,
        remote=remote,
    )
    return source._dataset(order)
