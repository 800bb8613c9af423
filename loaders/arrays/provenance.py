"""Says which stored frames the samples of a table are made of."""

import functools
import math

import numpy as np

from crossfeed.loaders.arrays.table import SampleTable
from crossfeed.loaders.core.order import SampleIds
from crossfeed.loaders.core.provenance import Frames, Series, Spans


class Provenance:
    """Answers the questions of splits and statistics about a `SampleTable`."""

    def __init__(self, table: SampleTable) -> None:
        self._table = table
        self._numbering = functools.cache(self._number_frames)

    def spans(self, ids: SampleIds) -> Spans:
        places, series = self._table.locate(ids), []
        for segment in self._table.segments:
            groups = (segment.file.record[n][match].group for n, match in segment.matches.items())
            series.append(Series(segment.file.source.name, max(groups, key=len)))
        first = min((f.offset for f, _ in self._table.fields if f.axis is not None), default=0)
        stops = places.starts + self._table.windows.span
        return Spans(series, places.segments, places.inner, places.starts + first, stops)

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
