"""The child's side of `isolation`: it works, and sends the parent all that is to be printed."""

import ctypes
import faulthandler
import gc
import os
import pickle
import resource
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from tqdm import tqdm

from crossfeed.cli.watchdog import Watchdog

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_PR_SET_PDEATHSIG = 1
_STDERR = 2

_pipe: Connection
_sending = threading.RLock()


def run(
    work: Callable[[Iterator[Any]], Iterable[Any]], pipe: Connection, watchdog: Watchdog
) -> NoReturn:
    """Sends each result of `work`, which gets the items that the parent has for it."""
    global _pipe
    _pipe = pipe
    try:
        _set_up()
        watchdog.start_beating()
        for result in work(_items()):
            _send("result", result)
    except BaseException as error:
        give_up(error)
    _send("end", None)
    os._exit(0)


def give_up(error: BaseException) -> NoReturn:
    """Has the parent raise the error, and exits without closing anything, which might crash."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the child process:\n{trace}")
    _send("error", error)
    os._exit(1)


def _set_up() -> None:
    gc.freeze()  # The parent's garbage may wait for threads that are not here.
    if sys.platform == "linux":  # The watchdog's thread cannot end a call that holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and ends the child.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # A crash is foreseen, so it leaves no core file and no noise.
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not os.isatty(_STDERR):  # A terminal has progress bars to show.
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR)
    sys.excepthook = lambda *_: None  # Both of these print the errors of finalizers.
    sys.unraisablehook = lambda _: None
    bars: list[Any] = [tqdm, *tqdm.__subclasses__()]
    for bar in bars:  # A killed child would keep a shared lock.
        bar.set_lock(threading.RLock())
    warnings.showwarning = _warn


def _items() -> Iterator[Any]:
    while True:
        _send("next", None)
        if not (item := _pipe.recv()):
            return
        yield item[0]


def _send(kind: str, content: Any) -> None:
    with _sending:
        _pipe.send((kind, content))


def _warn(message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
    _send("warning", (str(message), category, filename, lineno))
