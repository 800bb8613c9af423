"""Turns host arrays into TensorFlow's tensors, and describes a dataset's elements."""

from functools import partial
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from crossfeed.adapters.backends.numpy import NumpyPlacement
from crossfeed.adapters.backends.structure import Structure
from crossfeed.loaders.core.buffers import ALIGNMENT
from crossfeed.loaders.tfdata.values import array_spec, to_tensor

_SHARED_BYTES = 2**14  # Below this, a copy is as quick.
_NONE_SPEC = type(tf.type_spec_from_value(None))
_ARRAY_SPECS = tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec


class TensorFlowPlacement(NumpyPlacement):
    """Makes tensors in host memory, where tf.data's elements lie too."""

    def __init__(self) -> None:
        self.wrap = to_tensor

    def stage(self, arrays: list[NDArray[Any]]) -> list[Any]:
        return list(map(_tensor, arrays))


def _tensor(array: NDArray[Any]) -> tf.Tensor:
    """Shares a large array's memory. TensorFlow's kernels abort on any that is not aligned."""
    plain = array.dtype.kind in "iuf" and array.dtype.isbuiltin != 2 and array.flags.c_contiguous
    if plain and array.nbytes >= _SHARED_BYTES and array.ctypes.data % ALIGNMENT == 0:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.constant(array)


def structure_of(element_spec: Any) -> Structure:
    leaves = tf.nest.flatten(element_spec)
    pack = partial(tf.nest.pack_sequence_as, element_spec)
    return Structure(pack(list(range(len(leaves)))), list(map(_described, leaves)), pack)


def _described(spec: Any) -> Any:
    if isinstance(spec, _ARRAY_SPECS) and spec.dtype not in (tf.variant, tf.resource):
        return array_spec(spec)
    return None if isinstance(spec, _NONE_SPEC) else spec
