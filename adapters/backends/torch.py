"""Turn host arrays into torch tensors, on the CPU or a device. Needs no TensorFlow."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from crossfeed.adapters.backends.placement import Converter, Slot

_CAPTURE_MODE_THREAD_LOCAL = 1


class TorchPlacement:
    is_global = False
    wrap = None

    def __init__(self, device: Any) -> None:
        try:
            self._device = torch.device("cpu" if device is None else device)
            torch.empty(0, device=self._device)
        except (AssertionError, ImportError, RuntimeError) as error:
            raise ValueError(f"torch cannot use device={device!r}: {error}") from None

    @property
    def writable(self) -> bool:
        return self._device.type == "cpu"  # Any other device gets a copy.

    def batch_divisor(self) -> int:
        return 1

    def converter(self, slots: Sequence[Slot], single_batch: bool) -> Converter:
        if self._device.type == "cuda":
            return _CudaConverter(self._device)
        return _PlainConverter(self._device)


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """Returns a tensor that shares the array's memory."""
    if array.dtype.isbuiltin == 2:  # bfloat16 and the float8 types, which NumPy itself lacks.
        dtype = getattr(torch, array.dtype.name, None)
        if dtype is None:
            raise TypeError(f"torch has no {array.dtype.name} tensors. Cast it in the pipeline.")
        return torch.from_numpy(array.view(np.dtype(f"i{array.itemsize}"))).view(dtype)
    return torch.from_numpy(array)


class _PlainConverter:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def stage(self, arrays: list[NDArray[Any]]) -> list[torch.Tensor]:
        return [to_tensor(array).to(self._device) for array in arrays]

    def deliver(self, staged: list[torch.Tensor]) -> list[torch.Tensor]:
        return staged


class _CudaConverter:
    """Copies from pinned memory on a side stream, so that transfers overlap the training step."""

    def __init__(self, device: torch.device) -> None:
        # The current device is per thread, so a bare "cuda" is settled here, in the consumer's.
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        # torch hands out the streams of each priority in turn. At the default one, this would now
        # and then be the very stream that CUDA graphs are captured on.
        self._stream = torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]

    def stage(self, arrays: list[NDArray[Any]]) -> tuple[list[torch.Tensor], Any]:
        with _beside_captures(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            pinned = [to_tensor(array).pin_memory() for array in arrays]
            tensors = [tensor.to(self._device, non_blocking=True) for tensor in pinned]
            return tensors, self._stream.record_event()

    def deliver(self, staged: tuple[list[torch.Tensor], Any]) -> list[torch.Tensor]:
        tensors, copied = staged
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(copied)
        for tensor in tensors:
            # Otherwise the allocator may reuse the memory while the step still reads it.
            tensor.record_stream(consumer)
        return tensors


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """Lets this thread allocate and pin memory while another one captures a CUDA graph.

    By default CUDA forbids that in every thread, and the capture fails. torch has no call for it.
    """
    if torch.version.cuda is None:  # ROCm, whose devices are called "cuda" too.
        yield
        return
    mode = ctypes.c_int(_CAPTURE_MODE_THREAD_LOCAL)
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
