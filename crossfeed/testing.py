"""Checks for users' own test suites."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import optree
import tensorflow as tf
from numpy.typing import NDArray

from crossfeed.adapters.backends.placement import installed_backends
from crossfeed.adapters.loader import Loader
from crossfeed.loaders import arguments
from crossfeed.loaders.tfdata import lineage
from crossfeed.loaders.tfdata.values import to_host

__all__ = ["assert_parity", "to_numpy"]

_MISSING = object()


def assert_parity(
    pipeline: tf.data.Dataset | Callable[[], tf.data.Dataset],
    *,
    backends: Sequence[str] | None = None,
    epochs: int = 2,
    max_batches: int | None = None,
) -> None:
    """Checks that every backend gets the same structure, dtypes and values as NumPy does.

        assert_parity(lambda: load_hdf5("scans/", "image", batch_size=8, shuffle=True, seed=0))

    Values must be equal exactly. The one difference allowed is JAX's 32-bit types without x64.

    Args:
        pipeline: A dataset, or a function that builds one. The function is called once for each
            backend and once for the reference, which also catches a missing seed.
        backends: By default, all that are installed.
        epochs: How many passes to compare.
        max_batches: Compare only this many of each pass. An infinite pipeline needs it.

    Raises:
        AssertionError: Naming the backend, and the first epoch, batch and leaf that differ.
    """
    arguments.integer("epochs", epochs, 1)
    arguments.optional_integer("max_batches", max_batches, 1)
    names = installed_backends() if backends is None else list(backends)
    if not names or isinstance(backends, str):
        raise ValueError(f"backends must be a list of at least one name, got {backends!r}")
    if callable(pipeline):
        reference, *others = [Loader(pipeline(), name) for name in ["numpy", *names]]
    else:
        # The loaders share the dataset's epoch counter, so none may run ahead of its turn.
        reference, *others = [Loader(pipeline, name, prefetch=0) for name in ["numpy", *names]]
        if any(map(lineage.reshuffles, lineage.ancestors(pipeline, lineage.inputs))):
            raise ValueError(
                "tf.data's own shuffle gives each backend another order of one dataset. "
                "Pass a function that builds the pipeline."
            )
    if max_batches is None and reference.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("The pipeline is infinite, so max_batches is needed.")

    for epoch in range(epochs):
        passes = [_batches(loader, epoch, max_batches) for loader in (reference, *others)]
        rows = itertools.zip_longest(*passes, fillvalue=_MISSING)
        number = -1
        try:
            for number, (expected, *batches) in enumerate(rows):
                for name, batch in zip(names, batches, strict=True):
                    if difference := _difference(expected, batch, name):
                        place = f"epoch {epoch}, batch {number}"
                        raise AssertionError(f"{name} differs from numpy in {place}: {difference}")
        finally:
            for loader in (reference, *others):
                loader.close()
        if number < 0:
            raise AssertionError("The pipeline yields no batches, so nothing was compared.")


def to_numpy(batch: Any) -> Any:
    """Converts any backend's batch to NumPy arrays, with `Ragged` and `Sparse` where they apply."""
    return tf.nest.map_structure(_leaf_to_numpy, batch)


def _leaf_to_numpy(leaf: Any) -> Any:
    if leaf is None or isinstance(leaf, bytes):
        return leaf
    if tf.is_tensor(leaf):
        return to_host(leaf)
    if type(leaf).__module__.startswith("torch"):
        dtype = np.dtype(str(leaf.dtype).removeprefix("torch."))
        # `.numpy()` refuses the types that NumPy lacks, all of which are narrow floats.
        return np.asarray((leaf.float() if dtype.isbuiltin == 2 else leaf).numpy(force=True), dtype)
    return np.asarray(leaf)


def _batches(loader: Loader, epoch: int, max_batches: int | None) -> Iterator[Any]:
    loader.set_epoch(epoch)
    return map(to_numpy, itertools.islice(loader, max_batches))


def _difference(expected: Any, actual: Any, backend: str) -> str | None:
    if expected is _MISSING or actual is _MISSING:
        if expected is actual:
            return None
        return "it has more batches" if expected is _MISSING else "it has no more batches"
    accessors, wanted, structure = optree.tree_flatten_with_accessor(expected)
    leaves, actual_structure = optree.tree_flatten(actual)
    if structure != actual_structure:
        return f"its structure is {actual_structure}, not {structure}"
    for accessor, want, leaf in zip(accessors, wanted, leaves, strict=True):
        if problem := _leaf_difference(_as_array(want), _as_array(leaf), backend):
            return f"{accessor.codify('batch')} {problem}"
    return None


def _as_array(leaf: Any) -> NDArray[Any]:
    return np.array(leaf, object) if isinstance(leaf, bytes) else np.asarray(leaf)


def _leaf_difference(want: NDArray[Any], leaf: NDArray[Any], backend: str) -> str | None:
    if backend == "jax" and want.dtype != object:
        import jax

        want = want.astype(jax.dtypes.canonicalize_dtype(want.dtype))
    if leaf.dtype != want.dtype:
        return f"is {leaf.dtype}, not {want.dtype}"
    if leaf.shape != want.shape:
        return f"has shape {leaf.shape}, not {want.shape}"
    unequal = np.asarray((leaf != want) & ((leaf == leaf) | (want == want)))  # NaN equals NaN.
    if not unequal.any():
        return None
    first = tuple(map(int, np.unravel_index(unequal.argmax(), unequal.shape)))
    return f"is {leaf[first]} at {list(first)}, not {want[first]} ({unequal.sum()} values differ)"
