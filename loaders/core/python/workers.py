"""Runs a `Mapper` in processes. Batches go there and back through files in shared memory."""

import contextlib
import os
import pickle
import queue
import signal
import tempfile
import threading
import time
import traceback
import weakref
from multiprocessing import reduction
from typing import Any

import cloudpickle
import loky

from crossfeed.loaders.core.python.mapper import Failure, Mapper

_WATCH_SECONDS = 0.2
# Each worker has a CPU's worth of work. Its results must not depend on the CPUs, either.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Workers:
    """Is called as the mapper is, from any thread. The processes last as long as it does."""

    def __init__(self, mapper: Mapper, count: int) -> None:
        self._pickled, self._count = pickle.dumps(mapper), count
        self._lock = threading.Lock()
        self._pool: _Pool | None = None

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            pool = self._pool = self._pool or _Pool(self._pickled, self._count)
        try:
            return pool.run(arguments)
        except loky.BrokenProcessPool as error:
            with self._lock:  # The next pass starts new processes.
                self._pool = None if self._pool is pool else self._pool
            raise RuntimeError(
                "A worker of map has died, as happens when memory runs out or compiled code "
                "crashes. Try fewer workers, or workers=0 to see the crash itself."
            ) from error


class _Pool:
    def __init__(self, mapper: bytes, count: int) -> None:
        self._files = [_Inherited(_shared_memory()) for _ in range(count + 1)]
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(len(self._files)):
            self._free.put(slot)
        given = mapper, self._files, os.getpid()
        self._executor = loky.ProcessPoolExecutor(
            count, initializer=_begin, initargs=given, env=_ONE_THREAD
        )
        weakref.finalize(self, _end, self._executor, os.getpid())

    def run(self, arguments: tuple[Any, ...]) -> Any:
        slot = self._free.get()
        descriptor, task = self._files[slot].descriptor, None
        try:
            _write(descriptor, arguments)
            task = self._executor.submit(_work, slot)
            task.result()
            return _read(descriptor)
        finally:
            if task is None:
                self._free.put(slot)
            else:  # After Ctrl-C, the worker may still be writing there.
                task.add_done_callback(lambda _, put=self._free.put: put(slot))


def _end(executor: Any, owner: int) -> None:
    if owner == os.getpid():
        executor.shutdown(wait=False, kill_workers=True)


class _Inherited:
    """Owns a descriptor, which a new process gets a copy of."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _detached, (reduction.DupFd(self.descriptor),)


def _detached(copy: Any) -> int:
    return int(copy.detach())


def _shared_memory() -> int:
    """Opens a file with no name, so nothing is left behind and the size of /dev/shm is no bound."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("crossfeed")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _write(descriptor: int, value: Any) -> None:
    os.lseek(descriptor, 0, os.SEEK_SET)
    with open(descriptor, "wb", closefd=False) as file:
        cloudpickle.dump(value, file, protocol=5)


def _read(descriptor: int) -> Any:
    os.lseek(descriptor, 0, os.SEEK_SET)
    with open(descriptor, "rb", closefd=False) as file:
        return pickle.load(file)


# The rest runs in the workers.

_pickled_mapper = b""
_mapper: Mapper | None = None
_descriptors: list[int] = []


def _begin(mapper: bytes, descriptors: list[int], parent: int) -> None:
    global _pickled_mapper, _descriptors
    _pickled_mapper, _descriptors = mapper, descriptors
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _work(slot: int) -> None:
    global _mapper
    _mapper = _mapper or pickle.loads(_pickled_mapper)  # Here, an error reaches the parent.
    found = _mapper(*_read(_descriptors[slot]))
    if isinstance(found, Failure):
        found = found._replace(error=_Portable(found.error))  # type: ignore[arg-type]
    _write(_descriptors[slot], found)


class _Portable:
    """Unpickles as an exception with its traceback as a note, whatever its `__init__` takes."""

    def __init__(self, error: Exception) -> None:
        frames = "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
        error.add_note(f"In a worker of map:\n{frames}")
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error, kind = self._error, type(self._error)
        for way in ((_itself, (error,)), (_rebuilt, (kind, error.args, vars(error)))):
            with contextlib.suppress(Exception):
                function, given = pickle.loads(cloudpickle.dumps(way))
                if str(function(*given)) == str(error):
                    return way
        return _rebuilt, (kind, (str(error),), {"__notes__": error.__notes__})


def _itself(error: Exception) -> Exception:
    return error


def _rebuilt(kind: type[Exception], arguments: tuple[Any, ...], state: dict[str, Any]) -> Exception:
    error = kind.__new__(kind, *arguments)
    vars(error).update(state)
    return error
