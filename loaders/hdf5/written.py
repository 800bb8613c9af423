"""Ask HDF5 which parts of a dataset were ever written, also behind virtual datasets.

Within a chunk, or within a contiguous dataset, it keeps no record of that.
"""

import array
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import h5py
import numpy as np

from crossfeed.errors import DataError
from crossfeed.loaders.arrays.indexing.unwritten import Boxes, count_missing
from crossfeed.loaders.hdf5 import conventions, linked


class Written(NamedTuple):
    boxes: Boxes
    declares_fill: bool
    """The writer chose what all other values read as."""


def written_part(dataset: h5py.Dataset) -> Written | None:
    """Returns what was written of a dataset, or None if all of it was."""
    if not dataset.size:
        return None
    if dataset.is_virtual:
        return _of_virtual(dataset) if dataset.shape else None
    if dataset.chunks:
        pairs = zip(dataset.shape, dataset.chunks, strict=True)
        if dataset.id.get_num_chunks() >= math.prod(-(-size // chunk) for size, chunk in pairs):
            return None
        corners = array.array("q")
        visit_written_chunks(dataset, corners.extend)
        starts = np.frombuffer(corners, np.int64).reshape(-1, dataset.ndim)
        boxes = np.minimum(np.stack([starts, starts + dataset.chunks], 1), dataset.shape)
    elif dataset.id.get_storage_size() or dataset.external:
        return None
    else:
        boxes = np.empty((0, 2, dataset.ndim), np.int64)
    return Written(boxes, conventions.declares_fill(dataset))


def _of_virtual(dataset: h5py.Dataset) -> Written | None:
    """Lets HDF5 unite the selections, which may be strided or overlap."""
    mapped, written = (h5py.h5s.create_simple(dataset.shape) for _ in range(2))
    mapped.select_none(), written.select_none()
    sources_declare, sources = True, dict[tuple[str, str], tuple[Written | None, linked.Bounds]]()
    for mapping, slabs in _targets(dataset):
        _select(mapped, slabs)
        if (name := (mapping.file_name, mapping.dataset_name)) not in sources:
            sources[name] = _of_source(dataset, mapping)
        part, whole = sources[name]
        if part:
            sources_declare &= part.declares_fill
            slabs = _moved(part.boxes, mapping.needs or whole, slabs)
        _select(written, slabs)
    if not (count := written.get_select_npoints()):
        boxes = np.empty((0, 2, dataset.ndim), np.int64)
    elif count < dataset.size:
        boxes = written.get_select_hyper_blocklist().astype(np.int64) + np.array([[0], [1]])
    else:
        return None
    is_mapped = mapped.get_select_npoints() >= dataset.size
    return Written(boxes, sources_declare and (is_mapped or conventions.declares_fill(dataset)))


def _of_source(
    dataset: h5py.Dataset, mapping: linked.Mapping
) -> tuple[Written | None, linked.Bounds]:
    try:
        with linked.holding(dataset, [mapping], "") as (source,):
            return written_part(source), _all_of(source)
    except DataError:  # That is damage, which whoever reads the source reports.
        return None, []


def _targets(dataset: h5py.Dataset) -> Iterator[tuple[linked.Mapping, list[list[range]]]]:
    """Yields each mapping, with the hyperslabs of the virtual dataset that it fills."""
    mappings, creation = linked.mappings(dataset), dataset.id.get_create_plist()
    spaces = map(creation.get_virtual_vspace, range(creation.get_virtual_count()))
    targets = (space for space in spaces if space.get_select_type() != h5py.h5s.SEL_NONE)
    is_limited = all(mapping.size for mapping in mappings)
    for mapping in mappings:
        bounds = zip(mapping.bounds or _all_of(dataset), dataset.shape, strict=True)
        slabs = [[range(first, min(last + 1, size)) for (first, last), size in bounds]]
        target = next(targets) if is_limited else None
        if target and mapping.size < math.prod(map(len, slabs[0])):
            slabs = _scattered(target)
        yield mapping, slabs


def _scattered(space: h5py.h5s.SpaceID) -> list[list[range]]:
    if space.is_regular_hyperslab():
        axes = list(zip(*space.get_regular_hyperslab(), strict=True))
        if all(count == 1 or block in (1, stride) for _, stride, count, block in axes):
            return [
                [
                    range(start, start + (count - 1) * stride + block, stride if block == 1 else 1)
                    for start, stride, count, block in axes
                ]
            ]
    return [list(map(range, first, last + 1)) for first, last in space.get_select_hyper_blocklist()]


def _moved(boxes: Boxes, taken: linked.Bounds, slabs: list[list[range]]) -> list[list[range]]:
    """Returns the parts of `slabs` that come from written boxes of the part `taken` of a source."""
    runs = [range(first, last + 1) for first, last in taken]
    if not count_missing(boxes, runs):
        return slabs
    own = [axis for axis, run in enumerate(runs) if len(run) > 1]
    long = [axis for axis, run in enumerate(slabs[0]) if len(run) > 1]
    if len(slabs) > 1 or [len(runs[n]) for n in own] != [len(slabs[0][n]) for n in long]:
        return []  # The values are rearranged on the way, so a gap may be anywhere.
    within = (boxes - [run.start for run in runs]).clip(0, [len(run) for run in runs])
    moved = []
    for starts, stops in within[(within[:, 0] < within[:, 1]).all(axis=1)].tolist():
        cuts = {axis: slice(starts[n], stops[n]) for axis, n in zip(long, own, strict=True)}
        moved.append([run[cuts.get(axis, slice(None))] for axis, run in enumerate(slabs[0])])
    return moved


def _all_of(dataset: h5py.Dataset) -> linked.Bounds:
    return [(0, size - 1) for size in dataset.shape]


def _select(space: h5py.h5s.SpaceID, slabs: list[list[range]]) -> None:
    for slab in filter(all, slabs):
        start, count, stride = zip(*((run.start, len(run), run.step) for run in slab), strict=True)
        space.select_hyperslab(start, count, stride, op=h5py.h5s.SELECT_OR)


def visit_written_chunks(dataset: h5py.Dataset, visit: Callable[[Sequence[int]], None]) -> None:
    """Calls `visit` with the first index of each chunk that the file stores."""
    unlimited = [axis for axis, size in enumerate(dataset.maxshape) if size is None]
    if len(unlimited) != 1 or unlimited == [0]:
        dataset.id.chunk_iter(lambda chunk: visit(chunk.chunk_offset))
        return
    # Some releases of HDF5 list such chunks at wrong places, but find them at the right ones.
    corners: list[Sequence[int]] = []
    dataset.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
    count, axis = len(corners), unlimited[0]
    if not all(_is_stored(dataset, corner) for corner in corners):
        starts = [*map(range, itertools.repeat(0), dataset.shape, dataset.chunks)]
        layers = (itertools.product(*starts[:axis], [n], *starts[axis + 1 :]) for n in starts[axis])
        stored = (corner for layer in layers for corner in layer if _is_stored(dataset, corner))
        corners = list(itertools.islice(stored, count))
    if len(corners) < count:
        raise ValueError(f"only {len(corners)} of its {count} chunks can be found")
    for corner in corners:
        visit(corner)


def _is_stored(dataset: h5py.Dataset, corner: Sequence[int]) -> bool:
    if any(start >= size for start, size in zip(corner, dataset.shape, strict=True)):
        return False
    try:
        dataset.id.read_direct_chunk(corner, out=bytearray(1))
    except ValueError:  # The buffer is too small, so nothing was read.
        pass
    except (OSError, RuntimeError):
        return False
    return True
