"""Serve a processed split from memory, from TFRecord shards, or from the source itself."""

import abc
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.core.collate import Collator
from crossfeed.loaders.core.fingerprint import Fingerprint
from crossfeed.loaders.core.ordering.order import Order, SampleIds
from crossfeed.loaders.core.plan import Plan, Reading
from crossfeed.loaders.core.reader import Leaf
from crossfeed.loaders.files.atomic_write import backdate
from crossfeed.loaders.images.pixels import Batch, Pixels, Shape
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.tfdata import annotations
from crossfeed.loaders.tfdata.dataset import plan_dataset
from crossfeed.loaders.tfdata.epoch_variable import plain_function
from crossfeed.loaders.tfrecord.names import shard_names
from crossfeed.loaders.tfrecord.records import ReadOptions, Records
from crossfeed.loaders.tfrecord.writing.writer import write_tfrecord

SHARD_BYTES = 2**28
_ARRAYS, _RECORDS = "arrays.npz", "images.tfrecord"
_NOT_IN_RECORDS = annotations.Indivisible(
    "reads images from this process's memory. Give load_images limits=cf.Limits(cache_bytes=0) "
    "and cache=True, so that it keeps them as records in a cache folder that workers can read"
)

Transform = Callable[[NDArray[np.float32]], NDArray[np.float32]]


class Served(Protocol):
    def dataset(self, fingerprint: Fingerprint, order: Order) -> tf.data.Dataset: ...

    def arrays(self) -> Batch:
        """Returns new arrays of the whole split, in its stored order."""


def joined(batches: Iterator[Batch], size: int, shape: Shape) -> Batch:
    images, labels = np.empty((size, *shape), np.float32), np.empty(size, np.int64)
    start = 0
    for some_images, some_labels in batches:
        stop = start + len(some_labels)
        images[start:stop], labels[start:stop], start = some_images, some_labels, stop
    return images, labels


class _Reader(abc.ABC):
    """Implements what the two `SampleReader`s below have in common."""

    may_skip = False

    def __init__(self, size: int, shape: Shape, threads: int = 1) -> None:
        self.size, self.sample_bytes, self._threads = size, 4 * math.prod(shape), threads
        self.structure = Leaf(np.dtype(np.float32), shape), Leaf(np.dtype(np.int64), ())

    def blocks(self) -> None:
        return None

    @abc.abstractmethod
    def read(self, ids: SampleIds) -> Batch: ...

    def dataset(self, fingerprint: Fingerprint, order: Order) -> tf.data.Dataset:
        reading = Reading(self, Collator(self.structure), self._threads)
        plan = Plan(fingerprint, order, self.size, reading=reading)
        return plan_dataset(plan, division=_NOT_IN_RECORDS)


class InMemory(_Reader):
    def __init__(self, images: NDArray[np.float32], labels: NDArray[np.int64]) -> None:
        super().__init__(len(labels), images.shape[1:])
        self._images, self._labels = images, labels
        self._buffers = BufferPool(spare=4)

    def read(self, ids: SampleIds) -> Batch:
        images = self._buffers.empty((len(ids), *self._images.shape[1:]), self._images.dtype)
        # The default mode would go through a second buffer.
        return self._images.take(ids, axis=0, out=images, mode="clip"), self._labels[ids]

    def arrays(self) -> Batch:
        return self._images.copy(), self._labels.copy()

    def write(self, folder: Path) -> None:
        np.savez(folder / _ARRAYS, images=self._images, labels=self._labels)

    @classmethod
    def open(cls, folder: Path) -> "InMemory":
        with (folder / _ARRAYS).open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            return cls(stored["images"], stored["labels"])


class OnDemand(_Reader):
    """Decodes and transforms the images anew in every pass."""

    def __init__(self, pixels: Pixels, transform: Transform) -> None:
        super().__init__(pixels.split.size, pixels.shape, pixels.limits.thread_count)
        self._pixels, self._transform = pixels, transform

    def read(self, ids: SampleIds) -> Batch:
        images, labels = self._pixels.read(ids)
        return self._transform(images), labels

    def arrays(self) -> Batch:
        return joined(self._batches(), self.size, self._pixels.shape)

    def write(self, folder: Path) -> None:
        """Writes shards of consecutive samples, which keeps the order of the other two kinds."""
        names, per_shard = _shards(folder, self.size, self._pixels.shape)
        with contextlib.closing(self._batches()) as batches:  # type: ignore[type-var]
            pairs = (pair for batch in batches for pair in zip(*batch, strict=True))
            examples = ({"image": image, "label": label} for image, label in pairs)
            for name in names:
                write_tfrecord(name, itertools.islice(examples, per_shard))
                backdate(name)

    def _batches(self) -> Iterator[Batch]:
        return ((self._transform(images), labels) for images, labels in self._pixels.batches())


class InRecords:
    """Reads the TFRecord files that `OnDemand.write` has made."""

    def __init__(self, folder: Path, size: int, shape: Shape, limits: Limits) -> None:
        self._size, self._shape = size, shape
        self._records = Records(_shards(folder, size, shape)[0], None, ReadOptions(limits=limits))
        if not self._records.index or sum(self._records.index.counts) != size:
            raise ValueError(f"{str(folder)!r} is incomplete")

    def dataset(self, fingerprint: Fingerprint, order: Order) -> tf.data.Dataset:
        pair = plain_function(lambda example: (example["image"], example["label"]))
        plan = self._records.plan(fingerprint, order)
        return self._records.dataset(plan, lambda examples: examples.map(pair))

    def arrays(self) -> Batch:
        order = Order(batch_size=max(1, 2**22 // math.prod(self._shape)))
        batches: Any = self.dataset(self._records.fingerprint(order), order).as_numpy_iterator()
        return joined(batches, self._size, self._shape)


def _shards(folder: Path, size: int, shape: Shape) -> tuple[list[str], int]:
    per_shard = max(1, SHARD_BYTES // (4 * math.prod(shape)))
    return shard_names(str(folder / _RECORDS), -(-size // per_shard)), per_shard
