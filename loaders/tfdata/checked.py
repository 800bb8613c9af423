"""Makes a dataset check what is chained on it, so that users without a `Loader` are told too."""

import contextlib
import functools
import inspect
import itertools
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata import lineage
from crossfeed.loaders.tfdata.analysis import mistakes, zips
from crossfeed.loaders.tfdata.cancellation import STORING_METHODS, ending_checked
from crossfeed.loaders.tfdata.first_element import interruptible

METHODS = tuple(
    name
    for name, member in vars(tf.data.Dataset).items()
    if inspect.isfunction(member) and not name.startswith("_")
)
"""The public methods of a dataset, including those of future releases of TensorFlow."""

_ZIP_DEPTH = 6  # `Dataset.zip` asks for a side's spec from about this many calls further down.
_IN_PYTHON = (
    "This function is traced into a graph, so it gets symbolic tensors and can only use TensorFlow "
    "operations. For NumPy or torch code, use source.map(function) on what open_hdf5 or the like "
    "returns, before calling dataset()."
)


def with_checks(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Adds the checks to a dataset that this package has just made, and returns it.

    The dataset changes its class, because a wrapper would be one more stage to every analysis.
    """
    if not isinstance(dataset, _Checks):
        kind: type = type(dataset)
        dataset.__class__ = _class_with_checks(kind)
    return dataset


def notice_zip(caller: FrameType) -> None:
    """Checks the call of `Dataset.zip` that is asking for a dataset's spec, if one is.

    It is a static method, so the call stack is the only sign of it. A test fails if that changes.
    """
    for frame, _ in itertools.islice(traceback.walk_stack(caller), _ZIP_DEPTH):
        if _is_ours(frame):
            return
        if frame.f_code is tf.data.Dataset.zip.__code__:
            if tf.executing_eagerly() and not _is_ours(frame.f_back):
                given = frame.f_locals
                mistakes.check_zip(tf.nest.flatten(given["datasets"]), given["name"])
            return


def input_for(method: str, dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns the same elements, in the form that the user's call of this method must get."""
    return ending_checked(dataset) if method in STORING_METHODS else dataset


@contextlib.contextmanager
def explaining_symbolic_tensors() -> Iterator[None]:
    """Says what to write instead, when a traced function treats a tensor as an array."""
    try:
        yield
    except Exception as error:
        text = str(error)
        if _IN_PYTHON in text or not re.search(r"[Ss]ymbolic ?`?(tf\.)?Tensor", text):
            raise
        cause = [line for line in text.splitlines() if "ymbolic" in line][-1].strip()
        raise TypeError(f"{_IN_PYTHON} The error was: {cause}") from error


class _Checks(tf.data.Dataset):
    """Goes before a dataset's own class. Its methods return datasets that have the checks too."""

    @property
    def element_spec(self) -> Any:
        notice_zip(sys._getframe(1))
        return super().element_spec

    def __iter__(self) -> Any:
        if tf.executing_eagerly() and not _is_ours(sys._getframe(1)):
            mistakes.check_before_reading(self)
            for watch, branches in Counter(zips.watches_of(self)).items():
                if branches == 1:
                    watch.exempt(1)
            return interruptible(super().__iter__(), self)
        return super().__iter__()


@functools.cache
def _class_with_checks(kind: type) -> type:
    return type(kind.__name__, (_Checks, kind), {})


def _is_ours(frame: FrameType | None) -> bool:
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("crossfeed.")


def _checking(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(tf.data.Dataset, name))
    def method(self: _Checks, *args: Any, **kwargs: Any) -> Any:
        own = getattr(super(_Checks, self), name)
        if _is_ours(sys._getframe(1)):
            return own(*args, **kwargs)
        if (ready := input_for(name, self)) is not self:
            own = getattr(ready, name)
        with explaining_symbolic_tensors():
            result = own(*args, **kwargs)
        if isinstance(result, tf.data.Dataset) and tf.executing_eagerly():
            mistakes.check(result)
            # `apply` may return any dataset, such as a `Loader`, which has checks of its own.
            return result if isinstance(result, lineage.Wrapper) else with_checks(result)
        return result

    return method


for _name in METHODS:
    setattr(_Checks, _name, _checking(_name))
