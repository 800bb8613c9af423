"""`Source`: numbered samples, with no framework."""

import abc
import dataclasses
import functools
import operator
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from crossfeed.errors import DataError, DataWarning, printable
from crossfeed.loaders import arguments
from crossfeed.loaders.core import fields as field_paths
from crossfeed.loaders.core import naming
from crossfeed.loaders.core.choosing import labels as labelling
from crossfeed.loaders.core.choosing.splitting import Splitter, checked_shares
from crossfeed.loaders.core.collate import Collator, Leaves, scalar
from crossfeed.loaders.core.drawn_source import DrawnSource
from crossfeed.loaders.core.fingerprint import Fingerprint, digest
from crossfeed.loaders.core.ordering.order import Order, SampleIds, Shuffle
from crossfeed.loaders.core.plan import Plan, Reading
from crossfeed.loaders.core.provenance import Frames, Series, Spans
from crossfeed.loaders.core.reader import ColumnReader, PickedReader
from crossfeed.loaders.core.rescaling import Rescaling
from crossfeed.loaders.torch_keywords import translating_torch_keywords

if TYPE_CHECKING:
    import tensorflow as tf

    from crossfeed.loaders.core.statistics import Statistics

Recipe = Callable[[], "Source"]
"""Opens an equal source. It pickles, and does not depend on the working folder."""

_reopening = threading.RLock()
os.register_at_fork(
    before=_reopening.acquire, after_in_parent=_reopening.release, after_in_child=_reopening.release
)


def _refuse_static(name: str, *_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        f"source.{name}(...) would leave that source out. Call Source.{name} on the class, and "
        "list all the sources."
    )


_STATIC_ON_A_SOURCE = {
    name: functools.partial(_refuse_static, name) for name in ("zip", "concatenate", "mixture")
}


class Source(abc.ABC):
    """Holds numbered samples of NumPy values, which are read only when they are asked for.

    Get one from an `open_*` function or `as_source`. A source is thread-safe, and pickles as the
    recipe that opens its files again, so torch's `DataLoader` and Grain take it as a map-style
    dataset. `Batches` and `dataset` read it much faster. Its methods return new sources.

        source = open_hdf5("train/", ("images", "labels")).rescale((0, 255), (0, 1))
        image, label = source[0]
    """

    def __init__(self, reading: Reading, recipe: Recipe) -> None:
        self._reading, self._recipe = reading, recipe
        self._process = os.getpid()
        self._in_child: Source | None = None
        vars(self).update(_STATIC_ON_A_SOURCE)

    def __len__(self) -> int:
        return self._reading.reader.size

    @property
    def spec(self) -> Any:
        """The `shape` and `dtype` of each part of a sample, structured like a sample."""
        collator = self._reading.collator
        return collator.tree.unflatten(collator.specs(batched=False))

    @functools.cached_property
    def paths(self) -> tuple[str | None, ...]:
        """The path or URL of each sample's file, or None if it has none. Nothing is read."""
        found = self._spans(np.arange(len(self)))
        spans = next((each for each in found if any(x.file for x in each.series)), found[0])
        return tuple(spans.series[which].file for which in spans.which.tolist())

    def __getitem__(self, index: SupportsIndex) -> Any:
        """Reads one sample. A negative index counts from the end."""
        is_bool = isinstance(index, bool | np.bool_)
        if is_bool or np.ndim(index) or not hasattr(index, "__index__"):  # type: ignore[arg-type]
            raise TypeError(f"A source's index must be an integer, got {index!r}. Use read.")
        return self._samples([operator.index(index)])[0]

    def __iter__(self) -> Iterator[Any]:
        # Left to Python, an IndexError from the user's code would pass for the end.
        return (self[index] for index in range(len(self)))

    def __getitems__(self, indices: ArrayLike) -> list[Any]:
        """Reads several samples at once, and lists them. torch's `DataLoader` calls this."""
        if self._reading.salt:
            message = (
                "This source has random patches or a map that may draw, and a DataLoader gets the "
                "same draws in every epoch. Iterate crossfeed.Batches(source, 'torch') instead."
            )
            warnings.warn(message, DataWarning, stacklevel=2)
        return self._samples(indices)

    def _samples(self, indices: ArrayLike) -> list[Any]:
        ids, tree = self._ids(indices), self._reading.collator.tree
        samples = self._read(ids, batched=False)
        if len(ids) and not samples:
            raise DataError(f"Sample {ids[0]} is damaged, and no other is left. Batches skips it.")
        return [tree.unflatten(map(scalar, leaves)) for leaves in samples]

    def read(self, indices: ArrayLike | slice) -> Any:
        """Reads these samples as one batch, in the order given.

        `indices` is a list, an array, a range or a slice. Samples of varying shape are padded or
        `Ragged`, as in any other batch of this source.
        """
        (leaves,) = self._read(self._ids(indices), batched=True)
        return self._reading.collator.tree.unflatten(leaves)

    def values(self, field: field_paths.Field | None = None) -> Any:
        """Reads one field of every sample as one batch, and no other field that it can avoid."""
        return labelling.read_field(self, field)

    def categories(self, field: field_paths.Field | None = None) -> dict[int, Any]:
        """Returns the name of each code that a categorical field gives, and reads no sample.

        It knows AnnData's categoricals, HDF5's enums, CF's flags and an image folder's classes.
        The names are unknown after `map`, and with `conventions=False`.
        Raises `DataError` if the files disagree and were opened without `conventions=True`.
        """
        return naming.categories(self, field)

    def column_names(self, field: field_paths.Field | None = None) -> list[Any]:
        """Names the genes, columns or coordinates that a field gives, after its `select`.

        It knows AnnData, 10x, the columns of pandas and the last coordinate of netCDF, and reads
        no sample. The names are unknown after `map`, and with `conventions=False`.
        Raises `DataError` if the files disagree and were opened without `conventions=True`.
        """
        return naming.column_names(self, field)

    def subset(self, indices: ArrayLike | slice) -> "Source":
        """Returns the samples that a list of indices, a boolean mask or a slice chooses."""
        from crossfeed.loaders.core.combinators.subset import subset

        return subset(self, indices)

    def split(
        self, fractions: Sequence[float], *, by: Any = None, stratify: Any = None, seed: int = 0
    ) -> list["Source"]:
        """Divides the samples at random into disjoint parts, which keep their stored order.

            train, held_out = source.split([0.9, 0.1], by="file")

        Args:
            fractions: They add up to 1. Sizes are rounded by largest remainder.
            by: Keeps each unit in one part: each "file", each "group", or the samples that have
                the same value in a field or an array. "time" cuts in stored order instead, and
                drops the windows that straddle a cut. Samples that overlap need `by`.
            stratify: A field or an array of classes, of which each part then gets its share.
            seed: Chooses the parts. All ranks must pass the same one.
        """
        splitter = Splitter(self, checked_shares(fractions, len(self)), by, stratify, seed)
        return list(map(self.subset, splitter.split()))

    def folds(
        self, k: int, *, by: Any = None, stratify: Any = None, seed: int = 0
    ) -> list[tuple["Source", "Source"]]:
        """Returns `k` pairs `(train, held_out)` that hold out each sample once. See `split`."""
        if arguments.integer("k", k, 2) > len(self):
            raise ValueError(f"{len(self)} samples cannot fill {k} folds.")
        splitter = Splitter(self, [Fraction(1, k)] * k, by, stratify, seed)
        return [(self.subset(train), self.subset(held_out)) for train, held_out in splitter.folds()]

    def weighted(self, weights: ArrayLike | None, *, size: int | None = None) -> DrawnSource:
        """Draws samples with replacement, anew in each epoch, each as often as its weight says.

        Args:
            weights: One for each sample. None draws uniformly.
            size: The draws in an epoch, over all shards. By default, as many as there are samples.
        """
        from crossfeed.loaders.core.combinators.drawing import weighted

        return weighted(self, weights, size)

    def balanced(self, labels: Any, *, size: int | None = None) -> DrawnSource:
        """Draws as `weighted` does, so that every class is equally likely.

        `labels` is a field or an array. A sample whose label is missing is never drawn: that is
        NaN, None, or a single negative code such as -1, unless the labels are just -1 and 1.
        """
        return self.weighted(labelling.balancing_weights(self, labels), size=size)

    @staticmethod
    def zip(sources: Any) -> "Source":
        """Pairs sources of one length, given as a tuple or a dict, which the samples then are."""
        from crossfeed.loaders.core.combinators.zipped import zipped

        return zipped(sources)

    @staticmethod
    def concatenate(sources: Sequence["Source"]) -> "Source":
        """Joins sources with one spec, one after the other."""
        from crossfeed.loaders.core.combinators.concatenated import concatenated

        return concatenated(sources)

    @staticmethod
    def mixture(
        sources: Sequence["Source | DrawnSource"], weights: ArrayLike, *, size: int | None = None
    ) -> DrawnSource:
        """Draws from sources with one spec, each of which has its share of every stretch.

        An epoch goes through a source in a random order, and only then repeats its samples.

        Args:
            weights: One for each source.
            size: The draws in an epoch, over all shards. By default, as many as all sources hold.
        """
        from crossfeed.loaders.core.combinators.drawing import mixture

        return mixture(sources, weights, size)

    @translating_torch_keywords
    def map(
        self,
        function: Callable[..., Any],
        *,
        random: bool = False,
        workers: int = 0,
        shapes: Literal["same", "pad", "ragged"] | None = None,
    ) -> "Source":
        """Returns a source of what a NumPy or torch function makes of each sample.

        The function is tried at once, to learn the structure, types and shapes of its results.

            noisy = source.map(lambda x, rng: x + rng.normal(size=x.shape), random=True)

        Args:
            random: Call `function(sample, rng)` with a `numpy.random.Generator` that depends only
                on the seed, the epoch and the sample's draw. Indexing uses seed 0 and epoch 0.
            workers: Run the function in this many processes, and not on threads. There the global
                generators of `random`, NumPy and torch are seeded in that way for each sample.
            shapes: Whether results may differ in size, and how they are batched then. By default
                they may if this source's samples do, along the axes where 16 tries differ.
        """
        from crossfeed.loaders.core.python.mapping import mapped

        return mapped(self, function, random, workers, shapes)

    def statistics(
        self, field: field_paths.Field | None = None, *, axis: int | Sequence[int] | None = None
    ) -> "Statistics":
        """Reads a field through, and returns its `count`, `mean`, `std`, `min` and `max`.

        Each stored frame counts once, however many samples hold it. Padding and NaN do not count.
        The sums are float64. Samples may differ in size only along the axes that are reduced.

        Args:
            field: By default the whole sample, or the first part of a tuple.
            axis: The axes of a sample to reduce, besides the samples themselves. By default all,
                which gives one mean. For one mean per feature, pass `()` if samples are vectors,
                and 0 if they are windows of vectors.
        """
        from crossfeed.loaders.core.statistics import statistics

        return statistics(self._here(), field, axis)

    def standardize(
        self,
        statistics: "Statistics | tuple[ArrayLike, ArrayLike]",
        *,
        fields: field_paths.Fields | None = None,
    ) -> "Source":
        """Returns a source of `(values - mean) / std`, as float32. A `std` of 0 counts as 1.

        Args:
            statistics: The result of `statistics`, or a pair `(mean, std)` that broadcasts against
                the last axes of a sample. For channels first, give those the shape `(C, 1, 1)`.
                Stored values that float32 would round, such as float64 and int32, are worked on in
                float64.
            fields: By default the field that `statistics` read, or else as in `rescale`.
        """
        from crossfeed.loaders.core.statistics import standardizing

        return self._rescaled(standardizing(self.spec, statistics, fields))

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
        leaves = field_paths.real_leaves(self.spec, fields)
        return self._rescaled(Rescaling.of(from_range, to_range, outside, leaves))

    @translating_torch_keywords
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
        """Returns the samples as a `tf.data.Dataset`. The keywords are those of `Batches`.

        All ranks must pass the same `seed`, or their shards overlap.
        """
        order = Order(batch_size, drop_remainder, shuffle, seed, num_shards, shard_index)
        return self._dataset(order)

    def __repr__(self) -> str:
        fingerprint = self._fingerprint(Order())
        names = list(dict.fromkeys(file.name for file in fingerprint.files))
        where = f" from {names[0]!r}" if len(names) == 1 else f" from {len(names):,} files"
        kind = ".".join(call.name for call in fingerprint.calls)
        return (
            f"<Source {kind}: {len(self):,} samples of {printable(self.spec)}{where * bool(names)}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._recipe, self._outline())

    @abc.abstractmethod
    def _fingerprint(self, order: Order) -> Fingerprint:
        """Says what decides the samples. Some budgets do so only for a shuffled `order`."""

    def _locate(self, sample: int, leaf: int) -> str:
        """Says where a sample's leaf is stored, to start a message."""
        return f"Sample {sample}"

    def _describe(self, sample: int, salt: int) -> str:
        """Names a sample, or the sample that a draw with this salt gives, within a sentence."""
        return f"sample {sample}"

    def _spans(self, ids: SampleIds) -> list[Spans]:
        """Says which stored frames these samples cover: once, or for each zipped source."""
        return [Spans.of_rows([Series(None, id(self))], [len(self)], ids)]

    def _frames(self, ids: SampleIds, leaf: int) -> list[Frames]:
        """Numbers the stored frames in one leaf of these samples."""
        return [Frames(np.arange(len(ids)), self, len(self), ids[:, None])]

    def _of_arrays(self) -> Reading:
        """Returns a reading whose reader gives the leaves themselves, and nothing to be parsed."""
        return self._reading

    def _only(self, leaves: list[int]) -> Reading:
        """Returns such a reading of a list of some leaves, which reads as little else as it can."""
        reading = self._of_arrays()
        reader = reading.reader
        picked = PickedReader(
            *(reader.only(leaves) if isinstance(reader, ColumnReader) else (reader, leaves))
        )
        return reading._replace(
            reader=picked, collator=Collator(picked.structure, reading.collator.pad)
        )

    def _counts(self) -> list[int]:
        """Lists the number of samples in each file or group."""
        return [len(self)]

    def _check_order(self, order: Order) -> None:  # noqa: B027
        """Warns of an order that will be slow."""

    def _plan(self, order: Order, repeats: int = 1) -> Plan:
        here = self._here()
        if here._reading.is_drawn:  # The nearest that an order can say: random, with no table.
            order = dataclasses.replace(order, shuffle="lazy")
        here._check_order(order)
        total = None if here._reading.reader.may_skip else len(self)
        return Plan(here._fingerprint(order), order, total, repeats, here._reading)

    def _dataset(self, order: Order) -> "tf.data.Dataset":
        return self._as_dataset(self._plan(order))

    def _as_dataset(self, plan: Plan) -> "tf.data.Dataset":
        """Runs a plan that has this source's collator."""
        from crossfeed.loaders.tfdata.dataset import plan_dataset

        return plan_dataset(plan)

    def _rescaled(self, rescaling: Rescaling) -> "Source":
        from crossfeed.loaders.core.combinators.rescaled import Rescaled

        return Rescaled([self], rescaling)

    def _read(self, ids: SampleIds, batched: bool) -> list[Leaves]:
        """Returns one batch, or each sample."""
        reading = self._here()._reading
        values = reading.read(ids, None)
        return [reading.collator.batch(values)] if batched else reading.collator.samples(values)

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
        huge = ids.dtype == object and all(type(each) is int for each in ids.flat)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu" and not huge):
            raise TypeError(f"indices must be a list of integers, got {ids.dtype}{list(ids.shape)}")
        for extreme in (int(ids.min()), int(ids.max())) if ids.size else ():
            if not -size <= extreme < size:
                raise IndexError(f"There is no sample {extreme} in a source of {size} samples.")
        return ids.astype(np.int64) % max(size, 1)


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
