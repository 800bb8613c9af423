"""Full sliding windows over the elements of a dataset."""

from collections.abc import Callable
from typing import Any, Literal

import tensorflow as tf

from crossfeed.loaders import arguments
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.steps import base
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import mistakes
from crossfeed.loaders.tfdata.length import with_length
from crossfeed.loaders.tfdata.raw_ops import flat_map_directly, scan_directly

# Small elements are cut a block at a time. For large ones the extra copies would cost more.
_SMALL_ELEMENT_BYTES = 2048
_BLOCK_BYTES = 2**20
_MAX_BLOCK_ELEMENTS = 1024
_MIN_ELEMENT_BYTES = 16  # The places of a window's entries take memory too.
_MAX_SHIFT = 2**30  # Places are int32, and one shift is added to a span.


@base.step
def windows(
    ds: tf.data.Dataset,
    size: int,
    shift: int = 1,
    *,
    stride: int = 1,
    targets: Literal["next", "shifted"] | None = None,
) -> tf.data.Dataset:
    """Stacks windows of `size` elements on a new first axis. A short tail is left out.

    The source is read once, so fields and targets stay paired. Shuffle and shard afterwards.
    Elements of up to 2 kB are read up to 1,024 at a time, which delays the first window of a live
    stream. A window that spans more than 2 GiB, at 16 bytes or more for each element, is a
    `ValueError`.

        pairs = windows(series, 24, targets="next")  # 24 values, and the one after them

    Args:
        shift: Elements from one window's start to the next.
        stride: Elements from one entry of a window to the next.
        targets: Yield `(window, target)`. The target is the "next" entry, one stride past the
            window's last, or the window "shifted" by one entry.
    """
    size = arguments.integer("size", size, 1)
    shift = arguments.integer("shift", shift, 1)
    stride = arguments.integer("stride", stride, 1)
    arguments.choice("targets", targets, (None, "next", "shifted"))
    entries = size + (targets is not None)
    span = (entries - 1) * stride + 1

    weight = base.element_bytes(ds.element_spec)
    _check_size(weight, size, span, shift)
    mistakes.check_neighbours(ds)

    def split(take: Callable[[int | slice], Any]) -> Any:
        window = take(slice(size))
        if targets is None:
            return window
        return window, take(size if targets == "next" else slice(1, None))

    if weight is not None and weight <= _SMALL_ELEMENT_BYTES:
        block = min(_BLOCK_BYTES * shift // (max(weight, 1) * entries), _MAX_BLOCK_ELEMENTS)
        result = _by_blocks(ds, tf.range(0, span, stride), span, shift, max(block, 1), split)
    else:
        result = _one_by_one(ds, entries, shift, stride)
        if targets is not None:
            result = base.map_elements(
                result, lambda all_: split(lambda at: tf.nest.map_structure(lambda x: x[at], all_))
            )
    lineage.annotate(result, annotations.Grouping("windows", (entries, shift, stride)))
    length = int(ds.cardinality())
    return with_length(result, length if length < 0 else max((length - span) // shift + 1, 0))


def _check_size(weight: int | None, size: int, span: int, shift: int) -> None:
    """Refuses a window whose elements, which are all held at once, cannot fit into memory."""
    limit = Limits().item_bytes
    if span * max(weight or 0, _MIN_ELEMENT_BYTES) > limit:
        raise ValueError(
            f"A window of size {size:,} spans {span:,} elements, which would take more than "
            f"{limit:,} bytes. Use a smaller size or stride."
        )
    if shift > _MAX_SHIFT:
        raise ValueError(f"shift must be at most {_MAX_SHIFT:,}, got {shift:,}")


def _by_blocks(
    ds: tf.data.Dataset,
    offsets: tf.Tensor,
    span: int,
    shift: int,
    block_size: int,
    split: Callable[..., Any],
) -> tf.data.Dataset:
    def cut(state: Any, block: Any) -> Any:
        """Cuts a block's windows. The state is the rows still needed, and how many to skip."""
        tail, first = state
        rows = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), tail, block)
        available = tf.shape(tf.nest.flatten(rows)[0])[0]
        count = tf.maximum((available - first - span) // shift + 1, 0)
        starts = first + shift * tf.range(count)

        def take(at: int | slice) -> Any:
            places = starts + offsets[at] if isinstance(at, int) else starts[:, None] + offsets[at]
            return tf.nest.map_structure(lambda leaf: tf.gather(leaf, places), rows)

        following = first + shift * count
        tail = tf.nest.map_structure(lambda leaf: leaf[following:], rows)
        return (tail, tf.maximum(following - available, 0)), split(take)

    empty = tf.nest.map_structure(lambda s: tf.zeros([0, *s.shape], s.dtype), ds.element_spec)
    blocks = ds.batch(block_size)
    state_spec = blocks.element_spec, tf.TensorSpec([], tf.int32)
    return scan_directly(blocks, (empty, tf.constant(0)), state_spec, cut).unbatch()


def _one_by_one(ds: tf.data.Dataset, entries: int, shift: int, stride: int) -> tf.data.Dataset:
    def stacked(columns: Any) -> tf.data.Dataset:
        rows = tf.data.Dataset.zip(columns) if tf.nest.is_nested(columns) else columns
        return rows.batch(entries, drop_remainder=True)

    grouped = ds.window(entries, shift, stride, drop_remainder=True)
    return flat_map_directly(grouped, stacked)
