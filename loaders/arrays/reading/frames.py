"""Read one field's samples for a batch: find their cells, then arrange and convert them."""

import copy
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders.arrays.cutting.table import Places, SampleTable
from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.geometry import MAX_CELLS_AT_ONCE
from crossfeed.loaders.arrays.locality import suits_many_threads
from crossfeed.loaders.arrays.meanings.screening import GapScreen
from crossfeed.loaders.arrays.reading import agreement
from crossfeed.loaders.arrays.reading.crossing import Crossing
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.storage.gather import Gatherer
from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.core.conversion import Conversion, UnfitValueError
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.core.reader import LeafValues
from crossfeed.loaders.files.io_pool import Overlap
from crossfeed.loaders.limits import Limits

# Values are converted this many bytes at a time. Less would stay in a faster cache of the CPU, but
# every call into NumPy hands the GIL over.
_CONVERSION_BYTES = 2**22
_SPARE_BUFFERS = 4
# A frame counts as its 64-bit number towards `item_bytes`, since each may have to be located.
_FRAME_BYTES = 8


class Crops(NamedTuple):
    """Gives each sample a box in the first axes of its cells."""

    size: tuple[int, ...]
    corners: SampleIds


class FrameReader:
    """Reads the samples of `table.fields[index]`, in the files' common type or as `conversion`.

    Samples that differ in shape raise an error that ends in `remedy`, unless that is None.
    """

    reads_in_place = True
    """Whether each value is in its final place as soon as it has been read and converted."""

    def __init__(
        self, table: SampleTable, index: int, resources: Resources, remedy: str | None
    ) -> None:
        self._table, self.index, limits = table, index, resources.limits
        self.field, self._lookup = table.fields[index]
        self.outputs = BufferPool(limits.thread_count + _SPARE_BUFFERS)
        self._scratch = BufferPool(limits.thread_count)
        self.conversion: Conversion | None = None

        parts = [segment.parts[index] for segment in table.segments]
        self.dtype = agreement.common_dtype([part.meaning.dtype for part in parts], self.describe)
        arranged: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._cells = cells = list(map(self.cell_shape, range(len(parts))))
        for segment, cell in enumerate(cells):
            if cell not in arranged:
                arranged[cell] = self._arranged(cell, segment)
        self._shapes = [arranged[cell] for cell in cells]
        self.shape = agreement.common_shape(
            self._shapes, self.describe, remedy is None, remedy or ""
        )
        self.sample_bytes = max(map(math.prod, arranged.values())) * self.dtype.itemsize
        self._same_cells = len(arranged) == 1
        self.is_framed = np.array([bool(part.geometry.varying) for part in parts])
        self._check_sizes(limits.item_bytes)
        self.crossing = Crossing.if_needed(table, index)
        self.fills = bool(self.crossing and self.crossing.fills)
        """Whether `pad` may have values to replace."""
        self._screen = GapScreen([part.meaning.gaps for part in parts], self.dtype)
        self.gatherer = Gatherer(table, index, self.dtype, resources)
        self.overlap = Overlap(resources.io_pool if suits_many_threads(table, index) else None)

    def describe(self, segment: int) -> str:
        return self._table.segments[segment].describe(self._lookup)

    def require_one_shape(self, remedy: str) -> None:
        agreement.common_shape(self._shapes, self.describe, False, remedy)

    def read(self, places: Places) -> LeafValues:
        if self._same_cells:
            return self._read_alike(places)
        alone = [places.take(slice(i, i + 1)) for i in range(len(places.segments))]
        samples = [self._read_alike(place)[0, ...] for place in alone]
        if None in self.shape:
            return samples
        return np.stack(samples) if samples else self._read_alike(places)

    def fill(self, places: Places, out: NDArray[Any], rows: SampleIds) -> bool:
        """Reads into these rows of a larger batch, if the compiled loop can."""
        suits = self._same_cells and not (self.crossing or self.fills)
        return suits and self._fill_inside(places, out, rows)

    def pad(self, places: Places, values: NDArray[Any], value: Any) -> None:
        """Sets what `edges="fill"` adds to these samples, which are contiguous and converted."""
        if self.crossing:
            self.crossing.pad(places, values, self._axis_of_frames, value)

    def singly(self) -> "FrameReader":
        """Returns a reader whose samples are the single frames at the places that it is given."""
        single = copy.copy(self)
        single.field, single.gatherer = self._of_single_frames
        single._shapes, single.crossing = self._cells, None
        return single

    @functools.cached_property
    def _of_single_frames(self) -> tuple[Field, Gatherer]:
        return self.field.at(0), self.gatherer.singly()

    @property
    def delivered(self) -> np.dtype[Any]:
        return self.conversion.dtype if self.conversion else self.dtype

    @property
    def frame_axis(self) -> int | None:
        """The axis of a sample that its frames are stacked on, if it has one."""
        is_stacked = self.field.frames and not self.field.concatenate
        return self.field.stack_axis % len(self.shape) if is_stacked else None

    @property
    def _axis_of_frames(self) -> int:
        """The axis of a sample that `by_frame` takes apart. For a single frame, any will do."""
        return self.field.stack_axis % len(self.shape) if self.field.frame_count > 1 else 0

    @property
    def images_in_front(self) -> bool:
        """Says whether all cells have one shape, and share their first two axes with a sample."""
        field, cell = self.field, self.cell_shape(0)
        unmoved = field.frames is None or (field.concatenate and field.frames == 1)
        in_front = len(cell) >= 2 and (unmoved or field.stack_axis % len(self.shape) >= 2)
        return self._same_cells and in_front

    def read_crops(self, places: Places, crops: Crops) -> NDArray[Any]:
        """Reads and converts only a box of each cell. No sample may cross an edge."""
        return self._read_cells(places, crops)

    def cell_shape(self, segment: int) -> tuple[int, ...]:
        return self._table.segments[segment].parts[self.index].geometry.cell_shape

    def _arranged(self, cell: tuple[int, ...], segment: int) -> tuple[int, ...]:
        """Returns the shape of a sample whose cells have this shape."""
        field = self.field
        if field.frames is None:
            return cell
        rank = len(cell) + (not field.concatenate)
        if not -rank <= field.stack_axis < rank:
            raise DataError(
                f"A frame of {self.describe(segment)} has shape {cell}, so frames cannot be "
                f"{'joined along' if field.concatenate else 'stacked on'} axis {field.stack_axis}."
            )
        axis = field.stack_axis % rank
        if field.concatenate:
            return (*cell[:axis], field.frames * cell[axis], *cell[axis + 1 :])
        return (*cell[:axis], field.frames, *cell[axis:])

    def _check_sizes(self, limit: int) -> None:
        for number, shape in enumerate(self._shapes):
            layout = self._table.segments[number].found(self._lookup)
            for what, sizes in (("sample", shape), ("chunk", layout.chunks or ())):
                if (size := math.prod(sizes) * layout.dtype.itemsize) > limit:
                    raise DataError(
                        f"A {what} of {self.describe(number)} has shape {sizes} and {size} bytes, "
                        f"past the limit of {limit}. If that is right, raise Limits(item_bytes=)."
                    )
            if layout.source_chunk_bytes > limit:
                raise DataError(
                    f"A source of {self.describe(number)} has chunks of "
                    f"{layout.source_chunk_bytes} bytes, past the limit of {limit}. "
                    "If that is right, raise Limits(item_bytes=)."
                )
        if self.field.frame_count > (most := max(limit, Limits().item_bytes) // _FRAME_BYTES):
            raise DataError(
                f"A sample of {self.describe(0)} has {self.field.frame_count} frames, past the "
                f"limit of {most}. Ask for fewer frames, or raise Limits(item_bytes=)."
            )

    def _read_alike(self, places: Places) -> NDArray[Any]:
        """Reads samples whose cells all have one shape."""
        if not (self.crossing and (crosses := self._table.crossing(self.field, places)).any()):
            return self._read_inside(places)
        first = int(places.segments[0])
        out = self.outputs.empty((len(crosses), *self._shapes[first]), self.delivered)
        if len(rows := np.flatnonzero(~crosses)):
            self._read_into(places.take(rows), out, rows)
        if out.size:
            by_frame, read_single = self.by_frame(out, self._cells[first]), self.singly()._read_into
            self.crossing.read(places, by_frame, np.flatnonzero(crosses), read_single)
        return out

    def _read_into(self, places: Places, out: NDArray[Any], rows: SampleIds) -> None:
        if not self._fill_inside(places, out, rows):
            out[rows] = self._read_inside(places)

    def _fill_inside(self, places: Places, out: NDArray[Any], rows: SampleIds) -> bool:
        compiled = self.reads_in_place and out.size and self.gatherer.compiled()
        if not compiled or not (kernels := self._screen.kernels(compiled, self.conversion)):
            return False
        target, done = self.by_frame(out, self._cells[places.segments[0]]), []
        own = self._table.seen_by(self.index, places, self.field.offset)

        def read(some: slice) -> None:
            done.append(compiled.read(own.take(some), None, target, kernels, rows[some]))

        self.overlap.run(read, len(rows), len(rows))
        return all(done)

    def _read_inside(self, places: Places) -> NDArray[Any]:
        """Reads samples of one shape, each of which lies within its segment."""
        return self._read_cells(places, None)

    def _read_cells(self, places: Places, crops: Crops | None) -> NDArray[Any]:
        count, frames, conversion = len(places.segments), self.field.frame_count, self.conversion
        first = int(places.segments[0]) if count else 0
        shape, cell = self._shapes[first], self._cells[first]
        if crops:
            cell = self._table.segments[first].parts[self.index].geometry.cell_shape
            cell = crops.size + cell[len(crops.size) :]
            shape = self._arranged(cell, first)
        out = self.outputs.empty((count, *shape), self.delivered)
        if not out.size:
            return out
        by_frame = self.by_frame(out, cell)
        in_place = out.dtype == self.dtype and by_frame.flags.c_contiguous
        compiled, own = (
            self.gatherer.compiled(),
            self._table.seen_by(self.index, places, self.field.offset),
        )
        fused = self._screen.kernels(compiled, conversion) if compiled else []

        def fill(samples: slice) -> None:
            some, target = own.take(samples), by_frame[samples]
            corners = crops.corners[samples] if crops else None
            if compiled and fused:
                if compiled.read(some, corners, target, fused):
                    return
                self._screen.loop_gave_up = True
            staged = target if in_place else self._scratch.empty(target.shape, self.dtype)
            plain = compiled.kernels_for(None) if compiled and not fused else []
            if not (compiled and plain and compiled.read(some, corners, staged, plain)):
                self._read_in_numpy(some, corners, staged.reshape(len(staged) * frames, *cell))
            self._screen.decode(staged, some.segments)
            try:
                if conversion:
                    conversion(staged, target)
                elif not in_place:
                    target[...] = staged
            except UnfitValueError as error:
                raise self.unfit(places, samples.start + error.row, error) from None

        at_once = fused or (in_place and not conversion and not self._screen.is_needed)
        step = count if at_once else max(1, _CONVERSION_BYTES * count // out.nbytes)
        self.overlap.run(fill, count, step)
        return out

    def by_frame(self, samples: NDArray[Any], cell: tuple[int, ...]) -> NDArray[Any]:
        """Returns a view of contiguous samples that has the shape (samples, frames, *cell)."""
        frames, axis = self.field.frame_count, self._axis_of_frames
        apart = samples.reshape(len(samples), *cell[:axis], frames, *cell[axis:])
        return np.moveaxis(apart, axis + 1, 1) if axis else apart

    def _read_in_numpy(self, places: Places, corners: SampleIds | None, out: NDArray[Any]) -> None:
        for first in range(0, len(out), MAX_CELLS_AT_ONCE):
            part = out[first : first + MAX_CELLS_AT_ONCE]
            samples, frames = np.divmod(np.arange(first, first + len(part)), self.field.frame_count)
            cells = self._numbered(places, samples, frames)
            if corners is None:
                self.gatherer.read(*cells, part)
            else:
                self.gatherer.read_crops(*cells, corners[samples], part)

    def unfit(self, places: Places, sample: int, problem: Exception) -> DataError:
        return DataError(f"{self.locate(places, sample)} {problem}")

    def locate(self, places: Places, sample: int) -> str:
        """Names the frame, dataset and file of one of these samples, to start a message."""
        segment = int(places.segments[sample])
        start = "Frame" if self.field.frame_count == 1 else "The sample at frame"
        number = places.starts[sample] + self.field.offset
        frame = (
            f"{start} {number} of " if self.is_framed[segment] and not self.field.is_whole else ""
        )
        return frame + self.describe(segment)

    def cells_of(self, places: Places) -> tuple[SampleIds, SampleIds]:
        """Returns the segment and the number of every cell of these samples."""
        frames = self.field.frame_count
        own = self._table.seen_by(self.index, places, self.field.offset)
        return self._numbered(own, *np.divmod(np.arange(len(own.segments) * frames), frames))

    def _numbered(
        self, own: Places, samples: SampleIds, frames: SampleIds
    ) -> tuple[SampleIds, SampleIds]:
        """Returns the segment and the cell of each pair of a sample and one of its frames."""
        starts = own.starts[samples] + frames * self.field.stride
        cells = Places(own.segments[samples], starts, own.inner[samples])
        numbers = self._table.cell_numbers(self.index, cells)
        return cells.segments, numbers * self.is_framed[cells.segments]
