"""`Patches`: which boxes to cut from each volume."""

import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from crossfeed.loaders import arguments
from crossfeed.loaders.arrays.fields import Field


@dataclass(frozen=True)
class Patches:
    """Cuts the same box from every field, and reads only the chunks that it touches.

    Each sample that there would be without patches is a volume, and volumes may differ in shape.
    A field that lacks the patched axes, such as a diagnosis, comes whole with each patch.

        patches = Patches((64, 64, 64), count=16, foreground=("label", 0.5))
        source = open_hdf5("scans/", ("image", "label"), axis=None, patches=patches)

    Args:
        size: The box, along the last axes of each field. One number is for volumes of one axis, or
            for each of `axes`.
        stride: The distance between the patches of a grid, which covers every voxel and ends flush
            with the edge. Without `stride` and `count`, it is `size`.
        count: Cut this many patches of each volume at random, anew in each epoch.
        foreground: A field and a probability, with which a random patch is centred on a non-zero
            voxel of that field and then moved inside. The field is a `Field`, a name in a dict of
            keys, or a dataset. A volume with no such voxel draws uniformly. A dataset that is not
            in the key takes no `select` from it.
        halo: A margin on each side of the patch. Outside of the volume it is reflected, as in
            `numpy.pad`.
        axes: The axes of the datasets to cut, such as (0, 1, 2) for channels last. If the fields
            differ in their leading axes, count from the end.
        seed: Fixes the random patches, whatever the epoch and the loader's seed, for validation.
    """

    size: Sequence[int] | int
    _: KW_ONLY
    stride: Sequence[int] | int | None = None
    count: int | None = None
    foreground: tuple[str | Field, float] | None = None
    halo: Sequence[int] | int = 0
    axes: Sequence[int] | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        axes = None if self.axes is None else arguments.integers("axes", self.axes)
        is_one = isinstance(self.size, numbers.Integral)
        size = self._for_each("size", self.size, len(axes or (0,)) if is_one else None, 1)
        if not size or (axes is not None and not len(size) == len(axes) == len(set(axes))):
            raise ValueError(f"size needs an entry for each of its distinct axes: {size}, {axes}")
        object.__setattr__(self, "size", size)
        object.__setattr__(self, "_lacks_rank", is_one and axes is None)
        object.__setattr__(self, "axes", axes)
        object.__setattr__(self, "halo", self._for_each("halo", self.halo, len(size), 0))
        if arguments.optional_integer("count", self.count, 1) is None:
            given = size if self.stride is None else self.stride
            stride = self._for_each("stride", given, len(size), 1)
            if any(step > length for step, length in zip(stride, size, strict=True)):
                raise ValueError(
                    f"stride={stride} is past size={size}, and would leave voxels out."
                )
            if self.foreground is not None or self.seed is not None:
                raise ValueError("foreground and seed are for random patches: pass count too.")
            object.__setattr__(self, "stride", stride)
        elif self.stride is not None:
            raise ValueError("Pass stride for a grid or count for random patches, not both.")
        arguments.seed(self.seed)
        if self.foreground is not None:
            object.__setattr__(self, "foreground", _checked_foreground(self.foreground))

    def check_rank(self, rank: int) -> None:
        """Refuses one number as the size for volumes of several axes, as it may mean a cube."""
        if self._lacks_rank and rank > 1:  # type: ignore[attr-defined]
            size: Any = self.size
            raise ValueError(
                f"size={size[0]} could mean several boxes in {rank} axes. Write {size} for the "
                f"last axis, or {size * rank} for all of them."
            )

    @staticmethod
    def _for_each(name: str, given: Any, rank: int | None, minimum: int) -> tuple[int, ...]:
        values = [given] * (rank or 1) if isinstance(given, numbers.Integral) else given
        found = arguments.integers(name, values, minimum)
        if rank is not None and len(found) != rank:
            raise ValueError(f"{name} needs one number, or one for each of size's; got {given!r}")
        if max(found, default=0) >= 2**60:
            raise ValueError(f"{name} must be below 2**60, got {given!r}")
        return found


def _checked_foreground(given: Any) -> tuple[str | Field, float]:
    name, chance = given if isinstance(given, tuple | list) and len(given) == 2 else (None, None)
    if not (isinstance(name, str | Field) and isinstance(chance, numbers.Real)):
        raise TypeError(f"foreground must be a pair such as ('label', 0.5), got {given!r}")
    if not 0 <= float(chance) <= 1:
        raise ValueError(f"The probability of foreground must be from 0 to 1, got {chance!r}")
    return name, float(chance)
