"""`as_source`: any object with `__len__` and `__getitem__`, as a `Source`."""

import contextlib
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from crossfeed.errors import DataError
from crossfeed.loaders import arguments
from crossfeed.loaders.core.collate import Collator
from crossfeed.loaders.core.drawn_source import DrawnSource
from crossfeed.loaders.core.fingerprint import Call, Fingerprint, Unknown
from crossfeed.loaders.core.ordering.order import Order, SampleIds
from crossfeed.loaders.core.plan import Reading
from crossfeed.loaders.core.python import samples
from crossfeed.loaders.core.python.generators import warning_of_draws
from crossfeed.loaders.core.reader import LeafValues
from crossfeed.loaders.core.source import Source
from crossfeed.loaders.limits import Limits

PYTHON_GROUP = 64
"""How many samples to fetch or map at once. More would only delay the first batch."""
MAX_PROBES = 256
"""How many samples to try, at most, for one in which a list is not empty."""

_MAX_COLUMNS = 3  # Inputs, labels and weights.


def as_source(
    obj: Any,
    *,
    name: str | None = None,
    shapes: Literal["same", "pad", "ragged"] = "same",
    threads: int | None = None,
) -> Source:
    """Makes a source of anything with `__len__` and `__getitem__`, such as a torch `Dataset`.

    It reads the first sample, to learn the structure, types and shapes that all must have. A masked
    value, or one that its type would cut, raises `DataError`. Where the object has `__getitems__`,
    up to a batch or 64 samples are fetched at once. `Batches` takes such an object directly too.

    Samples may nest tuples, named tuples and dicts. Arrays, CPU tensors and Pillow images keep
    their type; Python's numbers become int64, float64 or bool; text and paths become UTF-8 bytes. A
    list of only numbers or only text is an array, and any other a tuple.

    A `DataFrame`, a `Series` or a structured array gives its rows by position, with columns as a
    dict. A dict of columns, or a tuple such as `(inputs, labels)`, is refused: use `open_arrays`.

        train, held_out = as_source(my_dataset, name="scans-v3").split([0.9, 0.1])

    Args:
        name: Stands for the data in saved states and in the key of `steps.cache`. Change it when
            the data changes.
        shapes: "pad" or "ragged" lets every axis of every array vary between samples. An empty list
            takes its type and axes from other samples, of which up to 256 are tried.
        threads: How many may read at once. Pass 1 for an object that is not thread-safe.
    """
    if isinstance(obj, Source):
        if (name, shapes, threads) == (None, "same", None):
            return obj
        # Read by index, it would repeat epoch 0, and a split could not see that windows overlap.
        raise TypeError(
            "This is a source already, so it takes no name, shapes or threads. Pass those where it "
            "is opened or mapped, and a key to steps.cache."
        )
    if isinstance(obj, Mapping) or _holds_columns(obj):
        raise TypeError(
            f"A source needs numbered samples; got {type(obj).__name__}, which seems to hold whole "
            "columns or datasets. Choose one, or make a source of each with as_source and join "
            "those with Source.zip or Source.concatenate. If it does hold samples, pass a list."
        )
    is_indexed = hasattr(type(obj), "__len__") and hasattr(type(obj), "__getitem__")
    if not is_indexed or isinstance(obj, str | bytes | os.PathLike | DrawnSource):
        raise TypeError(
            "A source must be a crossfeed.Source, as open_hdf5 gives, or have a length and "
            f"numbered samples; got {type(obj).__name__}. For a tf.data.Dataset, use Loader."
        )
    if not (name is None or isinstance(name, str)):
        raise TypeError(f"name must be a string, got {name!r}")
    arguments.choice("shapes", shapes, ("same", "pad", "ragged"))
    limits = Limits(threads=threads)
    if not len(obj):
        raise ValueError(f"This {type(obj).__name__} has 0 samples, and a source needs 1 or more.")
    obj = _by_position(obj)
    remedy = "Move the random part into source.map, with random=True or with workers."
    with warning_of_draws(f"This {type(obj).__name__}", remedy):
        structure = _structure(obj, shapes != "same")
    return ObjectSource(obj, name, structure, shapes == "pad", limits.thread_count)


def _holds_columns(obj: Any) -> bool:
    """Knows a list of sources, and a tuple such as `(inputs, labels)`."""
    if type(obj) not in (list, tuple) or not obj:
        return False
    if isinstance(obj[0], Source | DrawnSource):
        return True
    is_short = isinstance(obj, tuple) and len(obj) <= _MAX_COLUMNS
    are_arrays = is_short and all(isinstance(x, list) or getattr(x, "shape", ()) for x in obj)
    return are_arrays and len({len(each) for each in obj}) == 1


def _by_position(obj: Any) -> Any:
    """Replaces the objects of pandas, which take a number for a label or for a column."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(obj, pandas.DataFrame):
        return np.asarray(obj.to_records(index=False))
    return obj.to_numpy() if pandas and isinstance(obj, pandas.Series) else obj


def _structure(obj: Any, all_vary: bool) -> Any:
    """Describes sample 0. Where that has an empty list, later samples must tell the type."""
    seen = []
    try:
        for index in spread(len(obj), MAX_PROBES if all_vary else 1).tolist():
            seen.append(samples.as_arrays(_fetched(obj, [index])[0]))
            if samples.tell_every_type(seen):
                break
        return samples.structure_of(seen, all_vary)
    except samples.UnfitSampleError as error:
        raise samples.named(error, _subject(obj, index)) from None


def spread(size: int, count: int) -> SampleIds:
    """Picks up to `count` sample numbers, evenly from the first to the last."""
    return np.unique([step * (size - 1) // max(count - 1, 1) for step in range(count)])


class ObjectSource(Source):
    """Serves the samples of the user's object, which pickles with it."""

    def __init__(self, obj: Any, name: str | None, structure: Any, pad: bool, threads: int) -> None:
        reader = _ObjectReader(obj, structure, is_locked=threads == 1)
        reading = Reading(reader, Collator(structure, pad), threads, max_group=PYTHON_GROUP)
        super().__init__(reading, partial(ObjectSource, obj, name, structure, pad, threads))
        unknown = Unknown(f"reads a {type(obj).__name__} that as_source was given no name for")
        self._named = unknown if name is None else name

    def _fingerprint(self, order: Order) -> Fingerprint:
        given = {"name": self._named, "samples": len(self), "spec": repr(self.spec)}
        return Fingerprint((), (Call("as_source", {**given, "pad": self._reading.collator.pad}),))


class _ObjectReader:
    may_skip = False

    def __init__(self, obj: Any, structure: Any, is_locked: bool) -> None:
        self._object, self._stacker = obj, samples.Stacker(structure)
        self._lock = threading.Lock() if is_locked else contextlib.nullcontext()
        self.structure, self.size = structure, len(obj)
        self.sample_bytes = self._stacker.sample_bytes

    def blocks(self) -> None:
        return None

    def read(self, ids: SampleIds) -> Sequence[LeafValues]:
        obj, outputs = self._object, self._stacker.empty(len(ids))
        step = len(ids) if hasattr(obj, "__getitems__") else 1
        with self._lock:
            for start in range(0, len(ids), step or 1):
                for row, sample in enumerate(_fetched(obj, ids[start:][:step].tolist()), start):
                    try:
                        self._stacker.put(outputs, row, sample)
                    except samples.UnfitSampleError as error:
                        raise samples.named(error, _subject(obj, ids[row])) from None
        return outputs


def _fetched(obj: Any, indices: list[int]) -> Sequence[Any]:
    try:
        if not getattr(obj, "__getitems__", None):
            return [obj[index] for index in indices]
        found = obj.__getitems__(indices)
    except Exception as error:
        for index in indices if len(indices) > 1 else ():
            _fetched(obj, [index])
        others = f", or one of the {len(indices) - 1} read with it," * (len(indices) > 1)
        samples.named(error, _subject(obj, indices[0]) + others)
        raise
    if not isinstance(found, list | np.ndarray) or len(found) != len(indices):
        raise DataError(
            f"{type(obj).__name__}.__getitems__ must return a list with one sample for each index, "
            f"but for {len(indices)} it gave a {type(found).__name__} that is not."
        )
    return found  # type: ignore[return-value]


def _subject(obj: Any, index: int) -> str:
    return f"Sample {index} of the {type(obj).__name__}"
