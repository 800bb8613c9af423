"""Keep a dataset's elements in memory, or on disk under a name that follows from the pipeline."""

import contextlib
import errno
import itertools
import os
import shutil
import threading
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from crossfeed.errors import DataError, DataWarning, listing
from crossfeed.loaders import arguments
from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.core.fingerprint import digest
from crossfeed.loaders.progress import progress_bar
from crossfeed.loaders.steps import base
from crossfeed.loaders.steps.caching import cache_store
from crossfeed.loaders.steps.caching.identity import PipelineIdentity
from crossfeed.loaders.tfdata import annotations, exceptions, lineage
from crossfeed.loaders.tfdata.analysis import history
from crossfeed.loaders.tfdata.analysis.batching import stated_batching
from crossfeed.loaders.tfdata.cancellation import ending_checked
from crossfeed.loaders.tfdata.epoch_variable import (
    EpochBinding,
    find_epoch_variables,
    plain_function,
    unshared_variable,
)
from crossfeed.loaders.tfdata.length import posing_as, with_length
from crossfeed.loaders.tfdata.python_call import call_python
from crossfeed.loaders.tfdata.raw_ops import flat_map_directly

_READ, _WRITE, _BYPASS = range(3)
_ELEMENTS_PER_UPDATE = 32
_FINISH_SECONDS = 30.0
_MAX_ELEMENTS = 10**7 - 1  # `Dataset.cache` fails before it asks for the end of 10 million.
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_FROZEN = {
    "order": "reshuffles, and a cache would repeat one order. Shuffle after the cache",
    "values": "draws random values, and a cache would repeat one draw. Augment after the cache",
}


@base.step
def cache(
    ds: tf.data.Dataset,
    directory: cache_store.Directory | None = None,
    *,
    key: str | None = None,
    fill: bool = False,
    freeze: bool = False,
) -> tf.data.Dataset:
    """Computes the elements once, and replays them in later passes.

    On disk, later runs find the cache again as long as the pipeline, its constants and its files
    are the same when this step is built. Any other pipeline gets a cache of its own.

        ds = cache(load_hdf5("scans/", "image").map(denoise), "~/caches", fill=True)

    Args:
        directory: A local folder, which many caches and processes can share. None means memory.
        key: Stands for what cannot be derived, such as a `py_function` or a generator. Change it
            whenever that changes.
        fill: Fill now, with a progress bar. Otherwise the first complete pass fills the cache.
        freeze: Accept input that is shuffled or augmented, and fill now from its first epoch.
    """
    folder = None if directory is None else cache_store.checked_folder(directory)
    if not (key is None or (isinstance(key, str) and key)):
        raise TypeError(f"key must be a string that is not empty, got {key!r}")
    fill, freeze = arguments.flag("fill", fill), arguments.flag("freeze", freeze)
    if history.is_endless(ds):
        raise ValueError("The pipeline is endless, so its cache would be too. Repeat after it.")
    if varying := history.variations(ds):
        if not freeze:
            raise ValueError(f"The pipeline {_FROZEN[max(varying)]}, or pass freeze=True.")
        fill = True

    if folder is None:
        cached = ending_checked(ds).cache()
        if fill:
            _read_through(cached)
    else:
        cached = _DiskCache(ds, folder, key).dataset(fill)
    if batching := stated_batching(ds):
        lineage.annotate(cached, batching)
    return lineage.annotate(cached, annotations.Frozen())


def stored_elements(prefix: bytes, spec: Any, length: int) -> tf.data.Dataset:
    """Reads a complete cache. TensorFlow wants a source to fall back on, and gets one that fails.

    That source also gives the cache its length, which `unique` hides if it is not known.
    """
    numbers = tf.data.Dataset.range(length) if length >= 0 else tf.data.Dataset.range(1).unique()
    return posing_as(spec, numbers).cache(prefix)


class _DiskCache:
    def __init__(self, ds: tf.data.Dataset, folder: Path, key: str | None) -> None:
        self._ds, self._key, self._length = ds, key, int(ds.cardinality())
        if self._length > _MAX_ELEMENTS:
            raise ValueError(
                f"A cache on disk holds at most {_MAX_ELEMENTS:,} elements, and the pipeline has "
                f"{self._length:,}. Batch before the cache, and unbatch after it."
            )
        self._identity = identity = PipelineIdentity(ds)
        if identity.unknown and key is None:
            reasons = listing(list(dict.fromkeys(identity.unknown)), "; it ")
            raise ValueError(
                f"The pipeline {reasons}. A cache could therefore go stale unnoticed. Pass a key, "
                "such as 'v1', and change it whenever that part or its data changes."
            )
        name = digest(str(cache_store.FORMAT_VERSION), identity.digest, key or "")
        self._entry = cache_store.CacheFolder(folder, f"crossfeed-{name[:32]}")

    def dataset(self, fill: bool) -> tf.data.Dataset:
        if fill and not self._entry.info():
            self._fill_now()
        prefix = cache_store.prefix_in(self._entry.path)
        cached = stored_elements(prefix, self._ds.element_spec, self._length)
        if not (fill or self._entry.info()):
            cached = with_length(self._filling_as_read(cached), self._length)
        cached = cached.with_options(self._ds.options())
        name, source = self._entry.name, self._ds
        lineage.annotate(cached, annotations.Captured(source))
        return lineage.annotate(cached, annotations.StepIdentity(None, lambda: name))

    def _fill_now(self) -> None:
        with self._entry.staging("now") as partial:
            if partial is None or self._entry.info():  # Filled while this process waited.
                return
            self._check_room(partial)
            try:
                _read_through(self._ds.cache(cache_store.prefix_in(partial)))
            except tf.errors.OpError as error:
                if self._entry.name not in error.message:
                    raise
                causes = (code for code in _NO_ROOM if os.strerror(code) in error.message)
                raise OSError(
                    next(causes, errno.EIO),
                    f"The cache cannot be written. Free some space, or choose another directory "
                    f"than {str(self._entry.folder)!r}",
                ) from error
            if not self._identity.files_are_unchanged():
                raise DataError(
                    f"One of {listing(self._identity.file_names)} changed while the cache was "
                    "being filled. Build the pipeline again."
                )
            self._publish(partial)

    def _filling_as_read(self, stored: tf.data.Dataset) -> tf.data.Dataset:
        """Lets each pass read the cache, fill it, or read the source while another fills it.

        `Dataset.from_generator` could follow a pass, but it makes the whole process slower at
        allocating large arrays.
        """
        ds, failures = self._ds, _Failures()
        watched = failures.counted_in(ds)
        fills: dict[int, tuple[Path, contextlib.ExitStack]] = {}
        numbers = itertools.count()
        released = threading.Condition()

        def begin(_: Any) -> list[Any]:
            pass_id = BufferPool(spare=0).empty((1,), np.dtype(np.int64))
            pass_id[0] = number = next(numbers)
            if self._entry.info():
                return [np.int32(_READ), b"", pass_id]
            if (claim := self._claim()) is None:
                return [np.int32(_BYPASS), b"", pass_id]
            fills[number] = claim
            # TensorFlow adopts an aligned array, and drops it some time after the iterator.
            weakref.finalize(pass_id, release, number)
            failures.reset()
            return [np.int32(_WRITE), cache_store.prefix_in(claim[0]), pass_id]

        def release(number: int) -> None:
            if claim := fills.pop(number, None):
                claim[1].close()
            with released:
                released.notify_all()

        def finish(pass_id: Any) -> Any:
            claim = fills.get(number := int(pass_id[0]))
            if claim and not failures.any() and self._name_still_holds():
                with self._costing_speed_only():
                    self._publish(claim[0])
            release(number)
            return np.False_

        def await_finish(pass_id: Any) -> Any:
            with released:
                released.wait_for(lambda: int(pass_id[0]) not in fills, _FINISH_SECONDS)
            return np.int64(0)

        @plain_function
        def after_finish(pass_id: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(call_python(await_finish, [pass_id], [tf.int64])[0], [])

        @plain_function
        def finished(pass_id: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(call_python(finish, [pass_id], [tf.bool])[0], [])

        def elements(zero: tf.Tensor) -> tf.data.Dataset:
            # After any call into Python, TensorFlow lets go of the pass ids of dropped passes.
            settled = call_python(np.copy, [zero], [tf.int64])
            mode, prefix, pass_id = call_python(begin, settled, [tf.int32, tf.string, tf.int64])

            def filling() -> tf.data.Dataset:
                end = tf.data.Dataset.from_tensors(pass_id).filter(finished)
                written = watched.cache(tf.ensure_shape(prefix, []))
                ahead = written.concatenate(posing_as(ds.element_spec, end)).prefetch(1)
                if self._length < 1:
                    return ahead
                # A consumer may take `len` elements and leave, so the last waits for the end.
                last = tf.data.Dataset.from_tensors(pass_id).map(
                    after_finish, num_parallel_calls=1, use_unbounded_threadpool=True
                )
                gate = tf.data.Dataset.range(self._length - 1).concatenate(last)
                gated = tf.data.Dataset.zip(ahead, gate.concatenate(tf.data.Dataset.range(2**62)))
                return gated.map(plain_function(lambda element, _: element))

            return tf.switch_case(tf.ensure_shape(mode, []), [lambda: stored, filling, lambda: ds])

        return flat_map_directly(tf.data.Dataset.range(1), elements)

    def _name_still_holds(self) -> bool:
        return self._identity.files_are_unchanged() and self._identity.variables_are_unchanged()

    def _claim(self) -> tuple[Path, contextlib.ExitStack] | None:
        """Returns a staging folder and what releases it, if this pass can fill the cache."""
        with self._costing_speed_only(), contextlib.ExitStack() as stack:
            if partial := stack.enter_context(self._entry.staging("pass")):
                self._check_room(partial)
                return partial, stack.pop_all()
        return None

    @contextlib.contextmanager
    def _costing_speed_only(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"Nothing is cached in {str(self._entry.folder)!r}: {error.strerror}"
            warnings.warn(message, DataWarning, stacklevel=1)

    def _check_room(self, partial: Path) -> None:
        needed = max(self._length, 0) * (base.element_bytes(self._ds.element_spec) or 0)
        if needed > (free := shutil.disk_usage(partial).free):
            message = f"The cache needs {needed:,} bytes, and {free:,} are free"
            raise OSError(errno.ENOSPC, message, str(self._entry.folder))

    def _publish(self, partial: Path) -> None:
        spec = repr(self._ds.element_spec)
        self._entry.publish(partial, self._key, spec, self._identity.file_names)


class _Failures:
    """Tells whether a finished pass met an error. TensorFlow would go on, and store a gap."""

    def __init__(self) -> None:
        with tf.init_scope():
            self._unanswered = unshared_variable(0)

    def counted_in(self, ds: tf.data.Dataset) -> tf.data.Dataset:
        @plain_function
        def answer(_: tf.Tensor, element: Any) -> Any:
            self._unanswered.assign_sub(1)
            return element

        ask = plain_function(lambda _: self._unanswered.assign_add(1))
        return tf.data.Dataset.zip(tf.data.Dataset.range(2**62).map(ask), ds).map(answer)

    def reset(self) -> None:
        self._unanswered.assign(-1)  # The request that finds the end gets no answer either.

    def any(self) -> bool:
        return bool(self._unanswered.numpy())


def _read_through(ds: tf.data.Dataset) -> None:
    """Reads one whole pass, as the first epoch. Python sees only a count now and then."""
    for variable, branches in find_epoch_variables(ds).items():
        variable.bind(EpochBinding(0, 0, branches, live=False))
    marks = ds.map(plain_function(lambda *_: True), synchronous=True).batch(_ELEMENTS_PER_UPDATE)
    with progress_bar("Filling the cache", max(int(ds.cardinality()), 0), "element") as bar:
        try:
            for block in marks:
                bar.update(len(block))
        except tf.errors.OpError as error:
            found = exceptions.original(error)
            raise found from found.__cause__
