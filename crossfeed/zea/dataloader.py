"""`make_dataloader`: zea's entry point, composed from the HDF5 loader, the steps and `Loader`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import numpy as np

from crossfeed.adapters.loader import Loader
from crossfeed.errors import DataError
from crossfeed.loaders import arguments
from crossfeed.loaders.arrays.cutting.windows import Windows
from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.indexing.unwritten import MissingChunks, check_written
from crossfeed.loaders.arrays.reading.frames import FrameReader
from crossfeed.loaders.arrays.reading.reader import ArrayReader
from crossfeed.loaders.arrays.storage.cells import Resources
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
    """Loads batches of image frames from HDF5 files, as the Keras backend's own tensors.

    A call written for zea 0.0.11 gives the same batches here. The manual's page on moving from zea
    lists the exceptions.

        loader = make_dataloader("scans/", 32, image_range=(-60, 0), normalization_range=(0, 1))

    Args:
        file_paths: A file, folder (searched recursively) or glob, or a list of them.
        batch_size: `None` or 0 yields single samples.
        key: The dataset. If it is absent, `data/<key>`, `<key>/values` and `data/<key>/values` are
            tried.
        n_frames: Frames in a sample.
        shuffle: A uniform shuffle, new for each pass. `"blocks"` works as in `Batches`.
        return_filename: Yield `(images, info)`, where `info` is a JSON string with `fullpath`,
            `filename` and `indices`. Those have an entry for each axis of the file: a number, a
            list, or `{"__type__": "slice", "start": null, "stop": 12, "step": null}`.
        limit_n_samples: Keep only the first samples, before shuffling. Later files cannot fail or
            change the type. 0 means no limit.
        limit_n_frames: Use only the first frames of each file. 0 means no limit.
        seed: For the shuffle, the random crop and the augmentation's draws. All ranks must pass the
            same one, or their shards overlap.
        drop_remainder: Leave out a short last batch. If that is the only one, it warns.
        resize_type: `"resize"`, `"center_crop"`, `"random_crop"` or `"crop_or_pad"`.
        resize_axes: Height and width, as two axes of a sample. Needed above rank 4, or when
            `frame_axis` is not -1.
        resize_kwargs: Options of the Keras layer; for `"crop_or_pad"` also `mode` and
            `constant_values`.
        image_size: `(height, width)`. On its own it means `"center_crop"`.
        image_range: `(low, high)` of the stored values.
        normalization_range: Map `image_range` linearly onto this range.
        dataset_repetitions: Read the shard this many times in a pass. 0 means once, and -1 without
            end.
        cache: Keep every sample that was read in memory, with no bound. Passes still reshuffle.
        additional_axes_iter: Further axes of the file to iterate over. They leave the sample.
        sort_files: Sort all files in natural order (`2` before `10`). Otherwise the listed paths
            keep their order.
        overlapping_blocks: Start a sample at every frame.
        augmentation: A function of a `tf.Tensor`, a Keras layer or a `keras.Sequential`, applied to
            each batch.
        assert_image_range: A value outside `image_range`, or NaN, raises a `DataError` that names
            the file, the frame and the value.
        clip_image_range: Clip to `image_range`, before that check.
        initial_frame_axis: The axis of the file that holds the frames.
        insert_frame_axis: Stack frames on a new axis. Otherwise join them along an existing one.
        frame_index_stride: The step between the frames of a sample.
        frame_axis: The axis of a sample that frames are stacked on or joined along.
        validate: Compare zea's kinds of data, such as `data/raw_data`, with `scan/n_frames`,
            `n_tx`, `n_ax` and `n_el`, where the file has them.
        prefetch: Keep two batches ready.
        shard_index: Which shard to read. Required when `num_shards` is above 1.
        num_shards: Unshuffled, sample `i` belongs to shard `i % num_shards`.
        wrap_in_keras: Return a `Loader`. False returns the plain `tf.data.Dataset`.
        **kwargs: Only these four. `directory_splits` is, for each listed path, the leading fraction
            of its files to use, rounded down. `file_handle_cache_capacity` is how many files stay
            open. `missing_chunks` is as in `open_hdf5`. `search_file_tree_kwargs` has no effect.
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
