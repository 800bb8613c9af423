"""`Source.map`: the user's function, applied to each sample on threads or in processes."""

import contextlib
import dataclasses
import multiprocessing
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import optree

from crossfeed.errors import DataError
from crossfeed.loaders import arguments
from crossfeed.loaders.core.collate import Collator
from crossfeed.loaders.core.combinators.joining import read_sound
from crossfeed.loaders.core.fingerprint import Call, Fingerprint, Unknown
from crossfeed.loaders.core.ordering.hashing import hashed
from crossfeed.loaders.core.ordering.order import Order, SampleIds
from crossfeed.loaders.core.plan import Reading, salt_of_pass
from crossfeed.loaders.core.provenance import Spans
from crossfeed.loaders.core.python import samples
from crossfeed.loaders.core.python.generators import warning_of_draws
from crossfeed.loaders.core.python.mapper import Failure, Mapper
from crossfeed.loaders.core.python.objects import MAX_PROBES, PYTHON_GROUP, spread
from crossfeed.loaders.core.reader import Leaf, LeafValues
from crossfeed.loaders.core.source import Source

_PROBES_IF_SHAPES_VARY, _MAX_DAMAGED_PROBES = 16, 1000
_GLOBALS_REMEDY = (
    "Pass random=True and use the generator that it is given, or pass workers=1 or more."
)


def mapped(
    source: Source, function: Callable[..., Any], random: bool, workers: int, shapes: str | None
) -> Source:
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r}")
    arguments.choice("shapes", shapes, (None, "same", "pad", "ragged"))
    has_workers = bool(arguments.integer("workers", workers, 0))
    given = source._here()._of_arrays().collator
    mapper = Mapper(function, arguments.flag("random", random), has_workers, given)
    return Mapped(source, mapper, int(workers), shapes, None)


class Mapped(Source):
    """Serves what a function makes of each sample. Without a `structure`, it tries the function."""

    def __init__(
        self, source: Source, mapper: Mapper, workers: int, shapes: str | None, structure: Any
    ) -> None:
        self._source = source = source._here()
        self._is_random = mapper.takes_generator
        given = source._of_arrays()
        reader = _MapReader(source, given, mapper, workers)
        if structure is None:
            structure = reader.probe(shapes)
        reader.expect(structure)
        pad = given.collator.pad if shapes is None else shapes == "pad"
        reading = given._replace(
            reader=reader,
            collator=Collator(structure, pad),
            threads=workers + 1 if workers else max(given.threads, 2),
            salt=salt_of_pass if mapper.draws else given.salt,
            max_group=PYTHON_GROUP,
        )
        super().__init__(reading, partial(Mapped, source, mapper, workers, shapes, structure))

    def _fingerprint(self, order: Order) -> Fingerprint:
        given = {"function": Unknown("maps a Python function"), "random": self._is_random}
        return self._source._fingerprint(order).then(Call("map", given))

    def _check_order(self, order: Order) -> None:
        self._source._check_order(order)

    def _describe(self, sample: int, salt: int) -> str:
        return self._source._describe(sample, salt)

    def _spans(self, ids: SampleIds) -> list[Spans]:
        return self._source._spans(ids)


class _MapReader:
    def __init__(self, source: Source, given: Reading, mapper: Mapper, workers: int) -> None:
        self._source, self._given, self._mapper = source, given, mapper
        self.size, self.may_skip = given.reader.size, given.reader.may_skip
        self.blocks = given.reader.blocks
        self._apply: Callable[..., Any] = mapper
        # A DataLoader's worker may start no process, and is one already.
        if workers and not multiprocessing.current_process().daemon:
            from crossfeed.loaders.core.python.workers import Workers

            self._apply = Workers(mapper, workers)
        # Functions that follow one another must not get the same numbers. One that takes no
        # generator changes no later generator, or it would part an image from its zipped mask.
        depth = _depth(source._fingerprint(Order()).calls, mapper.takes_generator)
        self._stream = depth if mapper.takes_generator else -1 - depth

    def expect(self, structure: Any) -> None:
        self.structure = structure
        own = samples.Stacker(structure).sample_bytes
        self.sample_bytes = max(own, self._given.reader.sample_bytes)

    def probe(self, shapes: str | None) -> Any:
        """Maps the first sound sample, and a few more if their shapes vary."""
        varying = {
            path: leaf
            for path, leaf in zip(
                self._given.collator.tree.paths(), self._given.collator.leaves, strict=True
            )
            if leaf.varies
        }
        count = _PROBES_IF_SHAPES_VARY if varying and shapes is None else 1
        tries = [
            spread(self.size, count),
            *np.arange(1, min(self.size, _MAX_DAMAGED_PROBES))[:, None],
        ]
        watch = warning_of_draws("The function given to map", _GLOBALS_REMEDY)
        with contextlib.nullcontext() if self._mapper.seeds_globals else watch:
            results = [*next(filter(None, (self._mapped(ids, None, None) for ids in tries)), ())]
            may_vary = shapes != "same" and bool(shapes or varying)
            for ids in spread(self.size, MAX_PROBES)[1:, None] if may_vary else ():
                if samples.tell_every_type(results):
                    break
                results += self._mapped(ids, None, None)
        if not results:
            raise DataError(f"The first {len(tries)} samples are damaged, so none could be mapped.")
        try:
            structure = samples.structure_of(results, shapes in ("pad", "ragged"))
        except samples.UnfitSampleError as error:
            raise samples.named(error, "What the function given to map returns") from None
        return optree.tree_map_with_path(lambda at, leaf: _like(leaf, varying.get(at)), structure)

    def read(self, ids: SampleIds, salts: SampleIds | None = None) -> Sequence[LeafValues]:
        return self._mapped(ids, salts, self.structure)

    def _mapped(self, ids: SampleIds, salts: SampleIds | None, structure: Any) -> Sequence[Any]:
        if salts is None:
            ids, salts = self._given.in_first_pass(ids)
        values, rows = read_sound(self._given, ids, salts)
        found = self._apply(values, hashed(salts, ids, self._stream)[rows], structure)
        if not isinstance(found, Failure):
            return found  # type: ignore[no-any-return]
        sample = int(ids[rows[found.row]])
        subject = self._source._describe(sample, int(salts[rows[found.row]]))
        try:
            raise samples.named(found.error, f"Mapping {subject}")
        finally:
            del found  # The traceback holds this frame, and a cycle would keep the batch alive.


def _depth(calls: Sequence[Call], random_only: bool) -> int:
    """Counts the most maps that a sample has been through, also within joined sources."""
    depth = 0
    for call in calls:
        joined: Any = call.arguments.get("sources", ())
        depth += max((_depth(own, random_only) for _, own in joined), default=0)
        depth += call.name == "map" and bool(call.arguments["random"] or not random_only)
    return depth


def _like(leaf: Leaf, given: Leaf | None) -> Leaf:
    """Keeps the padding of the part that stood in the same place, and its axes that vary."""
    if given is None or not leaf.varies:
        return leaf
    if len(given.shape) == len(leaf.shape):
        sizes = zip(leaf.shape, given.shape, strict=True)
        leaf = dataclasses.replace(leaf, shape=tuple(None if b is None else a for a, b in sizes))
    if leaf.dtype == object:
        return leaf
    with np.errstate(invalid="ignore", over="ignore"):
        value = np.asarray(given.pad_value).astype(leaf.dtype)[()]
    is_kept = np.array_equal(value, given.pad_value, equal_nan=True)
    return dataclasses.replace(leaf, pad_value=value) if is_kept else leaf
