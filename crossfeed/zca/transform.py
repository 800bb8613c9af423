"""ZCA whitening, fitted in one pass and applied to the arrays of any framework."""

import contextlib
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders import arguments
from crossfeed.loaders.progress import progress_bar
from crossfeed.zca import zca_file
from crossfeed.zca.arrays import Constants, on_host, operations_for
from crossfeed.zca.blocks import DEFAULT_MEMORY_BYTES, BlockLayout, check_block_options
from crossfeed.zca.fitting import Fitting

Array = TypeVar("Array")

_UNBATCHED = "The elements are single images, not batches. Batch them, or pass one array."
_SLICE_BYTES = 2**24


class ZCA:
    """Whitens images, and restores them. Get one from `ZCA.fit` or `ZCA.load`.

    Both directions take a NumPy, TensorFlow, JAX or torch array whose last axes are one image, and
    return the same kind: float64 for float64, and otherwise float32. They can be traced and
    differentiated, and keep their precision under autocast and TF32. `image_shape`, `num_images`
    and the settings of `fit` are attributes.

        zca = ZCA.fit(images)
        restored = zca.inverse(zca(images))
    """

    def __init__(self, fitted: zca_file.Fitted) -> None:
        self._fitted = fitted
        self._constants = Constants()

    @classmethod
    def fit(
        cls,
        batches: Any,
        *,
        regularization: float = 0.1,
        block_size: int | None = None,
        checkerboard: bool = False,
        shared_block: bool = False,
        memory_bytes: int = DEFAULT_MEMORY_BYTES,
    ) -> Self:
        """Fits in one pass, in memory that does not depend on the number of images.

        Args:
            batches: An array of images, or a dataset or other iterable of batches. Of a pair such
                as `(images, labels)` the first part is used, and of a dict its "image".
            regularization: This times the mean variance is added to the covariance's diagonal.
            block_size: Whiten tiles of this height and width separately. It must divide both sides
                of the images, whose channels come last.
            checkerboard: The blocks are the sub-images taken at a stride of side / block_size.
            shared_block: Average the blocks' covariances, and use one transform for all. The number
                of images, and not of blocks, still bounds its rank.
            memory_bytes: Images that would need more are refused at the first batch. t transforms
                of dimension d count as 8 d² (3t + 2) bytes, so the default of 8 GiB admits whole
                images of 64 × 64 × 3.

        Raises:
            ValueError: If the blocks do not divide the images, or do not fit the memory.
            DataError: For NaN or infinity, differing shapes, or a singular covariance.
        """
        regularization = checked_regularization(regularization)
        check_block_options(block_size, checkerboard, shared_block)
        arguments.integer("memory_bytes", memory_bytes, 1)
        if arguments.is_endless(batches):
            raise ValueError("batches is an endless dataset. Leave out its repeat, or use take.")
        if hasattr(batches, "shape"):
            batches = _slices(batches)
        elif isinstance(batches, tuple) and len({np.ndim(part) for part in batches}) > 1:
            raise TypeError("batches looks like (images, labels). Pass the images alone.")
        elif isinstance(batches, str | bytes | Mapping) or not isinstance(batches, Iterable):
            raise TypeError(f"batches must be an array or yield batches, got {type(batches)}")
        fitting = None
        with progress_bar("Fitting ZCA", _length(batches), "batch") as bar:
            for batch in map(_images_of, batches):
                if fitting is None:
                    if not isinstance(batches, _Slices) and _looks_like_one_image(batch):
                        raise ValueError(_UNBATCHED)
                    size = None if block_size is None else int(block_size)
                    flags = bool(checkerboard), bool(shared_block)
                    layout = BlockLayout(batch.shape[1:], size, *flags)
                    layout.check_fits(memory_bytes)
                    fitting = Fitting(layout, regularization)
                fitting.add(batch)
                bar.update()
            if fitting is None:
                raise DataError("ZCA needs at least 2 images, got 0.")
            bar.set_description("Decomposing the covariance", refresh=False)
            bar.update(0)
            spectrum = fitting.result()
        return cls(zca_file.Fitted(layout, regularization, fitting.count, fitting.mean, *spectrum))

    def __call__(self, images: Array) -> Array:
        """Subtract the mean, and whiten."""
        result: Array = self._apply(images, inverse=False)
        return result

    def inverse(self, images: Array) -> Array:
        """Undoes the whitening, and adds the mean."""
        result: Array = self._apply(images, inverse=True)
        return result

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an .npz file under exactly this name. It appears whole or not at all."""
        zca_file.write(Path(path).expanduser(), self._fitted)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a file that `save` wrote."""
        return cls(zca_file.read(Path(path).expanduser()))

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self._fitted.layout.image_shape

    @property
    def mean(self) -> NDArray[np.float64]:
        """The mean image."""
        return self._fitted.mean.copy()

    @property
    def num_images(self) -> int:
        return self._fitted.num_images

    @property
    def regularization(self) -> float:
        return self._fitted.regularization

    @property
    def block_size(self) -> int | None:
        return self._fitted.layout.block_size

    @property
    def checkerboard(self) -> bool:
        return self._fitted.layout.checkerboard

    @property
    def shared_block(self) -> bool:
        return self._fitted.layout.shared

    def __repr__(self) -> str:
        names = "image_shape num_images regularization block_size checkerboard shared_block"
        return f"ZCA({', '.join(f'{name}={getattr(self, name)}' for name in names.split())})"

    def _apply(self, images: Any, inverse: bool) -> Any:
        layout, ops = self._fitted.layout, operations_for(images)
        if ops.rounds_products:  # TF32 keeps 10 bits of each factor, but float64 is left alone.
            return ops.cast(self._apply(ops.cast(ops.values, "float64"), inverse), "float32")
        ops.require_trailing(layout.image_shape)
        (mean,) = self._constants.get(ops, "mean", lambda: [self._fitted.mean])
        power = 0.5 if inverse else -0.5
        first, *second = self._constants.get(ops, str(power), lambda: self._matrices(power))
        rows = layout.split(ops, ops.values if inverse else ops.values - mean)
        product = ops.matmul(rows, first)
        rows = rows + ops.matmul(product, second[0]) if second else product
        result = ops.like_input(layout.join(ops, rows))
        return result + mean if inverse else result

    def _matrices(self, power: float) -> list[NDArray[Any]]:
        """Return a matrix for each transform, or two thin factors of it less the identity."""
        directions, gains = self._fitted.directions, self._fitted.variances[..., None] ** power
        kept, dimension = directions.shape[1:]
        if 2 * kept < dimension:
            return [directions.transpose(0, 2, 1), (gains - 1) * directions]
        if kept < dimension:
            matrices = directions.transpose(0, 2, 1) @ ((gains - 1) * directions)
            matrices[:, range(dimension), range(dimension)] += 1
            return [matrices]
        roots = np.sqrt(gains).astype(directions.dtype) * directions
        return [np.stack([root.T @ root for root in roots])]


def checked_regularization(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"regularization must be a number, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"regularization must be finite and at least 0, got {value!r}")
    return float(value)


def _slices(images: Any) -> Iterable[Any]:
    """Slice an array, so that one on a device or a disk comes to the host piece by piece."""
    if len(images.shape) < 2:
        raise ValueError(f"Expected an array of images, got shape {tuple(images.shape)}")
    return _Slices(images, max(1, _SLICE_BYTES // max(1, 8 * math.prod(images.shape[1:]))))


class _Slices:
    def __init__(self, images: Any, step: int) -> None:
        self._images, self._starts = images, range(0, images.shape[0], step)

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Any]:
        return (self._images[start : start + self._starts.step] for start in self._starts)


def _looks_like_one_image(batch: NDArray[Any]) -> bool:
    """Tell whether a supposed batch of images 1 or 3 pixels wide is more likely one image."""
    return batch.ndim == 3 and batch.shape[2] in (1, 3) and min(batch.shape[:2]) > 4


def _length(batches: Any) -> int:
    with contextlib.suppress(TypeError):
        return len(batches)
    return 0


def _images_of(batch: Any) -> NDArray[Any]:
    labels: Any = ()
    if isinstance(batch, Mapping):
        if "image" not in batch:
            raise TypeError(f"Batches have {list(batch)} and no 'image'. Map them to their images.")
        batch, labels = batch["image"], [batch.get("label")]
    elif isinstance(batch, tuple | list) and batch:
        # torch's DataLoader turns a pair into a list, but a list may also be one batch of images.
        alike = len(batch) > 1 and len({tuple(getattr(part, "shape", ())) for part in batch}) == 1
        if isinstance(batch, tuple) or (hasattr(batch[0], "shape") and not alike):
            batch, labels = batch[0], batch[1:]
    if labels and (isinstance(labels[0], int | float) or getattr(labels[0], "shape", None) == ()):
        raise ValueError(_UNBATCHED)
    return on_host(batch)
