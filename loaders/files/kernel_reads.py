"""Do many reads in a single system call, through Linux's `io_submit`.

On ordinary files the call returns when the reads are done. The gain is that the GIL is given up
once instead of once per read: with samples of a kilobyte, handing it over costs more than reading.
"""

import ctypes
import os
import platform
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]

_READS_PER_CALL = 256  # Each queue counts this much against the system's `aio-max-nr`.
_SYSTEM_CALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}
_SETUP, _SUBMIT, _GET_EVENTS = _SYSTEM_CALLS.get(platform.machine(), (0, 0, 0))

_REQUEST = np.dtype(  # struct iocb, whose operation 0 is a read
    {
        "names": ["descriptor", "address", "size", "offset"],
        "formats": ["u4", "u8", "u8", "i8"],
        "offsets": [20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype({"names": ["result"], "formats": ["i8"], "offsets": [16], "itemsize": 32})

_available = sys.platform == "linux" and platform.machine() in _SYSTEM_CALLS
_idle: list["_Queue"] = []  # Kept for good, because destroying one takes tens of milliseconds.
os.register_at_fork(after_in_child=_idle.clear)

if _available:
    _system_call, _call_with_gil = ctypes.CDLL(None).syscall, ctypes.PyDLL(None).syscall
    _system_call.argtypes = _call_with_gil.argtypes = [ctypes.c_long] * 6
    _system_call.restype = _call_with_gil.restype = ctypes.c_long


def read_many(
    descriptors: Numbers, offsets: Numbers, starts: Numbers, sizes: Numbers, out: memoryview
) -> bool:
    """Fill each `out[start:start + size]` from its file, or return False to ask for plain reads."""
    global _available
    if not _available or starts.min() < 0 or (starts + sizes).max() > len(out):
        return False
    try:
        queue = _idle.pop()
    except IndexError:
        queue = _Queue()
    if not queue.context.value:  # A sandbox forbids the call, or the system has no queues left.
        _available = False
        return False
    addresses = starts + ctypes.addressof(ctypes.c_char.from_buffer(out))
    try:
        for first in range(0, len(offsets), _READS_PER_CALL):
            some = slice(first, first + _READS_PER_CALL)
            if not queue.read(descriptors[some], offsets[some], addresses[some], sizes[some]):
                return False
        return True
    finally:
        if queue.is_empty:
            _idle.append(queue)


class _Queue:
    is_empty = True

    def __init__(self) -> None:
        self.context = ctypes.c_ulong(0)
        _system_call(_SETUP, _READS_PER_CALL, ctypes.addressof(self.context), 0, 0, 0)
        self._requests = np.zeros(_READS_PER_CALL, _REQUEST)
        self._pointers = self._requests.ctypes.data + _REQUEST.itemsize * np.arange(_READS_PER_CALL)
        self._events = np.zeros(_READS_PER_CALL, _EVENT)
        self._addresses = self._pointers.ctypes.data, self._events.ctypes.data

    def read(
        self, descriptors: Numbers, offsets: Numbers, addresses: Numbers, sizes: Numbers
    ) -> bool:
        count, context = len(offsets), self.context.value
        requests = self._requests[:count]
        requests["descriptor"], requests["offset"] = descriptors, offsets
        requests["address"], requests["size"] = addresses, sizes
        pointers, events = self._addresses
        taken = max(0, _system_call(_SUBMIT, context, count, pointers, 0, 0))
        done = max(0, _call_with_gil(_GET_EVENTS, context, 0, taken, events, 0))  # Never waits.
        if late := taken - done:
            done += _system_call(
                _GET_EVENTS, context, late, late, events + _EVENT.itemsize * done, 0
            )
        self.is_empty = done == taken
        # No read returns more than it asks for, so equal sums mean that every one is complete.
        complete = taken == count and self._events["result"][:count].sum() == sizes.sum()
        return self.is_empty and bool(complete)
