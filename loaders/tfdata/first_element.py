"""Lets Ctrl-C through while a shuffle buffer fills, for a dataset that has no `Loader`.

TensorFlow returns to Python only with an element, and only the main thread can handle signals.
"""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.cancellation import cancel, is_store, may_keep_a_part


def interruptible(iterator: Any, dataset: tf.data.Dataset) -> Any:
    """Returns the iterator itself, since `tf.function` and Keras would take no wrapper."""
    if _fills_behind_a_prefetch(dataset) and not may_keep_a_part(dataset):
        kind: type = type(iterator)
        iterator.__class__ = _waiting_in_python(kind)
    return iterator


def _fills_behind_a_prefetch(dataset: tf.data.Dataset) -> bool:
    """Such a prefetch keeps the request of `cancel` away from the caches before it."""
    late = lineage.ancestors(dataset, lambda n: [] if is_store(n) else lineage.all_inputs(n))
    prefetches = (node for node in late if lineage.operation(node) == "Prefetch")
    earlier = (node for prefetch in prefetches for node in lineage.ancestors(prefetch))
    return any(lineage.annotation(node, annotations.Shuffling) for node in earlier)


@functools.cache
def _waiting_in_python(kind: type) -> type:
    def first_element(iterator: Any) -> Any:
        iterator.__class__ = kind
        if not tf.executing_eagerly() or threading.current_thread() is not threading.main_thread():
            return next(iterator)
        with ThreadPoolExecutor(1) as pool:
            element = pool.submit(next, iterator)
            try:
                return element.result()
            finally:
                while not element.done():
                    cancel(iterator)
                del element  # Its error's traceback holds this frame, and so the iterator.

    return type(kind.__name__, (kind,), {"__next__": first_element})
