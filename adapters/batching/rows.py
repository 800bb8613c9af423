"""Count, pad and cut the rows of a batch, in a graph."""

from typing import Any

import tensorflow as tf

from crossfeed.adapters.backends.tensorflow import structure_of
from crossfeed.loaders.tfdata.raw_ops import check


class Rows:
    """Finds the leaves of a batch that have a row for each sample, and works on those."""

    def __init__(self, spec: Any, only_size: int | None = None) -> None:
        """`only_size` is the size that every batch had when it was made, if there is one."""
        shapes = [getattr(leaf, "shape", tf.TensorShape([])) for leaf in tf.nest.flatten(spec)]
        self.present = [shape.rank != 0 for shape in shapes]
        # Beside a batch axis that varies, a first axis of fixed size is something else.
        varying = [shape.rank is None or (shape.rank > 0 and shape[0] is None) for shape in shapes]
        if any(varying):
            self.present = varying
        self._names = structure_of(spec).names
        self._compared = [
            index
            for index, shape in enumerate(shapes)
            if (self.present[index] and varying[index])
            or (only_size and shape.rank and shape[0] == only_size)
        ]

    def count(self, batch: Any) -> tf.Tensor:
        leaves, first = tf.nest.flatten(batch), self.present.index(True)
        count = _length(leaves[first])
        checks = [
            check(
                _length(leaves[other]) == count,
                f"last_batch cannot count a batch's rows: {self._names[first]} and "
                f"{self._names[other]} differ in length. Give each a row for each sample (ragged "
                "if need be), or make the other leaf in a map on the Loader.",
            )
            for other in self._compared
            if other != first
        ]
        with tf.control_dependencies(checks):
            return tf.identity(count)

    def pad(self, batch: Any, count: tf.Tensor, full: tf.Tensor) -> tuple[Any, tf.Tensor]:
        # Copies of the last row, because zeros can give NaN losses, and a NaN survives its mask.
        remedy = "last_batch cannot pad a batch with no rows. Filter such batches out first."
        with tf.control_dependencies([check((count > 0) | (full == 0), remedy)]):
            picks = tf.minimum(tf.range(full), count - 1)

        def fill(leaf: Any) -> Any:
            short = (count < full) & (_length(leaf) == count)
            return tf.cond(short, lambda: tf.gather(leaf, picks), lambda: leaf)

        pairs = zip(tf.nest.flatten(batch), self.present, strict=True)
        leaves = [fill(leaf) if has_rows else leaf for leaf, has_rows in pairs]
        return tf.nest.pack_sequence_as(batch, leaves), tf.range(full) < count

    def cut(self, batch: Any, rows: tf.Tensor, samples: tf.Tensor) -> Any:
        """Keeps the first `rows` of a batch of `samples`, provided that each sample is one row.

        If a `map` has changed the rows, nothing tells whose they are, so they all stay.
        """
        pairs = list(zip(tf.nest.flatten(batch), self.present, strict=True))
        lengths = tf.cast([_length(leaf) for leaf, has_rows in pairs if has_rows], tf.int64)
        stop = tf.where(tf.reduce_all(lengths == samples), rows, tf.int32.max)

        def first_rows(leaf: Any) -> Any:
            if not isinstance(leaf, tf.SparseTensor):
                return leaf[: tf.cast(stop, tf.int32)]
            shape = tf.concat([[tf.minimum(stop, leaf.dense_shape[0])], leaf.dense_shape[1:]], 0)
            return tf.sparse.slice(leaf, tf.zeros_like(shape), shape)

        leaves = [first_rows(leaf) if has_rows else leaf for leaf, has_rows in pairs]
        return tf.nest.pack_sequence_as(batch, leaves)


def _length(leaf: Any) -> tf.Tensor:
    rows = leaf.nrows() if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]
    return tf.cast(rows, tf.int32)
