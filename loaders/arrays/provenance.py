"""Says which stored frames the samples of a table are made of."""

import functools
import math
import zlib

import numpy as np

from crossfeed.loaders.arrays.cutting.table import Places, SampleTable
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
        field, volumes = table.fields[index][0], table.volumes
        rank = len(table.segments[0].parts[index].geometry.cell_shape) + (not field.concatenate)
        axis = field.frames and field.stack_axis % rank
        (numbers, total), boxes = self._numbers(ids, places, index), None
        if volumes and volumes.axes[index]:
            starts, stops = volumes.own_parts(places.segments, table.patch_numbers(ids, places))
            is_stacked = axis is not None and not field.concatenate
            boxes = {
                each + (is_stacked and each >= (axis or 0)): np.stack(ends, axis=1)
                for each, *ends in zip(volumes.axes[index], starts.T, stops.T, strict=True)
            }
        if table.may_cross and not field.is_whole:
            numbers[np.logical_or(*table.outside(field, places))] = -1
        return Frames(rows, table, total, numbers, axis, boxes=boxes)

    def _numbers(self, ids: SampleIds, places: Places, index: int) -> tuple[SampleIds, int]:
        """Returns a row of frame numbers for each sample, and how many frames there are."""
        table, field, volumes = self._table, self._table.fields[index][0], self._table.volumes
        is_patched = volumes and volumes.axes[index]
        if volumes and is_patched and volumes.patches.count:  # No two random patches are the same.
            count = field.frame_count
            return ids[:, None] * count + np.arange(count), table.size * count
        firsts, is_framed, total = self._numbering(index)
        frames = places if field.is_whole else table.frames_of(field, places)
        cells = table.seen_by(index, frames, 0)
        own = table.cell_numbers(index, cells) * is_framed[cells.segments]
        numbers = own.reshape(len(ids), -1)
        if is_patched:
            patches = table.patch_numbers(ids, places)
            numbers = numbers * table.patches[places.segments, None] + patches[:, None]
        return numbers + firsts[cells.segments].reshape(numbers.shape), total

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
