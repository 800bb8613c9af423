"""Parses records as they are read, so that they can be mapped, or joined with other samples."""

from collections.abc import Callable, Sequence

import numpy as np

from crossfeed.errors import printable
from crossfeed.loaders.core import fields
from crossfeed.loaders.core.collate import Collator, Leaves
from crossfeed.loaders.core.containers import Ragged
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.core.plan import Reading
from crossfeed.loaders.core.reader import Leaf, LeafValues

Read = Callable[[SampleIds, bool], list[Leaves]]
"""Reads and parses records, as one batch or as single samples."""


def parsed_reading(raw: Reading, read: Read) -> Reading:
    reader = _ParsedReader(raw, read)
    return Reading(reader, Collator(reader.structure), raw.threads)


class _ParsedReader:
    may_skip = False

    def __init__(self, raw: Reading, read: Read) -> None:
        reader, parser, *_ = raw
        specs, self._read = parser.specs(batched=False), read
        for path, spec in zip(parser.tree.paths(), specs, strict=True):
            if not spec.is_dense:
                raise ValueError(
                    f"{printable(fields.label(path))} is {spec} in each record, and only arrays "
                    "can be mapped, joined or summed up. Leave it out of features=, or read it "
                    "with a tf.io.RaggedFeature that has no partitions."
                )
        self._leaves = [Leaf(spec.dtype, spec.shape) for spec in specs]
        self.structure = parser.tree.unflatten(self._leaves)
        self.size, self.sample_bytes, self.blocks = reader.size, reader.sample_bytes, reader.blocks
        # A batch that is padded, or ragged along several axes, no longer tells each sample's shape.
        pairs = zip(self._leaves, parser.specs(batched=True), strict=True)
        self._at_once = all(batch.ragged_rank == leaf.varies for leaf, batch in pairs)

    def read(self, ids: SampleIds) -> Sequence[LeafValues]:
        if self._at_once or not len(ids):
            (batch,) = self._read(ids, True)
            columns = [each.rows() if isinstance(each, Ragged) else each for each in batch]
        else:
            columns = list(zip(*self._read(ids, False), strict=True))
        return [
            list(each) if leaf.varies else np.asarray(each, leaf.dtype)
            for leaf, each in zip(self._leaves, columns, strict=True)
        ]
