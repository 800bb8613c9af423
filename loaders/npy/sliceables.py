"""Read hyperslabs from NumPy arrays, and from other objects that can be sliced."""

import contextlib
import mmap
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.geometry import Indices, Request, pick, span
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.core.fingerprint import array_digest, short_digest
from crossfeed.loaders.npy.header import Header

_THREAD_SAFE = ("dask", "h5py", "numpy", "scipy", "zarr")
_PROBES, _PROBE_VALUES = 8, 4096
_HASHED_BYTES = 2**25  # About 50 ms.

# One lock for all objects, since a library such as netCDF4 is unsafe even across its files.
_slicing = threading.RLock()
os.register_at_fork(
    before=_slicing.acquire, after_in_parent=_slicing.release, after_in_child=_slicing.release
)


class Sliceable:
    """One of the user's arrays. `where` names it in messages. It pickles as cheaply as it can."""

    def __init__(self, given: Any, path: str, where: str) -> None:
        self._given, self._where = given, where
        self._array = array = _as_numpy(given, where)
        is_safe = type(array).__module__.partition(".")[0] in _THREAD_SAFE
        self._lock: Any = contextlib.nullcontext() if is_safe else _slicing
        self._takes_tuples = True
        if isinstance(array, np.ndarray):
            shape, self._dtype = array.shape, array.dtype
        else:  # A slice may have another type than the object declares, as netCDF4's has.
            try:
                shape = tuple(array.shape)
                self._dtype = self._sliced([slice(0, 1)] * len(shape)).dtype
            except (AttributeError, IndexError, TypeError, ValueError):
                first, self._takes_tuples = self._sliced([slice(0, 1)]), False
                count = array.shape[0] if hasattr(array, "shape") else len(array)
                shape, self._dtype = (count, *first.shape[1:]), first.dtype
        is_text = self._dtype.kind in "OT" and dtypes.row_dtype(self._dtype) is None
        header = Header(tuple(map(int, shape)), dtypes.VARIABLE_TEXT if is_text else self._dtype)
        self.layout = header.layout(path or "/", "linked")
        self.memory = self._describe_storage(self.layout)
        """The bytes from the first value to the last, if the compiled loop can read them."""

    def _describe_storage(self, layout: DatasetLayout) -> Any:
        array = self._array
        if not isinstance(array, np.ndarray):
            chunks = getattr(array, "chunks", None)
            fits = isinstance(chunks, tuple) and len(chunks) == len(layout.shape) > 0
            if fits and all(isinstance(size, int) and size > 0 for size in chunks or ()):
                layout.access, layout.chunks = "library", chunks
            return b""
        if array.dtype.hasobject or not array.nbytes or min(array.strides, default=0) < 0:
            return b""
        layout.access, layout.strides = "memory", array.strides
        size = int(np.dot(np.subtract(array.shape, 1), array.strides)) + array.itemsize
        first = array[None][(slice(0, 1),) * (array.ndim + 1)].reshape(1).view(np.uint8)
        return np.lib.stride_tricks.as_strided(first, (size,), (1,), writeable=False)

    def read(self, requests: Sequence[Request]) -> None:
        for slab, out in requests:
            if out.size:
                with self._lock:  # Until the copy is made, since an object may reuse its buffer.
                    out[...] = self._values(slab)

    def _values(self, slab: Sequence[Indices]) -> NDArray[Any]:
        if isinstance(self._array, np.ndarray):
            values = np.asarray(pick(self._array, slab, [0] * len(slab)))
        else:
            covered = [span(indices) for indices in slab[: None if self._takes_tuples else 1]]
            covered += map(range, self.layout.shape[len(covered) :])
            slices = [slice(run.start, run.stop) for run in covered]
            values = self._sliced(slices if self._takes_tuples else slices[:1])
            if (values.shape, values.dtype) != (shape := tuple(map(len, covered)), self._dtype):
                raise DataError(
                    f"A slice of {self._where} is {values.dtype}{list(values.shape)}, and should "
                    f"be {self._dtype}{list(shape)}. Use as_source for samples that differ."
                )
            values = pick(values, slab, [run.start for run in covered])
        if not values.dtype.hasobject:
            return values.view(self.layout.dtype)
        for value in values.flat if dtypes.is_text(self.layout.dtype) else ():
            if not isinstance(value, str | bytes):
                raise DataError(
                    f"{self._where} holds a {type(value).__name__}, but only text can be read from "
                    "an array of objects. Convert it, fill what is missing, or use as_source."
                )
        return values

    def _sliced(self, slices: list[slice]) -> NDArray[Any]:
        with self._lock:
            part = self._array[slices[0] if len(slices) == 1 else tuple(slices)]
            _refuse_masked(part, self._where)
            return np.asarray(part.toarray() if hasattr(part, "toarray") else part)

    def digest(self) -> str:
        """Hashes the shape, the type, and all values or boxes from the first row to the last."""
        array, layout = self._array, self.layout
        is_plain = isinstance(array, np.ndarray) and not array.dtype.hasobject
        is_small = is_plain and array.nbytes <= _HASHED_BYTES
        slabs = [[*map(range, layout.shape)]] if is_small else self._probes()
        probes = [_comparable(self._values(slab)) for slab in slabs if all(slab)]
        unit = self._dtype.name if self._dtype.kind in "mM" else ""
        return short_digest(str(layout.shape), dtypes.to_text(layout.dtype), unit, *probes)

    def _probes(self) -> list[list[range]]:
        shape, room, box = self.layout.shape, _PROBE_VALUES, list[range]()
        for size in reversed(shape):
            count = min(size, room)
            box.insert(0, range((size - count) // 2, (size - count) // 2 + count))
            room //= max(count, 1)
        if not box:
            return [box]
        starts = {(shape[0] - len(box[0])) * n // (_PROBES - 1) for n in range(_PROBES)}
        return [[range(start, start + len(box[0])), *box[1:]] for start in sorted(starts)]


def _comparable(values: NDArray[Any]) -> str:
    """Hashes values without the bytes that pad a structured type, which a copy does not keep."""
    if values.dtype.names:
        return short_digest(*(_comparable(values[name]) for name in values.dtype.names))
    return array_digest(values)


def _as_numpy(given: Any, where: str) -> Any:
    """Returns a NumPy array of what is in memory already, without a copy where that can be."""
    torch, pandas = sys.modules.get("torch"), sys.modules.get("pandas")
    if torch and isinstance(given, torch.Tensor):
        if given.dtype == torch.bfloat16:
            return given.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
        return given.numpy(force=True)
    if pandas and isinstance(given, pandas.Series | pandas.Index):
        if not isinstance(given.dtype, np.dtype) and given.hasnans:
            raise DataError(f"{where} has missing values. Choose what stands for them: fillna().")
        return given.to_numpy()
    if getattr(given, "format", None) in ("coo", "dia", "bsr"):  # SciPy does not slice these.
        return given.tocsr()
    if isinstance(given, list):
        return _from_list(given, where)
    _refuse_masked(given, where)
    is_in_memory = isinstance(given, np.ndarray | np.generic | range)
    return np.asarray(given).view() if is_in_memory or hasattr(given, "__dlpack__") else given


def _from_list(items: list[Any], where: str) -> NDArray[Any]:
    try:
        array = np.asarray(items)
    except ValueError:
        raise DataError(f"{where} has rows of different shapes. Use as_source for those.") from None
    # NumPy would write the numbers among text as text, NaN included. As objects they are refused.
    return np.asarray(items, object) if array.dtype.kind in "SU" else array


def _refuse_masked(values: Any, where: str) -> None:
    if isinstance(values, np.ma.MaskedArray) and np.ma.getmask(values).tobytes().strip(b"\0"):
        raise DataError(
            f"{where} has masked values. Choose what stands for them with filled(), and pass "
            "np.ma.getmaskarray of it as another array if the mask is needed."
        )


class Pickled:
    """Holds a user's array. One that lies in a file pickles as its place there."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __reduce__(self) -> tuple[Any, ...]:
        array, h5py = self.array, sys.modules.get("h5py")
        if h5py and isinstance(array, h5py.Dataset) and os.path.isfile(array.file.filename):
            return _from_hdf5, (os.path.abspath(array.file.filename), array.name)
        if place := _place_in_file(array):
            with contextlib.suppress(OSError, TypeError, ValueError):
                mapped, own = (Sliceable(each, "", "") for each in (_mapped(*place).array, array))
                if mapped.digest() == own.digest():  # The file may be gone, or another by now.
                    return _mapped, place
        return Pickled, (array,)


def _place_in_file(array: Any) -> tuple[Any, ...] | None:
    """Returns the arguments of `_mapped`, if the array is a view of a file that others can map."""
    root = array
    while isinstance(getattr(root, "base", None), np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)):
        return None
    if root.filename is None or root.mode == "c" or isinstance(array, np.ma.MaskedArray):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return root.filename, array.shape, array.dtype, offset, array.strides


def _mapped(name: str, shape: Any, dtype: Any, offset: int, strides: Any) -> Pickled:
    return Pickled(np.ndarray(shape, dtype, np.memmap(name, mode="r"), offset, strides))


def _from_hdf5(name: str, path: str) -> Pickled:
    import h5py

    return Pickled(h5py.File(name, "r")[path])
