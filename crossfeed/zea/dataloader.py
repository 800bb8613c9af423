"""`make_dataloader`: zea's entry point, composed from the HDF5 loader, the steps and `Loader`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import numpy as np

from crossfeed.adapters.loader import Loader
from crossfeed.errors import DataError
from crossfeed.loaders import arguments
from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.frames import FrameReader
from crossfeed.loaders.arrays.reader import ArrayReader
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.table import Windows
from crossfeed.loaders.arrays.unwritten import MissingChunks, check_written
from crossfeed.loaders.core.conversion import Cast, RangeCheck, Rescale
from crossfeed.loaders.core.fingerprint import Call
from crossfeed.loaders.core.ordering.order import ENDLESS, Order, Shuffle
from crossfeed.loaders.files.finding.find import Paths
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.steps.resize import METHODS, Resizer
from crossfeed.loaders.tfdata.checked import explaining_symbolic_tensors, with_checks
from crossfeed.loaders.torch_keywords import translating_torch_keywords
from crossfeed.zea import conventions
from crossfeed.zea.frames import FrameOpener
from crossfeed.zea.image_stages import ImageStages

_EXTRA_KEYWORDS = (
    "directory_splits",
    "file_handle_cache_capacity",
    "search_file_tree_kwargs",
    "missing_chunks",
)
_PREFETCHED_BATCHES = 2
_RANGE_CHECK = RangeCheck(
    "image_range",
    remedy="Widen the range, or pass clip_image_range=True or assert_image_range=False.",
    nan_remedy="Repair the file, or pass assert_image_range=False.",
)

Range = tuple[float, float]


@translating_torch_keywords
def make_dataloader(
    file_paths: Paths,
    batch_size: int | None,
    key: str = "data/image",
    n_frames: int = 1,
    shuffle: Shuffle = True,
    return_filename: bool = False,
    limit_n_samples: int | None = None,
    limit_n_frames: int | None = None,
    seed: int | None = None,
    drop_remainder: bool = False,
    resize_type: str | None = None,
    resize_axes: Sequence[int] | None = None,
    resize_kwargs: Mapping[str, Any] | None = None,
    image_size: Sequence[int] | None = None,
    image_range: Sequence[float] | None = None,
    normalization_range: Sequence[float] | None = None,
    dataset_repetitions: int | None = None,
    cache: bool = False,
    additional_axes_iter: Sequence[int] | None = None,
    sort_files: bool = True,
    overlapping_blocks: bool = False,
    augmentation: Callable[[Any], Any] | None = None,
    assert_image_range: bool = True,
    clip_image_range: bool = False,
    initial_frame_axis: int = 0,
    insert_frame_axis: bool = True,
    frame_index_stride: int = 1,
    frame_axis: int = -1,
    validate: bool = True,
    prefetch: bool = True,
    shard_index: int | None = None,
    num_shards: int = 1,
    wrap_in_keras: bool = True,
    **kwargs: Any,
) -> Any:
    """Batches of image frames from HDF5 files, as the Keras backend's own tensors.

    A call written for zea 0.0.11 gives the same batches here. docs/guides/ultrasound.md describes
    every parameter. Returns a `Loader`, or with `wrap_in_keras=False` the plain dataset.
    All ranks must pass the same `seed`, or their shards overlap.

        loader = make_dataloader("scans/", 32, image_range=(-60, 0), normalization_range=(0, 1))
    """
    for name in kwargs.keys() - _EXTRA_KEYWORDS:
        raise TypeError(f"make_dataloader() got an unexpected keyword argument {name!r}")
    if shard_index is None and arguments.integer("num_shards", num_shards, 1) > 1:
        raise ValueError(f"shard_index is required when num_shards is {num_shards}")
    if not (augmentation is None or callable(augmentation)):
        raise TypeError(f"augmentation must be a callable or a Keras layer, got {augmentation!r}")
    order = Order(
        batch_size=_unless_zero("batch_size", batch_size),
        drop_remainder=drop_remainder,
        shuffle=shuffle,
        seed=seed,
        num_shards=num_shards,
        shard_index=0 if shard_index is None else shard_index,
    )
    iterated = () if additional_axes_iter is None else additional_axes_iter
    field = Field(
        key,
        axis=arguments.integer("initial_frame_axis", initial_frame_axis),
        frames=arguments.integer("n_frames", n_frames, 1),
        stride=arguments.integer("frame_index_stride", frame_index_stride, 1),
        stack_axis=arguments.integer("frame_axis", frame_axis),
        concatenate=not insert_frame_axis,
        iterate=arguments.integers("additional_axes_iter", iterated),
    )
    span = n_frames * frame_index_stride
    windows = Windows(
        span=span,
        step=1 if overlapping_blocks else span,
        limit=_unless_zero("limit_n_frames", limit_n_frames),
        skip_short=True,
    )
    max_samples = _unless_zero("limit_n_samples", limit_n_samples)
    repeats = arguments.optional_integer("dataset_repetitions", dataset_repetitions, ENDLESS) or 1
    source_range, target_range = _ranges(image_range, normalization_range)
    resizer = _resizer(resize_type, image_size, resize_axes, resize_kwargs)
    limits = Limits(open_files=_unless_zero(_EXTRA_KEYWORDS[1], kwargs.get(_EXTRA_KEYWORDS[1])))

    missing_chunks = kwargs.get("missing_chunks", "warn")
    arguments.choice("missing_chunks", missing_chunks, get_args(MissingChunks))

    resources = Resources(limits, keep_samples=bool(cache))
    splits = kwargs.get("directory_splits")
    sources = conventions.select_files(file_paths, splits, sort_files, resources.open_files)

    def check_resize(frames: FrameReader) -> None:
        if resizer:
            ImageStages(frames, order, False).check_resize(resizer, resize_axes is not None)

    opener = FrameOpener(key, field, windows, resources, validate, resizer and check_resize)
    (table, frames, dtype), listed = opener.open(sources, max_samples)
    check_written(table, missing_chunks, max_samples, "limit_n_frames")

    # Without a resize in between, normalising is done while reading.
    fused_target = None if resizer else target_range
    if dtype.kind == "c" and (source_range or resizer):
        raise DataError(
            f"{frames.describe(0)} is complex, so it has no range and cannot be resized."
        )
    if source_range is None:
        frames.conversion = None if dtype == frames.dtype else Cast(dtype)
    else:
        dtype = np.dtype(np.float32) if fused_target else dtype
        clip, check = bool(clip_image_range), _RANGE_CHECK if assert_image_range else None
        frames.conversion = Rescale(dtype, source_range, clip, check, fused_target)

    stages = ImageStages(frames, order, bool(return_filename))
    ranges = (source_range, target_range) if source_range and target_range else None
    clips = None
    if resizer and overlapping_blocks and n_frames > 1:
        clips = stages.resized_clips(resizer, ranges)
    images = clips or stages.column()
    columns = (images, conventions.InfoColumn(table)) if return_filename else images
    reader = ArrayReader(table, columns, resources, max_samples=max_samples)
    reader.check_order(order)
    values = {
        "image_range": source_range,
        "normalization_range": target_range,
        "clip_image_range": bool(clip_image_range),
        "assert_image_range": bool(assert_image_range),
    }
    resizing = resize_type, image_size, resize_axes, resize_kwargs
    given: dict[str, object] = {"key": field, "shift": windows.step, **values}
    given |= {"limit_n_frames": windows.limit}
    given |= {"limit_n_samples": max_samples, "dataset_repetitions": repeats != 1 and repeats}
    given |= {"return_filename": bool(return_filename), "resize": resizer and resizing}
    selected = field, windows.in_version_1(), max_samples, repeats, bool(return_filename)
    version_1 = "make_dataloader", selected, tuple(values.values()), resizing
    named = reader if listed is table else ArrayReader(listed, columns, resources)
    fingerprint = named.fingerprint(order, Call("make_dataloader", given), version_1)
    dataset = stages.read(reader, fingerprint, repeats, None if clips else resizer, ranges)
    if augmentation is not None:
        with explaining_symbolic_tensors():
            dataset = stages.augment(dataset, augmentation, limits.thread_count)

    depth = _PREFETCHED_BATCHES if prefetch else 0
    if wrap_in_keras:
        return Loader(dataset, prefetch=depth)
    return with_checks(dataset.prefetch(depth) if depth else dataset)


def _unless_zero(name: str, value: Any) -> int | None:
    """Checks an optional integer. As in zea, 0 means the same as None."""
    return arguments.optional_integer(name, value, 0) or None


def _ranges(image_range: Any, normalization_range: Any) -> tuple[Range | None, Range | None]:
    if image_range is None:
        if normalization_range is not None:
            raise ValueError(
                "normalization_range needs image_range, the range of the stored values"
            )
        return None, None
    source = arguments.ascending_pair("image_range", image_range)
    if normalization_range is None:
        return source, None
    target = arguments.number_pair("normalization_range", normalization_range)
    if not all(map(math.isfinite, source + target)):
        raise ValueError(f"Normalising needs finite ranges, got {source} and {target}")
    return source, target


def _resizer(method: Any, size: Any, axes: Any, options: Any) -> Resizer | None:
    if size is None:
        if method is not None:
            raise ValueError(f"resize_type={method!r} needs image_size")
        return None
    method = arguments.choice("resize_type", method or "center_crop", METHODS)
    size = arguments.integer_pair("image_size", size, 1)
    axes = arguments.integer_pair("resize_axes", (-3, -2) if axes is None else axes)
    return Resizer(method, size, axes, options, "resize_axes")
