"""Turns a pass's host arrays into a framework's batches, ahead of the loop that takes them."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from crossfeed.adapters.backends.placement import Converter, Placement, Wrap
from crossfeed.adapters.backends.structure import Structure
from crossfeed.adapters.iteration.pass_record import PassRecord
from crossfeed.loaders.core.parallel import Threads, prefetched


class Arrays(NamedTuple):
    """A pass that has begun. Each batch is a list with an array for each slot of a `Structure`."""

    batches: Iterator[list[Any]]
    readers: Threads | None = None
    """The threads that run a plan. They read ahead already, and must be stopped."""
    cursor: Threads | None = None
    """The threads that wait for tf.data. They read nothing ahead, and must be stopped too."""


OpenArrays = Callable[[PassRecord], Arrays]


class HostFeed:
    """Opens passes for one placement, over the arrays of a plan or of a dataset."""

    def __init__(
        self,
        open_arrays: OpenArrays,
        structure: Structure,
        placement: Placement,
        prefetch: int,
        single_batch: bool,
    ) -> None:
        self._open_arrays, self._structure, self._placement = open_arrays, structure, placement
        self._prefetch, self._single_batch = prefetch, single_batch
        self._slots = structure.slots()

    def open(self, record: PassRecord) -> "_HostStream":
        placement = self._placement
        numeric = [slot for slot in self._slots if slot.dtype != object]
        texts = [number for number, slot in enumerate(self._slots) if slot.dtype == object]
        converter = placement.converter(numeric, self._single_batch)
        batches, readers, cursor = self._open_arrays(record)
        staged: Iterator[Any] = _staged(batches, converter, texts)
        threads = [each for each in (readers, cursor) if each]
        # Wrapping host memory takes less time than handing a batch to one more thread.
        if self._prefetch and not (readers and placement.writable):
            staged = prefetched(staged, self._prefetch)
            threads.insert(0, staged)
        return _HostStream(staged, threads, converter, self._structure, placement.wrap)


def _staged(
    batches: Iterator[list[Any]], converter: Converter, texts: list[int]
) -> Generator[tuple[Any, list[tuple[int, Any]]], None, None]:
    """Yields each batch's numbers on their way to the device, and its strings with their slots."""
    try:
        for arrays in batches:
            strings = [(slot, arrays.pop(slot)) for slot in reversed(texts)] if texts else []
            yield converter.stage(arrays), strings
    finally:
        if isinstance(batches, Generator):
            batches.close()


class _HostStream:
    def __init__(
        self,
        staged: Iterator[Any],
        threads: list[Threads],
        converter: Converter,
        structure: Structure,
        wrap: Wrap | None,
    ) -> None:
        self._staged, self._threads, self._converter = staged, threads, converter
        self._structure, self._wrap = structure, wrap

    def next_batch(self) -> Any:
        staged, strings = next(self._staged)
        arrays = list(self._converter.deliver(staged))
        for slot, text in reversed(strings):
            arrays.insert(slot, text)
        return self._structure.build(arrays, self._wrap)

    def stop(self) -> None:
        self._staged = iter(())
        for threads in self._threads:
            threads.stop()

    def join(self) -> None:
        for threads in self._threads:
            threads.join()
