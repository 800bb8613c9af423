"""Call a Python reader from inside a tf.data pipeline."""

import atexit
import gc
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata import exceptions, gpus

_EXIT_PATIENCE_SECONDS = 10.0
_EXIT_POLL_SECONDS = 0.05

_running: set[object] = set()
_used = threading.Event()
_exiting = threading.Event()

gpus.keep_to_own_gpus()  # Every loader imports this module before its first operation.


def call_python(
    function: Callable[..., Any], tensors: Sequence[tf.Tensor], dtypes: Sequence[tf.DType]
) -> list[tf.Tensor]:
    """Calls a pure function as `tf.numpy_function` does, so a `Loader` can re-raise its errors."""

    def guarded(*arrays: Any) -> Any:
        if _exiting.is_set():
            raise RuntimeError("The interpreter is shutting down.")
        token = object()
        _running.add(token)
        try:
            return function(*arrays)
        except Exception as error:
            raise exceptions.hold(error) from None
        finally:
            _running.discard(token)

    _used.set()
    outputs = tf.numpy_function(guarded, list(tensors), list(dtypes), stateful=False)
    return list(tf.nest.flatten(outputs))


@atexit.register
def _drain() -> None:
    """End all reading: a thread that wants the GIL during shutdown hangs the process."""
    _exiting.set()
    deadline = time.monotonic() + _EXIT_PATIENCE_SECONDS
    while _running and time.monotonic() < deadline:
        time.sleep(_EXIT_POLL_SECONDS)
    if _used.is_set() and not _running:
        # An iterator over a bare dataset goes on prefetching, errors or not, and has no `close`.
        # Emptying it drops its handle, which stops its threads while they can still finish.
        kinds = tf.data.Iterator.__subclasses__()
        kinds += [derived for kind in kinds for derived in kind.__subclasses__()]
        for holder in gc.get_referrers(*kinds):
            if type(holder) in kinds:
                vars(holder).clear()
