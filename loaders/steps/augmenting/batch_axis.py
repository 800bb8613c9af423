"""Follows the batch axis through one operation of a traced function."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from crossfeed.loaders.tfdata.analysis.operations import unversioned

# Which input of each gives its axes, its strides, its padding or its permutation.
_AXIS_INPUTS = {"Gather": 2, "Reverse": 1, "Roll": 2, "StridedSlice": 3}
_AXIS_INPUTS |= {"ExpandDims": 1, "MirrorPad": 1, "Pad": 1, "Transpose": 1}
_FILTERS = {"AvgPool", "Conv2D", "DepthwiseConv2dNative", "ImageProjectiveTransform", "MaxPool"}


def filters_along(node: Any, axis: int | None) -> bool:
    """Says whether a node takes this axis of its input for the height of images."""
    is_channels_first = "data_format" in node.attr and node.attr["data_format"].s == b"NCHW"
    return axis == 1 and unversioned(node.op) in _FILTERS and not is_channels_first


def moves_along(node: Any, nodes: dict[str, Any], axis: int | None, shape: tf.TensorShape) -> bool:
    """Says whether a node surely moves values along this axis of its input, of this shape."""
    op, numbers = unversioned(node.op), _axis_input(node, nodes)
    if axis is None or numbers is None or op == "Transpose":
        return False
    if op == "StridedSlice":
        return axis == 0 and not _first_bit(node, "ellipsis_mask") and bool(numbers[0] < 0)
    if op in ("MirrorPad", "Pad"):
        return bool(numbers[2 * axis])
    return bool({axis, axis - (shape.rank or 0)} & set(numbers))


def axis_after(
    node: Any,
    nodes: dict[str, Any],
    axis: int | None,
    before: tf.TensorShape,
    after: tf.TensorShape,
) -> int | None:
    """Returns where an axis of a node's input lies in its output, or None if that is unknown."""
    op = unversioned(node.op)
    if axis is None:
        return None
    if op == "Transpose":
        order = _axis_input(node, nodes)
        return None if order is None else list(order % len(order)).index(axis)
    if op == "ExpandDims" and after.rank and (place := _axis_input(node, nodes)) is not None:
        return axis + int(place[0] % after.rank <= axis)
    if op == "StridedSlice" and before.rank != after.rank:
        if axis == 0 and "new_axis_mask" in node.attr and node.attr["new_axis_mask"].i == 1:
            return 1
        is_replaced = _first_bit(node, "new_axis_mask") or _first_bit(node, "shrink_axis_mask")
        return None if axis or is_replaced else 0
    if op != "Reshape" and before.rank == after.rank:
        return axis
    if axis or not (before.rank and after.rank):
        return None
    size = before[1:].num_elements()
    return 0 if size and size == after[1:].num_elements() else None


def _axis_input(node: Any, nodes: dict[str, Any]) -> NDArray[Any] | None:
    place = _AXIS_INPUTS.get(unversioned(node.op))
    given = None if place is None else nodes.get(node.input[place].partition(":")[0])
    if given is None or given.op != "Const":
        return None
    return np.ravel(tf.make_ndarray(given.attr["value"].tensor))


def _first_bit(node: Any, mask: str) -> bool:
    return mask in node.attr and bool(node.attr[mask].i & 1)
