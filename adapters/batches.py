"""`Batches`: a `Source`, iterated as any framework's batches, with no TensorFlow import."""

import functools
import sys
from collections.abc import Iterator
from typing import Any, Self

from crossfeed.adapters.backends.structure import Structure
from crossfeed.adapters.batching.channels import warn_of_windows, window_shapes
from crossfeed.adapters.batching.on_host import plan_structure
from crossfeed.adapters.iteration.epochs import EpochClock
from crossfeed.adapters.iteration.host_feed import OpenArrays
from crossfeed.adapters.iteration.iterators import Passes
from crossfeed.adapters.iteration.loader_base import LoaderBase
from crossfeed.adapters.iteration.plan_pipeline import PlanPipeline
from crossfeed.loaders import arguments
from crossfeed.loaders.core.drawn_source import DrawnSource
from crossfeed.loaders.core.ordering.order import ENDLESS, Order, Seed, Shuffle
from crossfeed.loaders.core.python.objects import as_source
from crossfeed.loaders.torch_keywords import translating_torch_keywords


class Batches(LoaderBase):
    """Reads a source on threads, and yields batches of the chosen framework's own arrays.

    The batches, epochs and states are those of `Loader(source.dataset(...))`, but TensorFlow is
    imported only for a TFRecord source or the "tensorflow" backend. Use it in your own loop, or
    give it to torch's `DataLoader` or to Lightning. Keras's `fit` takes a `Loader`. `len` gives the
    batches in a pass, or raises `TypeError` if that is infinite or unknown.

        source = open_hdf5("train/", ("images", "labels"))
        for images, labels in Batches(source, "torch", batch_size=64, shuffle=True, seed=0):
            ...

    Args:
        source: A `Source` or a `DrawnSource`, or anything that `as_source` takes.
        backend: "jax", "torch", "tensorflow" or "numpy".
        batch_size: None yields single samples.
        drop_remainder: Leave out a short last batch.
        shuffle: True is a uniform shuffle, new for each pass. "blocks" keeps samples that share a
            chunk near each other, for data far larger than the cache. "lazy" needs no table.
        seed: Makes the order reproducible. All ranks must pass the same one, or their shards
            overlap.
        num_shards, shard_index: Read only one of several disjoint parts.
        repeat: How often one pass reads its shard, in a new order each time. None is endless.
            Batches run on across the repeats, so only the very last can be short.
        device, prefetch, last_batch, channels_first, even: As in `Loader`.
    """

    _LENGTH_HINTS = "Count your own steps, or pass a number as repeat.", "It skips damaged samples."

    @translating_torch_keywords
    def __init__(
        self,
        source: Any,
        backend: str,
        *,
        batch_size: int | None = None,
        drop_remainder: bool = False,
        shuffle: Shuffle = False,
        seed: int | None = None,
        num_shards: int = 1,
        shard_index: int = 0,
        repeat: int | None = 1,
        device: Any = None,
        prefetch: int = 2,
        last_batch: str = "keep",
        channels_first: Any = False,
        even: bool | None = None,
    ) -> None:
        source = source if isinstance(source, DrawnSource) else as_source(source)
        order = Order(batch_size, drop_remainder, shuffle, seed, num_shards, shard_index)
        repeats = arguments.optional_integer("repeat", repeat, 1) or ENDLESS
        self._configure(backend, device, prefetch, last_batch)
        plan = source._plan(order, repeats)
        structure = plan_structure(plan)
        options = self._settle_options(structure, [num_shards], last_batch, channels_first, even)
        self._pipeline = PlanPipeline(plan, options, Seed(seed, random=plan.is_random))
        self._pipeline.warn_if_empty()
        warn_of_windows(structure, channels_first, batch_size is not None, window_shapes([plan]))
        self._attach(self._pipeline, Passes(EpochClock()))

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(sys._getframe(1))

    def _layout(self) -> tuple[Structure, int]:
        return self._pipeline.structure, self._pipeline.last_stage.order.num_shards

    def _arrays(self, structure: Structure, writable: bool) -> OpenArrays:
        return functools.partial(self._pipeline.open, prefetch=self._depth)

    def __repr__(self) -> str:
        return self._described(self._pipeline.structure.spec)

    def __copy__(self) -> Self:
        twin = self._twin()
        twin._pipeline = self._pipeline
        twin._attach(self._pipeline, Passes(self._passes.clock.copy()))
        return twin
