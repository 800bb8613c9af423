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
from multiprocessing import connection, reduction
from typing import Any

import cloudpickle
import loky.backend

from crossfeed.loaders.core.python.mapper import Failure, Mapper

_WATCH_SECONDS = 0.2
# Each worker has a CPU's worth of work. Its results must not depend on the CPUs, either.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Workers:
    """Is called as the mapper is, from any thread. The processes last as long as it does.

    They are loky's, which need no `__main__` guard. Its executor would wait at exit for a function
    that is stuck.
    """

    def __init__(self, mapper: Mapper, count: int) -> None:
        try:
            self._mapper = pickle.dumps(mapper)
        except Exception as error:
            raise TypeError(
                f"Workers get a pickled copy of the function and all that it uses, but: {error}. "
                "Open files and make locks inside the function, or pass workers=0."
            ) from error
        self._count, self._starting = count, threading.Lock()
        self._files: list[_Inherited] = []
        self._free_files: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._idle: queue.SimpleQueue[_Worker | None] = queue.SimpleQueue()

    def __call__(self, *arguments: Any) -> Any:
        with self._starting:
            if not self._files:
                # With a file to spare, the next batch is ready when a worker is.
                self._files = [_Inherited(_shared_memory()) for _ in range(self._count + 1)]
                for number in range(len(self._files)):
                    self._free_files.put(number)
                for _ in range(self._count):
                    self._idle.put(None)
        number = self._free_files.get()
        try:
            _write(self._files[number].descriptor, arguments)
            self._run(number)
            return _read(self._files[number].descriptor)
        finally:
            self._free_files.put(number)

    def _run(self, number: int) -> None:
        worker = self._idle.get()
        try:
            worker = worker or _Worker(self._mapper, self._files)
            worker.run(number)
        except BaseException:  # After Ctrl-C too, or it would go on writing to the file.
            if worker:
                worker.end()
            worker = None
            raise
        finally:
            self._idle.put(worker)


class _Worker:
    def __init__(self, mapper: bytes, files: "list[_Inherited]") -> None:
        context = loky.backend.get_context("loky")
        self._connection, theirs = context.Pipe()
        given = theirs, mapper, files, os.getpid()
        self._process = context.Process(target=_serve, args=given, daemon=True, env=_ONE_THREAD)
        with theirs:
            self._process.start()
        self.end = weakref.finalize(self, _end, self._process, os.getpid())

    def run(self, number: int) -> None:
        with contextlib.suppress(EOFError, OSError):
            self._connection.send(number)
            if self._connection in connection.wait([self._connection, self._process.sentinel]):
                self._connection.recv()
                return
        self.end()
        raise RuntimeError(
            f"A worker of map has died, with exit code {self._process.exitcode}. That happens when "
            "memory runs out or compiled code crashes. Try fewer workers, or workers=0."
        )


def _end(process: Any, owner: int) -> None:
    if owner == os.getpid():
        if process.is_alive():
            os.kill(process.pid, signal.SIGKILL)
        process.join()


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


def _serve(parent: Any, pickled: bytes, descriptors: list[int], parent_id: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
    threading.Thread(target=_end_with, args=(parent_id,), daemon=True).start()
    mapper = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            descriptor = descriptors[parent.recv()]
            try:
                mapper = mapper or pickle.loads(pickled)
                found = mapper(*_read(descriptor))
            except Exception as error:
                found = Failure(0, error)
            if isinstance(found, Failure):
                found = found._replace(error=_Portable(found.error))  # type: ignore[arg-type]
            _write(descriptor, found)
            parent.send(None)


def _end_with(parent_id: int) -> None:
    while os.getppid() == parent_id:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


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
