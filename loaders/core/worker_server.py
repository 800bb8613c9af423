"""Serves child processes, such as a torch `DataLoader`'s workers, from the parent process.

A TensorFlow pipeline neither survives a fork nor pickles. So it stays in the process that built
it, and worker 0 fetches its batches over a private Unix socket; other workers yield nothing.
This holds for any pipeline and start method, and the epoch never leaves the loader.
A forked TFRecord source asks for its samples in the same way, since TensorFlow parses them.
"""

import contextlib
import gc
import itertools
import os
import pickle
import secrets
import select
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError, connection
from typing import Any, Literal, NamedTuple

NOT_PORTABLE = (
    "A loader works in the process that built it, and in that process's DataLoader workers. "
    "Build it inside each new process instead; pass the paths and arguments, not the loader."
)

_HANG_UP_SECONDS = 10.0

Request = Literal["pass", "state", "load", "read"]
Answer = Callable[[Request, Any], Any]
"""Answers a request. "pass" opens a pass of NumPy batches, given the number that names its
callers; "state" returns the state, given whether the worker's iterator is new; "load" loads a
state; and "read" reads samples of a source that needs TensorFlow."""


class Ticket(NamedTuple):
    """Holds all that a worker needs to reach one loader."""

    process: int
    address: str
    secret: bytes
    number: int


def fetch_pass(ticket: Ticket, callers: int) -> Iterator[Any]:
    """Yields the batches of one pass, which a worker fetches from its parent process."""
    with connection.Client(ticket.address, authkey=ticket.secret) as server:
        server.send((ticket.number, "pass", callers))
        while True:
            server.send_bytes(b"next")
            kind, payload = server.recv()
            if kind == "end":
                return
            if kind == "error":
                raise payload
            yield payload


def ask(ticket: Ticket, request: Request, argument: Any) -> Any:
    """Sends a worker's request to the loader in its parent process, and returns the answer."""
    with connection.Client(ticket.address, authkey=ticket.secret) as server:
        server.send((ticket.number, request, argument))
        kind, payload = server.recv()
    if kind == "error":
        raise payload
    return payload


class _Server:
    """Accepts workers' connections. A process starts one, just before its first worker."""

    def __init__(self) -> None:
        secret = secrets.token_bytes(32)
        self.listener = connection.Listener(family="AF_UNIX", backlog=16, authkey=secret)
        self.ticket = Ticket(os.getpid(), str(self.listener.address), secret, -1)
        threading.Thread(target=self._accept, name="crossfeed-workers", daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                worker = self.listener.accept()
            except (AuthenticationError, ConnectionError, EOFError):  # It died while connecting.
                continue
            threading.Thread(
                target=_serve, args=(worker,), name="crossfeed-worker-pass", daemon=True
            ).start()


def _serve(worker: Any) -> None:
    """Answer one worker's request, or its requests for the batches of one pass."""
    with worker, contextlib.suppress(EOFError, OSError):
        number, request, argument = worker.recv()
        _await_hung_up_workers()
        if request != "pass":
            try:
                message = pickle.dumps(("answer", _answer(number, request, argument)))
            except Exception as error:
                message = _error_message(error)
            worker.send_bytes(message)
            return
        _passes[threading.current_thread()] = worker
        batches = None
        try:
            while worker.recv_bytes():
                try:
                    if batches is None:
                        batches = _answer(number, request, argument)
                    message = pickle.dumps(("batch", next(batches)), pickle.HIGHEST_PROTOCOL)
                except StopIteration:
                    message = pickle.dumps(("end", None))
                except Exception as error:
                    message = _error_message(error)
                worker.send_bytes(message)
        finally:
            if batches is not None:
                batches.close()
            del _passes[threading.current_thread()]


def _await_hung_up_workers() -> None:
    """Let a pass whose worker has gone end first: whether it counts decides the next epoch."""
    for thread, worker in list(_passes.items()):
        with contextlib.suppress(OSError):
            if _has_hung_up(worker):
                thread.join(_HANG_UP_SECONDS)


def _has_hung_up(worker: Any) -> bool:
    poller = select.poll()
    poller.register(worker.fileno(), select.POLLHUP)
    return bool(poller.poll(0))


def _answer(number: int, request: Request, argument: Any) -> Any:
    answer = _loaders[number]() if number in _loaders else None
    if answer is None:
        raise RuntimeError("The Loader behind this DataLoader no longer exists.")
    return answer(request, argument)


def _error_message(error: Exception) -> bytes:
    try:
        message = pickle.dumps(("error", error))
        pickle.loads(message)
    except Exception:
        message = pickle.dumps(("error", RuntimeError(f"{type(error).__name__}: {error}")))
    return message


_numbers = itertools.count()
_loaders: dict[int, "weakref.WeakMethod[Answer]"] = {}
_passes: dict[threading.Thread, Any] = {}
_server: _Server | None = None
_inherited: Ticket | None = None
_serves_any_child = False


def offer(answer: Answer, to_any_child: bool = False) -> int:
    """Makes a bound method reachable from torch's workers, for as long as its object lives."""
    global _serves_any_child
    number, _serves_any_child = next(_numbers), _serves_any_child or to_any_child
    _loaders[number] = weakref.WeakMethod(answer)
    # A callback of the WeakMethod that dropped it would fail when the class dies too, at exit.
    weakref.finalize(answer.__self__, _loaders.pop, number, None)  # type: ignore[attr-defined]
    return number


def ticket(number: int, forked: bool) -> Ticket:
    found = _inherited if forked else _ensure_server().ticket
    if found is None:
        raise RuntimeError(NOT_PORTABLE)
    return found._replace(number=number)


def _ensure_server() -> _Server:
    global _server
    if _server is None:
        _server = _Server()
    return _server


def _before_fork() -> None:
    # A forked child cannot ask for a server afterwards.
    if _loaders and (_serves_any_child or "torch" in sys.modules):
        _ensure_server()


def _in_forked_child() -> None:
    global _server, _inherited
    if _server is not None:
        gc.freeze()  # Freeing the parent's datasets would call into a TensorFlow without threads.
        # Copies of these sockets would keep workers waiting for a parent that has been killed.
        for end in (_server.listener, *_passes.values()):
            end.close()
        _inherited = _server.ticket
        _server = None
    _loaders.clear()
    _passes.clear()


os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
