"""`Source`: numbered samples, with no framework."""

import abc
import operator
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

import numpy as np
import optree
from numpy.typing import ArrayLike

from crossfeed.errors import DataError, DataWarning, printable
from crossfeed.loaders.core import fields as field_paths
from crossfeed.loaders.core.collate import Leaves
from crossfeed.loaders.core.fingerprint import Fingerprint, digest
from crossfeed.loaders.core.order import Order, SampleIds, Shuffle
from crossfeed.loaders.core.plan import Plan, Reading
from crossfeed.loaders.core.rescaling import RescaledReader, Rescaling

if TYPE_CHECKING:
    import tensorflow as tf

Recipe = Callable[[], "Source"]
"""Opens an equal source. It pickles, and does not depend on the working folder."""

_reopening = threading.RLock()
os.register_at_fork(
    before=_reopening.acquire, after_in_parent=_reopening.release, after_in_child=_reopening.release
)


class Source(abc.ABC):
    """Numbered samples of NumPy values, which are read only when they are asked for.

    Get one from `open_hdf5` or `open_tfrecord`. A source is thread-safe, and pickles as the recipe
    that opens its files again, so torch's `DataLoader` and Grain take it as a map-style dataset.
    `Batches` and `dataset` read it much faster.

        source = open_hdf5("train/", ("images", "labels")).rescale((0, 255), (0, 1))
        image, label = source[0]
    """

    def __init__(self, reading: Reading, recipe: Recipe) -> None:
        self._reading, self._recipe = reading, recipe
        self._process = os.getpid()
        self._in_child: Source | None = None

    def __len__(self) -> int:
        return self._reading.reader.size

    @property
    def spec(self) -> Any:
        """The `shape` and `dtype` of each part of a sample, structured like a sample."""
        collator = self._reading.collator
        return collator.tree.unflatten(collator.specs(batched=False))

    def __getitem__(self, index: SupportsIndex) -> Any:
        """Reads one sample. A negative index counts from the end."""
        if isinstance(index, bool) or np.ndim(index) or not hasattr(index, "__index__"):  # type: ignore[arg-type]
            raise TypeError(f"A source's index must be an integer, got {index!r}. Use read.")
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: ArrayLike) -> list[Any]:
        """Reads several samples at once, and lists them. torch's `DataLoader` calls this."""
        ids, tree = self._ids(indices), self._reading.collator.tree
        samples = self._read(ids, batched=False)
        if len(ids) and not samples:
            raise DataError(f"Sample {ids[0]} is damaged, and no other is left. Batches skips it.")
        return [tree.unflatten(map(_scalar, leaves)) for leaves in samples]

    def read(self, indices: ArrayLike | slice) -> Any:
        """Reads these samples as one batch, in the order given.

        Samples of varying shape are padded or `Ragged`, as in any other batch of this source.
        """
        (leaves,) = self._read(self._ids(indices), batched=True)
        return self._reading.collator.tree.unflatten(leaves)

    def rescale(
        self,
        from_range: Sequence[float],
        to_range: Sequence[float] = (0, 1),
        /,
        *,
        outside: Literal["error", "clip", "keep"] = "error",
        fields: field_paths.Fields | None = None,
    ) -> "Source":
        """Returns a source that maps one range of values linearly onto another, as float32.

        Args:
            outside: A value outside `from_range` is an "error"; or "clip" it first; or "keep" it,
                and scale it like the others.
            fields: By default the whole sample, or the first part of a tuple.
        """
        spec = self.spec
        paths = field_paths.chosen_paths(spec, fields)
        for path in paths:
            part = field_paths.get(spec, path)
            if not optree.tree_is_leaf(part) or not _has_range(part.dtype):
                raise ValueError(
                    f"Choose arrays of real numbers with fields=. {field_paths.label(path)} is "
                    f"{printable(part)}."
                )
        leaves = sorted(map(optree.tree_paths(spec).index, paths))
        return self._rescaled(Rescaling.of(from_range, to_range, outside, leaves))

    def dataset(
        self,
        *,
        batch_size: int | None = None,
        drop_remainder: bool = False,
        shuffle: Shuffle = False,
        seed: int | None = None,
        num_shards: int = 1,
        shard_index: int = 0,
    ) -> "tf.data.Dataset":
        """Returns the samples as a `tf.data.Dataset`. The keywords are those of `load_hdf5`."""
        order = Order(batch_size, drop_remainder, shuffle, seed, num_shards, shard_index)
        return self._dataset(order)

    def __repr__(self) -> str:
        fingerprint = self._fingerprint(Order())
        names = list(dict.fromkeys(file.name for file in fingerprint.files))
        where = repr(names[0]) if len(names) == 1 else f"{len(names):,} files"
        kind = ".".join(call.name for call in fingerprint.calls)
        return f"<Source {kind}: {len(self):,} samples of {printable(self.spec)} from {where}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._recipe, self._outline())

    @abc.abstractmethod
    def _fingerprint(self, order: Order) -> Fingerprint:
        """Says what decides the samples. Some budgets do so only for a shuffled `order`."""

    def _locate(self, sample: int, leaf: int) -> str:
        """Says where a sample's leaf is stored, to start a message."""
        return f"Sample {sample}"

    def _counts(self) -> list[int]:
        """Lists the number of samples in each file or group."""
        return [len(self)]

    def _check_order(self, order: Order) -> None:  # noqa: B027
        """Warns of an order that will be slow."""

    def _plan(self, order: Order, repeats: int = 1) -> Plan:
        here = self._here()
        here._check_order(order)
        total = None if here._reading.reader.may_skip else len(self)
        return Plan(here._fingerprint(order), order, total, repeats, here._reading)

    def _dataset(self, order: Order) -> "tf.data.Dataset":
        from crossfeed.loaders.tfdata.dataset import plan_dataset

        return plan_dataset(self._plan(order))

    def _rescaled(self, rescaling: Rescaling) -> "Source":
        return _Rescaled(self._here(), rescaling)

    def _rescale_while_reading(self, rescaling: Rescaling) -> tuple[Reading, list[int]]:
        """Returns a reading that converts the leaves that it can, and those that are left."""
        return self._reading, rescaling.leaves

    def _read(self, ids: SampleIds, batched: bool) -> list[Leaves]:
        """Returns one batch, or each sample."""
        reader, collator, *_ = self._here()._reading
        values = reader.read(ids)
        return [collator.batch(values)] if batched else collator.samples(values)

    def _here(self) -> "Source":
        """Reopens the files in a forked child, whose locks and thread pools are its parent's."""
        if self._process == os.getpid():
            return self
        with _reopening:
            if self._in_child is None:
                self._in_child = _reopened(self._recipe, self._outline())
        return self._in_child._here()

    def _outline(self) -> str:
        """Sums up what must stay the same, for sample numbers to mean the same after reopening."""
        names = (file.name for file in self._fingerprint(Order()).files)
        return digest(str(self._counts()), repr(self.spec), *names)

    def _ids(self, indices: ArrayLike | slice) -> SampleIds:
        size = len(self)
        if isinstance(indices, slice):
            return np.arange(*indices.indices(size), dtype=np.int64)
        ids = np.asarray(indices)
        huge = ids.dtype == object and all(isinstance(each, int) for each in ids.flat)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu" and not huge):
            raise TypeError(f"indices must be a list of integers, got {ids.dtype}{list(ids.shape)}")
        for extreme in (int(ids.min()), int(ids.max())) if ids.size else ():
            if not -size <= extreme < size:
                raise IndexError(f"There is no sample {extreme} in a source of {size} samples.")
        return ids.astype(np.int64) % max(size, 1)


class _Rescaled(Source):
    def __init__(self, source: Source, rescaling: Rescaling) -> None:
        recipe = partial(rescaled_again, source._recipe, rescaling)
        reading, left = source._rescale_while_reading(rescaling)
        if left:
            reader = RescaledReader(reading, rescaling._replace(leaves=left), source._locate)
            reading = reading._replace(reader=reader, collator=reader.collator)
        super().__init__(reading, recipe)
        self._source, self._call = source, rescaling.call

    def _fingerprint(self, order: Order) -> Fingerprint:
        return self._source._fingerprint(order).then(self._call)

    def _locate(self, sample: int, leaf: int) -> str:
        return self._source._locate(sample, leaf)

    def _check_order(self, order: Order) -> None:
        self._source._check_order(order)

    def _counts(self) -> list[int]:
        return self._source._counts()


def _scalar(leaf: Any) -> Any:
    return leaf[()] if isinstance(leaf, np.ndarray) and not leaf.ndim else leaf


def _has_range(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iuf" or dtype.name == "bfloat16"


def rescaled_again(recipe: Recipe, rescaling: Rescaling) -> Source:
    return recipe()._rescaled(rescaling)


def _reopened(recipe: Recipe, outline: str) -> Source:
    # The warnings were given at first. Their filters are global, which is one reason for the lock.
    with _reopening, warnings.catch_warnings(action="ignore", category=DataWarning):
        source = recipe()
    if source._outline() != outline:
        raise DataError(
            f"The files have changed since this source was opened: it would now be {source!r}. "
            "Open it again once they are complete."
        )
    return source
