"""Carry a Python exception through TensorFlow, which would keep only its text."""

import ast
import collections
import contextlib
import itertools
import re
import secrets
import threading
import traceback

from crossfeed.loaders.core.parallel import not_the_end

_KEPT = 1024  # Errors of prefetched batches that nobody asks for must not pile up.
# Neither text from a file nor an error from another process can pass for an error id.
_MARK = f"crossfeed error {secrets.token_hex(4)}"
_ERROR_ID = re.compile(rf"\[{_MARK}-(\d+)\]")
_TRACEBACK = re.compile(r"\n+Traceback \(most recent call last\)")
_NAME = re.compile(r"\b(_?[A-Z]\w*): ")

_error_ids = itertools.count()
_held: collections.OrderedDict[int, BaseException] = collections.OrderedDict()
_lock = threading.Lock()


class RelayedError(Exception):
    """Stands in for a reader's exception while that passes through TensorFlow."""


def hold(error: Exception) -> RelayedError:
    """Keep an exception, and return a stand-in whose text leads back to it."""
    for held in (error, error.__cause__, error.__context__):
        if held is not None:  # The frames' variables would keep whole batches alive.
            traceback.clear_frames(held.__traceback__)
    with _lock:
        error_id = next(_error_ids)
        _held[error_id] = error
        if len(_held) > _KEPT:
            _held.popitem(last=False)
    # The error id comes first, as TensorFlow cuts long messages. It takes only valid UTF-8.
    text = f"[{_MARK}-{error_id}] {type(error).__name__}: {error}"
    return RelayedError(text.encode(errors="backslashreplace").decode())


def original(error: Exception) -> BaseException:
    """Returns the Python exception behind a TensorFlow error, or else that error itself."""
    found: BaseException = error
    text = str(error)
    if error_id := _ERROR_ID.search(text):
        with _lock:
            found = _held.pop(int(error_id[1]), error)
    elif quoted := _TRACEBACK.search(text):
        found = _rebuilt(text[: quoted.start()], text[quoted.end() :], error)
    return not_the_end(found) if isinstance(found, StopIteration) else found


def _rebuilt(heading: str, quote: str, error: Exception) -> BaseException:
    """Remake what a user's generator or `py_function` raised, from TensorFlow's quote of it."""
    kinds = _subclasses(Exception)
    for name in _NAME.finditer(heading):  # TensorFlow may put words of its own first.
        # The traceback's last line repeats the name, qualified by its module.
        named = [k for k in kinds if k.__name__ == name[1] and f"\n{_printed_name(k)}" in quote]
        if len(named) == 1 and (rebuilt := _with_message(named[0], heading[name.end() :])):
            rebuilt.__cause__ = error
            return rebuilt
    return error


def _with_message(kind: type[Exception], message: str) -> Exception | None:
    for make in (
        lambda: kind(message),
        lambda: kind(ast.literal_eval(message)),  # A KeyError's text is the repr of its argument.
        lambda: Exception.__new__(kind, message),  # Its __init__ takes something else.
    ):
        with contextlib.suppress(Exception):
            made: Exception = make()  # type: ignore[no-untyped-call]
            if str(made) == message:
                return made
    return None


def _printed_name(kind: type) -> str:
    bare = kind.__module__ in ("builtins", "__main__")
    return kind.__qualname__ if bare else f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: type[Exception]) -> set[type[Exception]]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))
