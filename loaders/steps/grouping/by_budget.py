"""Batches that hold as many elements as fit a limit."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import tensorflow as tf

from crossfeed.loaders import arguments
from crossfeed.loaders.steps import base
from crossfeed.loaders.steps.grouping import padding
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.raw_ops import flat_map_directly, map_directly, scan_directly

# Elements join the open batch a block at a time, so that it is not copied for each of them.
_BLOCK = 64


class _Rows(NamedTuple):
    """Holds one element, or several that are padded to one shape."""

    leaves: tuple[tf.Tensor, ...]
    shapes: tuple[tf.Tensor, ...]
    """The shape of each leaf before padding."""
    costs: tf.Tensor
    """What each element costs against each limit."""


@base.step
def batch_by_budget(
    ds: tf.data.Dataset,
    budget: int | Mapping[Any, int],
    *,
    count_padding: bool = False,
    oversized: Literal["error", "alone", "skip"] = "error",
    padding_values: Any = None,
    report: padding.Report = None,
) -> tf.data.Dataset:
    """Makes padded batches, and closes each when the next element would take it past a limit.

    The order is kept, the last batch is delivered, and no batch is empty.

        graphs = batch_by_budget(ds, {"nodes": 4096, "edges": 16384}, report="lengths")

    Args:
        budget: A limit on the sum of the elements' lengths. Or a mapping to several limits, from
            fields, which cost their length, or from functions of the element that give a cost,
            which is rounded up.
        count_padding: A batch costs its rows times its greatest cost, instead of the sum.
        oversized: For an element past a limit by itself: raise an "error", batch it "alone", or
            "skip" it.
        padding_values, report: As in `batch_by_length`.
    """
    named: Mapping[Any, int] = budget if isinstance(budget, Mapping) else {None: budget}
    if not named:
        raise ValueError(f"budget must hold at least one limit, got {budget!r}")
    limits = tf.constant([arguments.integer("budget", n, 1) for n in named.values()], tf.int64)
    arguments.flag("count_padding", count_padding)
    arguments.choice("oversized", oversized, ("error", "alone", "skip"))
    padding.check_report(report)
    nested_values = padding.fillers(ds.element_spec, padding_values)
    ds = padding.dense(ds, nested_values)
    spec, values = ds.element_spec, tuple(tf.nest.flatten(nested_values))
    measures = [padding.measurer(spec, measure) for measure in named]

    def measured(element: Any) -> _Rows:
        leaves = tuple(tf.nest.flatten(element))
        costs = tf.stack([tf.cast(measure(element), tf.int64) for measure in measures])
        return _Rows(leaves, tuple(map(tf.shape, leaves)), tf.ensure_shape(costs, limits.shape))

    def close_batches(held: _Rows, block: _Rows) -> Any:
        is_last = tf.shape(block.costs)[0] == 0
        fits = tf.reduce_all(block.costs <= limits, axis=1)
        if oversized == "error":
            advice = ". Raise the budget, or pass oversized='alone' or 'skip'."
            most = tf.reduce_max(block.costs, axis=0)
            block = base.checked(
                block, tf.reduce_all(fits), "An element costs", most, "of", limits, advice
            )
        elif oversized == "skip":
            block = tf.nest.map_structure(lambda part: tf.boolean_mask(part, fits), block)
        rows = _joined(held, block, values)
        cuts = _cuts(rows.costs, limits, bool(count_padding))
        # The last batch may still grow, unless the input has ended.
        cuts = cuts[: tf.maximum(tf.size(cuts) - tf.cast(~is_last, tf.int32), 1)]
        return _trimmed(rows, cuts[-1], tf.shape(rows.costs)[0]), (rows, cuts)

    def delivered(rows: _Rows) -> Any:
        batch = tf.nest.pack_sequence_as(spec, rows.leaves)
        if report is None:
            return batch
        ones = tf.ones(tf.shape(rows.costs)[:1], tf.int32)
        flat_lengths = [shapes[:, 0] if shapes.shape[1] else ones for shapes in rows.shapes]
        lengths = tf.nest.pack_sequence_as(spec, flat_lengths)
        return batch, lengths if report == "lengths" else padding.masks(batch, lengths)

    def batches_of(closed: tuple[_Rows, tf.Tensor]) -> tf.data.Dataset:
        rows, cuts = closed
        spans = tf.data.Dataset.from_tensor_slices((cuts[:-1], cuts[1:]))
        return map_directly(spans, lambda span: delivered(_trimmed(rows, *span)))

    blocks = map_directly(ds, measured).padded_batch(
        _BLOCK, padding_values=_Rows(values, (0,) * len(values), tf.constant(0, tf.int64))
    )
    empty = tf.nest.map_structure(
        lambda leaf: tf.zeros([size or 0 for size in leaf.shape], leaf.dtype), blocks.element_spec
    )
    ended = blocks.concatenate(tf.data.Dataset.from_tensors(empty))
    closed = scan_directly(ended, empty, blocks.element_spec, close_batches)
    batches = flat_map_directly(closed, batches_of)
    grouping = annotations.Grouping(
        "batch_by_budget", (bool(count_padding), oversized), [*named.values()]
    )
    lineage.annotate(batches, grouping)
    return lineage.annotate(batches, annotations.Regrouped(ds))


def _cuts(costs: tf.Tensor, limits: tf.Tensor, count_padding: bool) -> tf.Tensor:
    """Returns the bounds of the batches: 0, and then the row at which each one ends."""
    total = tf.shape(costs)[0]

    def add_batch(cuts: tf.Tensor) -> list[tf.Tensor]:
        rest = costs[cuts[-1] :]
        if count_padding:
            # The first k rows fit if k is at most what each of them allows.
            allowed = tf.reduce_min(limits // tf.maximum(rest, 1), axis=1)
            before = tf.range(tf.size(allowed, tf.int64))
            count = tf.reduce_min(tf.maximum(allowed, before))
            count = tf.cast(tf.minimum(count, tf.size(allowed, tf.int64)), tf.int32)
        else:
            fits = tf.reduce_all(tf.cumsum(rest) <= limits, axis=1)
            count = tf.reduce_sum(tf.cast(fits, tf.int32))
        return [tf.concat([cuts, cuts[-1:] + tf.maximum(count, 1)], 0)]

    return tf.while_loop(
        lambda cuts: cuts[-1] < total,
        add_batch,
        [tf.zeros([1], tf.int32)],
        shape_invariants=[tf.TensorShape([None])],
    )[0]


def _joined(first: _Rows, second: _Rows, values: tuple[tf.Tensor, ...]) -> _Rows:
    leaves = []
    for *pair, value in zip(first.leaves, second.leaves, values, strict=True):
        shape = tf.unstack(tf.maximum(*map(tf.shape, pair)))[1:]
        leaves.append(tf.concat([padding.grown(leaf, shape, value) for leaf in pair], 0))
    rest = tf.nest.map_structure(lambda *pair: tf.concat(pair, 0), first[1:], second[1:])
    return _Rows(tuple(leaves), *rest)


def _trimmed(rows: _Rows, start: tf.Tensor, stop: tf.Tensor) -> _Rows:
    """Returns the rows from `start` to `stop`, with no more padding than they need."""
    shapes = tuple(shape[start:stop] for shape in rows.shapes)
    leaves = []
    for leaf, shape in zip(rows.leaves, shapes, strict=True):
        needed = tf.maximum(tf.reduce_max(shape, axis=0), 0)
        ends = [needed[axis] if size is None else None for axis, size in enumerate(leaf.shape[1:])]
        part = leaf[(slice(start, stop), *map(slice, ends))]
        leaves.append(tf.ensure_shape(part, [None, *leaf.shape[1:]]))
    return _Rows(tuple(leaves), shapes, rows.costs[start:stop])
