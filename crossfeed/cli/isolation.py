"""Run work in a child process, so that a C library that crashes or hangs stops only the child.

The child is forked, since a new interpreter would double the time of a short command. Its work
must therefore run no TensorFlow operation: the parent's thread pools do not come along.
"""

import contextlib
import copy
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from crossfeed.cli import child
from crossfeed.cli.watchdog import LIMIT_VARIABLE, TICK_SECONDS, Watchdog, working_on
from crossfeed.errors import DataError
from crossfeed.loaders.files.base import SourceFile

T = TypeVar("T")


class StoppedError(DataError):
    """A child crashed or hung. `file` is the one that it was reading, or "" if that is unknown."""

    def __init__(self, exit_code: int | None, file: str, key: str) -> None:
        self.exit_code, self.file, self.key = exit_code, file, key

    @property
    def is_hang(self) -> bool:
        return self.exit_code is None

    def __str__(self) -> str:
        where = f"{self.key!r} in " * bool(self.key) + repr(self.file) if self.file else "the data"
        if self.exit_code is None:
            return (
                f"Reading {where} hung, and was stopped. Restore the file from a copy, or if its "
                f"storage is only slow, allow more time with {LIMIT_VARIABLE}."
            )
        how = signal.strsignal(-self.exit_code) if self.exit_code < 0 else self.exit_code
        if -self.exit_code in (signal.SIGKILL, signal.SIGTERM):
            return f"Reading {where} was ended from outside ({how}), perhaps for lack of memory."
        return f"Reading {where} crashed ({how}). The file is damaged. Restore it from a copy."


def isolated(work: Callable[[], T]) -> T:
    """Returns what `work` returns in a child process, or raises what it raises there."""
    return isolated_consumer(lambda _: work(), ())


def isolated_consumer(work: Callable[[Iterator[Any]], T], items: Iterable[Any]) -> T:
    """Runs `work` in a child process, on `items` that this process makes as they are needed."""
    (result,) = _in_child(lambda fed: [work(fed)], iter(items))
    return result


def each_file(
    work: Callable[[SourceFile], T], files: Sequence[SourceFile]
) -> Iterator[tuple[SourceFile, T | DataError]]:
    """Yields each file with its result or its error. After a crash, a new child goes on."""
    done = 0

    def results(_: Any) -> Iterator[T | DataError]:
        for file in files[done:]:
            with working_on(file.name):
                yield _attempt(work, reconnected(file))

    while (first := done) < len(files):
        try:
            for result in _in_child(results, iter(())):
                yield files[done], result
                done += 1
        except StoppedError as error:
            # An earlier file may have corrupted the child's memory, so a crash is tried again.
            if done == first or (error.is_hang and done < len(files)):
                error.file = files[done].name
                yield files[done], error
                done += 1


def reconnected(file: SourceFile) -> SourceFile:
    """Returns a file that a child can read, as a remote one's client does not survive a fork."""
    return file if file.local_path else copy.deepcopy(file)


def _attempt(work: Callable[[SourceFile], T], file: SourceFile) -> T | DataError:
    try:
        return work(file)
    except DataError as error:
        return error
    except MemoryError:
        return DataError(f"Reading {file.name!r} ran out of memory. A size in it may be damaged.")


def _in_child(work: Callable[[Iterator[Any]], Iterable[T]], items: Iterator[Any]) -> Iterator[T]:
    context, watchdog = multiprocessing.get_context("fork"), Watchdog()
    near, far = context.Pipe()
    process = context.Process(target=child.run, args=(work, far, watchdog), daemon=True)
    # Ctrl-C must wait until there is a child to end, and that has its own handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, child.STOP_SIGNALS)
    try:
        with far, warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*fork\(\)")  # Of threads that it never uses.
            process.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        while (message := _receive(near, process, watchdog))[0] != "end":
            kind, content = message
            if kind == "result":
                yield content
            elif kind == "warning":
                warnings.showwarning(*content)
            elif kind == "error":
                raise content
            else:
                item = next(([each] for each in items), [])
                with contextlib.suppress(ConnectionError):  # The next turn tells why.
                    near.send(item)
    finally:
        if process.pid:
            process.kill()
            process.join()
        near.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _receive(pipe: Connection, process: Any, watchdog: Watchdog) -> Any:
    while not pipe.poll(TICK_SECONDS):
        if watchdog.tick():
            break
    else:
        with contextlib.suppress(EOFError, OSError):
            return pipe.recv()
        process.join()
    file, key = watchdog.status.file, watchdog.status.key
    raise StoppedError(process.exitcode, os.fsdecode(file), key.decode(errors="ignore"))
