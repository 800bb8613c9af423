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
        table, series, datasets = self._table, [], []
        framed = [each for each in table.fields if not each[0].is_whole]
        # A joined series goes by its first segment.
        _, rows, which = np.unique(table.series, return_index=True, return_inverse=True)
        for segment in map(table.segments.__getitem__, rows.tolist()):
            series.append(Series(segment.file.source.name, segment.group, table.is_joined))
            names = [segment.found(lookup).name for _, lookup in framed[:1]]
            datasets.append(zlib.crc32(ascii(names).encode()))
        places = table.locate(ids)
        which, anchors = which[places.segments], places.starts + table.before[places.segments]
        # Two datasets of one group may have been recorded at once, but they share no frame.
        lanes = places.inner ^ (np.array(datasets) << 31)[which]
        first = min((field.offset for field, _ in framed), default=0)
        return Spans(series, which, lanes, anchors + first, anchors + table.windows.span)

    def frames(self, ids: SampleIds, index: int | None) -> Frames:
        """Numbers the frames of `table.fields[index]`. With None, each segment has one value."""
        places, rows, table = self._table.locate(ids), np.arange(len(ids)), self._table
        if index is None:
            return Frames(rows, table, len(table.segments), places.segments[:, None])
        field, (firsts, is_framed, total) = table.fields[index][0], self._numbering(index)
        cells = table.seen_by(
            index, places if field.is_whole else table.frames_of(field, places), 0
        )
        own = table.cell_numbers(index, cells) * is_framed[cells.segments]
        numbers, boxes = own.reshape(len(ids), -1), None
        rank = len(table.segments[0].parts[index].geometry.cell_shape) + (not field.concatenate)
        axis = field.frames and field.stack_axis % rank
        if (volumes := table.volumes) and volumes.axes[index]:
            patches = table.patch_numbers(ids, places)
            numbers = numbers * table.patches[places.segments, None] + patches[:, None]
            ends = zip(
                *(each.T for each in volumes.own_parts(places.segments, patches)), strict=True
            )
            shift = axis is not None and not field.concatenate
            boxes = {
                each + (shift and each >= (axis or 0)): np.stack(pair, axis=1)
                for each, pair in zip(volumes.axes[index], ends, strict=True)
            }
        numbers += firsts[cells.segments].reshape(numbers.shape)
        if table.may_cross and not field.is_whole:
            numbers[np.logical_or(*table.outside(field, places))] = -1
        return Frames(rows, table, total, numbers, axis, boxes=boxes)

    def _number_frames(self, index: int) -> tuple[SampleIds, SampleIds, int]:
        """Returns each segment's first frame and whether it has any, and how many all have.

        Segments that share a dataset share its numbers. Each patch of a frame counts as a frame.
        """
        known: dict[tuple[int, int], int] = {}
        lookup, firsts, total = self._table.fields[index][1], [], 0
        is_patched = self._table.volumes and self._table.volumes.axes[index]
        for segment, patches in zip(
            self._table.segments, self._table.patches.tolist(), strict=True
        ):
            if (dataset := (id(segment.file), segment.matches[lookup])) not in known:
                known[dataset] = total
                total += math.prod(segment.parts[index].geometry.counts) * (
                    patches if is_patched else 1
                )
            firsts.append(known[dataset])
        is_framed = [bool(each.parts[index].geometry.varying) for each in self._table.segments]
        return np.array(firsts), np.array(is_framed), total
