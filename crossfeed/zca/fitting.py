"""Compute the mean and the covariance's eigenvectors in one pass over the images."""

import math
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.zca.arrays import Operations
from crossfeed.zca.blocks import BlockLayout

# Images are regrouped into chunks, so that the caller's batch size changes neither the result
# nor the speed.
_CHUNK_IMAGES, _CHUNK_BYTES = 2048, 2**27
# From here on the diagonal term dwarfs float32's rounding, and float32 is twice as fast.
_MIN_FLOAT32_REGULARIZATION = 0.01
_NUMPY = Operations(0.0)


class Fitting:
    """Accumulates the batches that are passed to `add`. Its `result` can be taken only once."""

    def __init__(self, layout: BlockLayout, regularization: float) -> None:
        self._layout, self._regularization = layout, regularization
        self._float32_suffices = regularization >= _MIN_FLOAT32_REGULARIZATION
        features = math.prod(layout.image_shape)
        self._capacity = max(1, min(_CHUNK_IMAGES, _CHUNK_BYTES // (8 * features)))
        self._chunk = np.empty((self._capacity + 1, *layout.image_shape))  # See `_centred_rows`.
        self._filled = 0
        self._scatter: dict[int, NDArray[np.float64]] = {}
        self.count = 0
        # Everything is measured from the first image, so what never varies is exactly zero.
        self._origin, self._mean = np.zeros(layout.image_shape), np.zeros(layout.image_shape)

    @property
    def mean(self) -> NDArray[np.float64]:
        return self._origin + self._mean

    def add(self, batch: NDArray[Any]) -> None:
        if batch.shape[1:] != self._layout.image_shape:
            raise DataError(
                f"After images of shape {self._layout.image_shape} came a batch of shape "
                f"{batch.shape}. Resize the images to one shape, and batch them."
            )
        if batch.dtype.type is np.float64:
            self._float32_suffices = False
        if len(batch) and not self.count + self._filled:
            self._origin[...] = batch[0]
        while len(batch):
            if self._filled == self._capacity:
                self._accumulate(self._centred_rows())
            taken = min(len(batch), self._capacity - self._filled)
            with np.errstate(invalid="ignore"):
                np.subtract(batch[:taken], self._origin, out=self._chunk[self._filled :][:taken])
            self._filled += taken
            batch = batch[taken:]

    def result(self) -> tuple[NDArray[Any], NDArray[np.float64]]:
        """Return each transform's directions, as rows, and their regularised variances."""
        if self.count + self._filled < 2:
            raise DataError(f"ZCA needs at least 2 images, got {self.count + self._filled}.")
        rows = self._centred_rows()
        if not self._scatter and 4 * rows.shape[1] <= self._layout.dimension:
            spectra = (_spectrum_of_rows(each) for each in rows)
        else:
            self._accumulate(rows)
            spectra = (self._spectrum(block) for block in range(len(rows)))
        directions, variances = zip(*(self._regularized(*each) for each in spectra), strict=True)
        return np.stack(directions), np.stack(variances)

    @property
    def _dtype(self) -> type[np.floating[Any]]:
        # With fewer images than dimensions, small variances must be told from none.
        enough = self._float32_suffices and self.count >= self._layout.dimension
        return np.float32 if enough else np.float64

    def _centred_rows(self) -> NDArray[Any]:
        """Return rows whose outer products are what the chunk adds to the scatter matrix.

        Each chunk is centred on its own mean, so no large numbers are ever squared. One more row
        accounts for the distance between that mean and the earlier one (Chan, Golub and LeVeque).
        """
        filled, earlier = self._filled, self.count
        images = self._chunk[:filled]
        with np.errstate(invalid="ignore", over="ignore"):
            mean = images.mean(axis=0)
        if not np.isfinite(mean).all():
            first = np.isfinite(images).reshape(filled, -1).all(axis=1).argmin()
            raise DataError(f"Image {earlier + first} holds NaN or infinity. Remove or mend it.")
        self.count, self._filled = earlier + filled, 0
        images -= mean
        self._chunk[filled] = (mean - self._mean) * math.sqrt(earlier * filled / self.count)
        self._mean += (mean - self._mean) * (filled / self.count)
        rows: NDArray[Any] = self._layout.split(_NUMPY, self._chunk[: filled + 1])
        return rows

    def _accumulate(self, rows: NDArray[Any]) -> None:
        for block, of_block in enumerate(rows):
            with np.errstate(over="ignore", invalid="ignore"):
                product = _lower_scatter(of_block.astype(self._dtype, copy=False))
            if not 1e-20 < np.trace(product, dtype=np.float64) < 1e30:  # Past float32's range.
                product = _lower_scatter(of_block)
            if block in self._scatter:
                self._scatter[block] += product
            else:
                self._scatter[block] = product.astype(np.float64, copy=False)

    def _spectrum(self, block: int) -> tuple[NDArray[Any], NDArray[Any], float]:
        scatter = self._scatter.pop(block)
        trace = float(np.trace(scatter))
        _check_trace(trace)
        scatter /= trace
        scatter = scatter.astype(self._dtype, copy=False)
        values, vectors = scipy.linalg.eigh(
            scatter, lower=True, driver="evd", overwrite_a=True, check_finite=False
        )
        return vectors.T[::-1], np.maximum(values[::-1].astype(np.float64), 0) * trace, trace

    def _regularized(
        self, directions: NDArray[Any], scatters: NDArray[Any], trace: float
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        layout = self._layout
        kept = min(self.count, layout.dimension)
        directions = np.ascontiguousarray(directions[:kept])
        variances = scatters[:kept] + self._regularization * trace / layout.dimension
        noise = variances[0] * layout.dimension * np.finfo(np.float64).eps
        if variances[-1] <= noise:
            raise DataError(
                f"The covariance of these {self.count} images is singular in {layout.dimension} "
                f"dimensions, and regularization={self._regularization} does not lift it. "
                "Pass a larger one, such as 0.1."
            )
        if kept < layout.dimension:
            _settle_ties(directions, int((scatters[:kept] > noise).sum()))
        return directions, variances / (self.count * layout.count / layout.transforms)


def _lower_scatter(rows: NDArray[Any]) -> NDArray[Any]:
    """Compute only the lower triangle of `rows.T @ rows`, in LAPACK's order, to save time."""
    product: NDArray[Any] = scipy.linalg.get_blas_funcs("syrk", [rows])(1.0, rows.T, lower=True)
    return product


def _spectrum_of_rows(rows: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], float]:
    """Find the spectrum from the rows themselves, which is far quicker when they are few."""
    trace = float(np.vdot(rows, rows))
    _check_trace(trace)
    _, singular_values, directions = np.linalg.svd(rows, full_matrices=False)
    return directions, singular_values**2, trace


def _check_trace(trace: float) -> None:
    if trace == 0:
        raise DataError(
            "The images, or one block of them, are all the same, so their covariance is singular "
            "at any regularization. Use other images, a larger block_size, or shared_block=True."
        )
    if not math.isfinite(trace):
        raise DataError("The images' variance overflows float64. Scale them down.")


def _settle_ties(directions: NDArray[Any], rank: int) -> None:
    """Replace the directions past `rank`, in which the images do not vary, by repeatable ones.

    n centred images span at most n - 1 directions, so the n-th largest is a tie among all the
    others. Left to LAPACK, rounding would break it, and new images would differ between machines.
    """
    spanned = directions[:rank]
    fixed = np.random.RandomState(0).standard_normal(directions[rank:].shape)
    if len(fixed):
        directions[rank:] = np.linalg.qr((fixed - fixed @ spanned.T @ spanned).T)[0].T
