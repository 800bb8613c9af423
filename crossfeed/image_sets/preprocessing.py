"""Standardising and whitening as one invertible function, and how it is fitted and kept."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.zca.arrays import Constants, operations_for
from crossfeed.zca.transform import ZCA, Array

_STATISTICS, _WHITENING = "statistics.json", "zca.npz"
_MIN_STD = 1e-6  # Resizing leaves a flat colour with about a tenth of this.

Images = NDArray[np.float32]


class Preprocessing:
    """Maps images in [0, 1] to what the datasets yield. It takes the arrays that `ZCA` takes.

    Attributes:
        mean, std: Per channel. They are 0 and 1 where nothing is standardised.
        zca: The whitening that follows, or None.
    """

    def __init__(self, mean: Sequence[float], std: Sequence[float], zca: ZCA | None = None) -> None:
        self.mean, self.std, self.zca = tuple(map(float, mean)), tuple(map(float, std)), zca
        self._constants = Constants()

    def __call__(self, images: Array) -> Array:
        values, mean, std = self._operands(images)
        standard: Array = (values - mean) / std
        return self.zca(standard) if self.zca else standard

    def inverse(self, images: Array) -> Array:
        """Maps preprocessed images back to the scale of [0, 1], without clipping."""
        values, mean, std = self._operands(self.zca.inverse(images) if self.zca else images)
        restored: Array = values * std + mean
        return restored

    def __repr__(self) -> str:
        return f"Preprocessing(mean={self.mean}, std={self.std}, zca={self.zca})"

    def _operands(self, images: Any) -> list[Any]:
        ops = operations_for(images)
        ops.require_trailing((len(self.mean),))
        pair = self.mean, self.std
        return [ops.values, *self._constants.get(ops, "", lambda: [np.array(x) for x in pair])]


def write_preprocessing(folder: Path, preprocessing: Preprocessing) -> None:
    content = [preprocessing.mean, preprocessing.std, preprocessing.zca is not None]
    (folder / _STATISTICS).write_text(json.dumps(content))
    if preprocessing.zca:
        preprocessing.zca.save(folder / _WHITENING)


def read_preprocessing(folder: Path) -> Preprocessing:
    mean, std, whitens = json.loads((folder / _STATISTICS).read_text())
    return Preprocessing(mean, std, ZCA.load(folder / _WHITENING) if whitens else None)


@dataclass(frozen=True)
class Recipe:
    """Holds all that decides a `Preprocessing`, beside the images."""

    statistics: tuple[Sequence[float], Sequence[float]] | None
    """The channels' means and deviations, or None to compute them."""
    whitening: dict[str, Any] | None = None
    """The options of `ZCA.fit`."""

    @classmethod
    def identity(cls, channels: int) -> Self:
        return cls(((0.0,) * channels, (1.0,) * channels))

    def fit(self, passes: Callable[[], Iterable[Images]], memory_bytes: int) -> Preprocessing:
        standard = Preprocessing(*(self.statistics or channel_statistics(passes())))
        if self.whitening is None:
            return standard
        zca = ZCA.fit(map(standard, passes()), **self.whitening, memory_bytes=memory_bytes)
        return Preprocessing(standard.mean, standard.std, zca)


def channel_statistics(batches: Iterable[Images]) -> tuple[list[float], list[float]]:
    """Returns each channel's mean and deviation, merging the batches' own moments in one pass."""
    count, mean, scatter = 0, np.zeros(1), np.zeros(1)
    for batch in batches:
        values = np.array(batch.reshape(-1, batch.shape[-1]).T, np.float64, order="C")
        added, shift = values.shape[1], values.mean(axis=1) - mean
        scatter = scatter + values.var(axis=1) * added + shift**2 * count * added / (count + added)
        count += added
        mean = mean + shift * added / count
    std = [math.sqrt(each / count) for each in scatter]
    if min(std) < _MIN_STD:
        raise DataError(
            f"Channel {std.index(min(std))} has one value in all training images, so it cannot be "
            "standardised. Pass preprocess=None, or channels=1."
        )
    return mean.tolist(), std
