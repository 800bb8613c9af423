"""Turns nested Python values into a reader's leaves, and holds each sample to the first."""

import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import optree
from numpy.typing import NDArray

from crossfeed.errors import DataError, printable
from crossfeed.loaders.core import fields
from crossfeed.loaders.core.containers import Ragged, Sparse
from crossfeed.loaders.core.conversion import Cast, UnfitValueError
from crossfeed.loaders.core.reader import Leaf, LeafValues

_TEXT = np.dtype(object)
_TEXTS = (str, bytes, os.PathLike)
_SCALARS = (numbers.Number, np.generic, *_TEXTS)
_UNTYPED = (0,)  # The shape of an empty list, which tells neither its type nor its other axes.


class UnfitSampleError(Exception):
    """A sample cannot stand in a batch. Its text completes "Sample 7 ..."."""

    path: fields.Path = ()


def as_arrays(value: Any) -> Any:
    """Returns nested tuples and dicts of arrays. A list is an array if it holds only scalars."""
    if isinstance(value, Ragged | Sparse):
        raise UnfitSampleError(f"has a {type(value).__name__}. Return an array in its place.")
    if isinstance(value, Mapping):
        return _parts(value.items())
    if isinstance(value, np.void | np.ndarray) and value.dtype.names:
        return _parts((name, value[name]) for name in value.dtype.names)
    if isinstance(value, tuple) or (isinstance(value, list) and not _holds_scalars(value)):
        parts = _parts(enumerate(value)).values()
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return _array(value)


def _parts(items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    found = {}
    for name, part in items:
        try:
            found[name] = as_arrays(part)
        except UnfitSampleError as error:
            error.path = (name, *error.path)
            raise
    return found


def _holds_scalars(values: list[Any]) -> bool:
    first = values[0] if values else 0
    if isinstance(first, list):
        return all(isinstance(each, list) for each in values) and _holds_scalars(first)
    if isinstance(first, np.void):
        return False
    is_text = isinstance(first, _TEXTS)
    kinds = set(map(type, values))
    return all(issubclass(k, _SCALARS) and issubclass(k, _TEXTS) == is_text for k in kinds)


def _array(value: Any) -> NDArray[Any]:
    if isinstance(value, str | bytes):
        return np.array(_encoded(value), _TEXT)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise UnfitSampleError("has masked values. Choose what stands for them, with filled().")
    try:
        array = np.asarray(value.detach() if getattr(value, "requires_grad", False) else value)
    except (TypeError, ValueError) as error:
        raise UnfitSampleError(f"has a value that is no array: {printable(error)}") from None
    if array.dtype.kind in "biufc" or array.dtype.name == "bfloat16":
        if array.dtype.kind == "f" and isinstance(value, list) and _holds_only_integers(value):
            raise UnfitSampleError("has a list of integers that no one type holds. Give an array.")
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    texts = np.array(value, _TEXT)  # NumPy's own strings would lose trailing zero bytes.
    if other := [each for each in texts.flat if not isinstance(each, _TEXTS)]:
        kind = type(other[0]).__name__ if array.dtype == object else array.dtype
        raise UnfitSampleError(f"has a {kind}. Give only numbers, text, arrays, tuples and dicts.")
    return np.fromiter(map(_encoded, texts.flat), _TEXT, texts.size).reshape(texts.shape)


def _holds_only_integers(values: list[Any]) -> bool:
    return bool(values) and all(type(each) is int for each in values)


def _encoded(text: str | bytes | os.PathLike[Any]) -> bytes:
    if not isinstance(text, str | bytes):
        return os.fsencode(text)
    return text.encode(errors="surrogateescape") if isinstance(text, str) else bytes(text)


def tell_every_type(samples: Sequence[Any]) -> bool:
    """Says whether each leaf is more than an empty list in one of these samples of arrays."""
    columns = zip(*map(optree.tree_leaves, samples), strict=False)
    return all(any(array.shape != _UNTYPED for array in column) for column in columns)


def structure_of(samples: Sequence[Any], all_vary: bool) -> Any:
    """Describes the first of these samples of arrays. Sizes vary where the others' differ."""

    def leaf(*arrays: NDArray[Any]) -> Leaf:
        first = next((x for x in arrays if x.shape != _UNTYPED), arrays[0])
        shapes = [(0, *first.shape[1:]) if x.shape == _UNTYPED else x.shape for x in arrays]
        sizes = zip(first.shape, *(x for x in shapes if len(x) == first.ndim), strict=True)
        shape = tuple(None if all_vary or len(set(each)) > 1 else each[0] for each in sizes)
        return Leaf(next((x.dtype for x in arrays if x.size), first.dtype), shape)

    tree = optree.tree_structure(samples[0])
    if not tree.num_leaves:
        raise UnfitSampleError("is empty.")
    return optree.tree_map(leaf, *(x for x in samples if optree.tree_structure(x) == tree))


class Stacker:
    """Gathers Python samples into one entry for each leaf of `structure`."""

    def __init__(self, structure: Any) -> None:
        self._leaves: list[Leaf]
        self._paths, self._leaves, self._tree = optree.tree_flatten_with_path(structure)
        sizes = (math.prod(n or 64 for n in x.shape) * x.dtype.itemsize for x in self._leaves)
        self.sample_bytes = sum(sizes)
        self._is_dense = not any(x.varies or x.dtype == _TEXT for x in self._leaves)

    def empty(self, count: int) -> list[Any]:
        return [
            [None] * count if leaf.varies else np.empty((count, *leaf.shape), leaf.dtype)
            for leaf in self._leaves
        ]

    def put(self, outputs: Sequence[LeafValues], row: int, sample: Any) -> None:
        """Copies a sample, since whoever made it may change or reuse its memory."""
        if (values := self._as_they_are(sample)) is not None:
            for out, value in zip(outputs, values, strict=True):
                out[row] = value
            return
        arrays, tree = optree.tree_flatten(as_arrays(sample))
        if tree != self._tree:
            raise UnfitSampleError(
                f"is nested as {printable(tree)}, where the first is {printable(self._tree)}."
            )
        for path, leaf, out, array in zip(self._paths, self._leaves, outputs, arrays, strict=True):
            if array.shape != leaf.shape or array.dtype != leaf.dtype:
                array = _fitted(array, leaf, path)
            if isinstance(out, list):
                out[row] = np.array(array, order="C")
            else:
                out[row, ...] = array

    def _as_they_are(self, sample: Any) -> list[Any] | None:
        """Returns the leaves of a sample if none needs converting, which is the common case."""
        if not self._is_dense:
            return None
        try:
            values = self._tree.flatten_up_to(sample)
        except ValueError:
            return None
        for leaf, value in zip(self._leaves, values, strict=True):
            array = np.asarray(value) if type(value) in (bool, int, float) else value
            is_plain = type(array) is np.ndarray or isinstance(array, np.number)
            if not (is_plain and array.dtype == leaf.dtype and array.shape == leaf.shape):
                return None
        return values


def _name(path: fields.Path) -> str:
    label = fields.label(path)
    return label[0].lower() + label[1:]


def _fitted(array: NDArray[Any], leaf: Leaf, path: fields.Path) -> NDArray[Any]:
    if array.shape == _UNTYPED and leaf.shape[:1] == (None,):
        return np.empty([size or 0 for size in leaf.shape], leaf.dtype)
    name, sizes = _name(path), zip(leaf.shape, array.shape, strict=False)
    if array.ndim != len(leaf.shape) or any(size not in (None, own) for size, own in sizes):
        remedy = "If sizes vary, pass shapes='pad' or shapes='ragged'."
        if array.ndim != len(leaf.shape) and _UNTYPED not in (array.shape, leaf.shape):
            remedy = "Give all samples the same number of axes."
        raise UnfitSampleError(
            f"has the shape {list(array.shape)} for {name}, where the first has "
            f"{list(leaf.shape)}. {remedy}"
        )
    if array.dtype == leaf.dtype or not array.size:
        return array.astype(leaf.dtype, copy=False)
    problem = f"has {array.dtype} for {name}, where the first has {leaf.dtype}"
    if _TEXT in (array.dtype, leaf.dtype):
        raise UnfitSampleError(f"{problem}. Give all samples one type.")
    try:
        Cast(leaf.dtype)(array, out := np.empty(array.shape, leaf.dtype))
    except UnfitValueError:
        raise UnfitSampleError(
            f"{problem}, which would cut it. Give all samples one type."
        ) from None
    return out


def named(error: Exception, subject: str) -> Exception:
    """Says in an error which sample it is about. One from the user's code keeps its type."""
    if isinstance(error, UnfitSampleError):
        where = f", in {_name(error.path)}," if error.path else ""
        return DataError(f"{subject}{where} {error}")
    note = f"{subject} raised this."
    has_message = len(error.args) == 1 and isinstance(error.args[0], str)
    if has_message and type(error).__str__ is BaseException.__str__:
        error.args = (f"{error.args[0]} ({note})",)
    else:
        error.add_note(note)
    return error
