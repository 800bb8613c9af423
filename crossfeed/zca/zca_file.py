"""The .npz format of a fitted `ZCA`: plain arrays, and no pickle."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError, printable
from crossfeed.loaders.files.atomic_write import atomic_write
from crossfeed.zca.blocks import BlockLayout

VERSION = 1
_VERSION_KEY = "crossfeed_zca_version"
_UNREADABLE = (
    *(EOFError, KeyError, MemoryError, OSError, RuntimeError, TypeError, ValueError),
    *(zipfile.BadZipFile, zlib.error),
)


class Fitted(NamedTuple):
    layout: BlockLayout
    regularization: float
    num_images: int
    mean: NDArray[np.float64]
    directions: NDArray[Any]
    """(transforms, k, d): orthonormal rows. Whatever they do not span passes unscaled."""
    variances: NDArray[np.float64]
    """(transforms, k), with the regularisation."""


def write(path: Path, fitted: Fitted) -> None:
    arrays: dict[str, Any] = {
        _VERSION_KEY: VERSION,
        "block_size": fitted.layout.block_size or 0,
        "checkerboard": fitted.layout.checkerboard,
        "shared_block": fitted.layout.shared,
        **{name: getattr(fitted, name) for name in Fitted._fields[1:]},
    }
    with atomic_write(path) as draft, draft.open("xb") as file:
        np.savez(file, **arrays)


def read(path: Path) -> Fitted:
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                if (version := int(arrays[_VERSION_KEY])) != VERSION:
                    raise DataError(
                        f"{str(path)!r} has version {version} of the ZCA format, and this release "
                        f"reads version {VERSION}. Upgrade crossfeed, or fit again."
                    )
                return _checked(arrays)
        except _UNREADABLE as error:
            raise DataError(
                f"{str(path)!r} is damaged, or was not written by ZCA.save: {printable(error)}. "
                "Copy it again, or fit again."
            ) from error


def _checked(arrays: Any) -> Fitted:
    mean, directions, variances = (arrays[name] for name in ("mean", "directions", "variances"))
    blocks = bool(arrays["checkerboard"]), bool(arrays["shared_block"])
    layout = BlockLayout(mean.shape, int(arrays["block_size"]) or None, *blocks)
    count, regularization = int(arrays["num_images"]), float(arrays["regularization"])
    shape = layout.transforms, min(count, layout.dimension), layout.dimension
    if directions.shape != shape or variances.shape != shape[:2]:
        raise ValueError("the shapes of its arrays disagree")
    for array in (mean, directions, variances):
        if array.dtype.kind != "f" or not math.isfinite(array.sum()):
            raise ValueError("it holds values that are not finite numbers")
    if variances.min() <= 0:
        raise ValueError("it holds a variance that is not positive")
    return Fitted(layout, regularization, count, mean, directions, variances)
