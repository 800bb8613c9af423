"""Says which stored frames the samples of a table are made of."""

import functools
import math
import zlib

import numpy as np

from crossfeed.loaders.arrays.table import SampleTable
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.core.provenance import Frames, Series, Spans


class Provenance:
    """Answers the questions of splits and statistics about a `SampleTable`."""

    def __init__(self, table: SampleTable) -> None:
        self._table = table
        self._numbering = functools.cache(self._number_frames)

    def spans(self, ids: SampleIds) -> Spans:
        places, series, datasets = self._table.locate(ids), [], []
        framed = [each for each in self._table.fields if each[0].axis is not None]
        for segment in self._table.segments:
            groups = (segment.file.record[n][match].group for n, match in segment.matches.items())
            series.append(Series(segment.file.source.name, max(groups, key=len)))
            names = [segment.found(lookup).name for _, lookup in framed[:1]]
            datasets.append(zlib.crc32(ascii(names).encode()))
        # Two datasets of one group may have been recorded at once, but they share no frame.
        lanes = places.inner ^ (np.array(datasets) << 31)[places.segments]
        first = min((field.offset for field, _ in framed), default=0)
        stops = places.starts + self._table.windows.span
        return Spans(series, places.segments, lanes, places.starts + first, stops)

    def frames(self, ids: SampleIds, index: int | None) -> Frames:
        """Numbers the frames of `table.fields[index]`. With None, each segment has one value."""
        places, rows, table = self._table.locate(ids), np.arange(len(ids)), self._table
        if index is None:
            return Frames(rows, table, len(table.segments), places.segments[:, None])
        field, (firsts, is_framed, total) = table.fields[index][0], self._numbering(index)
        cells = places.starts[:, None] + np.arange(field.offset, field.reach, field.stride)
        if field.iterate:
            cells = cells * table.inner[places.segments, None] + places.inner[:, None]
        numbers = firsts[places.segments, None] + cells * is_framed[places.segments, None]
        rank = len(table.segments[0].parts[index].geometry.cell_shape) + (not field.concatenate)
        return Frames(rows, table, total, numbers, field.frames and field.stack_axis % rank)

    def _number_frames(self, index: int) -> tuple[SampleIds, SampleIds, int]:
        """Returns each segment's first frame and whether it has any, and how many all have.

        Segments that share a dataset share its numbers.
        """
        known: dict[tuple[int, int], int] = {}
        lookup, firsts, total = self._table.fields[index][1], [], 0
        for segment in self._table.segments:
            if (dataset := (id(segment.file), segment.matches[lookup])) not in known:
                known[dataset] = total
                total += math.prod(segment.parts[index].geometry.counts)
            firsts.append(known[dataset])
        is_framed = [bool(each.parts[index].geometry.varying) for each in self._table.segments]
        return np.array(firsts), np.array(is_framed), total
