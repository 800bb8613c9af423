"""Choose a backend by name, and find the code that makes its arrays."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.core.collate import ArraySpec

BACKENDS = ("jax", "torch", "tensorflow", "numpy")
Wrap = Callable[[Any, ArraySpec], Any]


class Slot(NamedTuple):
    """One dense array of a flattened batch."""

    name: str
    """Its place in the batch, such as `batch[0]['image']`."""
    dtype: np.dtype[Any]
    leaf: int
    """Which leaf of the batch it belongs to. Ragged and sparse leaves have several slots."""
    is_component: bool = False


class Converter(Protocol):
    """Turns the numeric host arrays of one batch into a framework's arrays."""

    def stage(self, arrays: list[NDArray[Any]]) -> Any:
        """Start the conversion. This runs ahead of the consumer, in the prefetch thread."""

    def deliver(self, staged: Any) -> Sequence[Any]:
        """Finish it, in the consumer's thread."""


class Placement(Protocol):
    """A backend and where it should put arrays."""

    @property
    def writable(self) -> bool:
        """Whether consumers can write to the host memory that arrays are made from."""

    @property
    def is_global(self) -> bool:
        """Whether a batch is one array over several processes, which must then keep in step."""

    @property
    def wrap(self) -> Wrap | None:
        """Converts each whole leaf, for a framework with strings and ragged tensors of its own."""

    def batch_divisor(self) -> int:
        """What the batch size must be a multiple of."""

    def converter(self, slots: Sequence[Slot], single_batch: bool) -> Converter:
        """A converter for one pass. Called in the consumer's thread, whose settings apply."""


def installed_backends() -> list[str]:
    return [name for name in BACKENDS if importlib.util.find_spec(name) is not None]


def resolve_backend(name: str | None) -> str:
    if name is None:
        import keras

        name = keras.config.backend()
    if name not in BACKENDS:
        raise ValueError(
            f"Unknown backend {name!r}. Choose one of {', '.join(map(repr, BACKENDS))}; "
            "`pip install 'crossfeed[jax]'` or `'crossfeed[torch]'` installs the optional ones."
        )
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"The {name!r} backend is not installed. Run: pip install 'crossfeed[{name}]'"
        ) from error
    return name


def make_placement(
    backend: str, device: Any, spread: Callable[[Any], list[Any]], num_shards: int
) -> Placement:
    """`spread` turns a device, or a tree of them, into one device for each leaf of a batch."""
    if backend == "jax":
        from crossfeed.adapters.backends.jax import JaxPlacement

        return JaxPlacement(spread(device), num_shards)
    if backend == "torch":
        from crossfeed.adapters.backends.torch import TorchPlacement

        return TorchPlacement(device)
    from crossfeed.adapters.backends.numpy import NumpyPlacement

    if device is not None:
        raise ValueError(f"device applies to the 'jax' and 'torch' backends, not to {backend!r}")
    if backend == "tensorflow":
        from crossfeed.adapters.backends.tensorflow import TensorFlowPlacement

        return TensorFlowPlacement()
    return NumpyPlacement()
