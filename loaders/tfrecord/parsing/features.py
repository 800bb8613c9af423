"""Ways to read a bytes feature that tf.io has no spec for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from crossfeed.loaders import arguments
from crossfeed.loaders.tfrecord.stored_format import NUMBERS


@dataclass(frozen=True, init=False)
class RawArray:
    """Each bytes value is an array, as `ndarray.tobytes` gives it: little-endian, in C order.

        load_tfrecord(paths, features={"depth": RawArray("float32", (480, 640))})

    Args:
        dtype: A NumPy or TensorFlow dtype.
        shape: The first size may be None, for arrays of differing lengths.
    """

    dtype: str
    shape: tuple[int | None, ...]

    def __init__(self, dtype: DTypeLike, shape: Sequence[int | None]) -> None:
        given = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
        if dtype is None or given.name not in NUMBERS or given.byteorder == ">":
            raise ValueError(f"dtype must be a little-endian number type or bool, got {dtype!r}")
        varies = isinstance(shape, Sequence) and len(shape) > 0 and shape[0] is None
        sizes = arguments.integers("shape", shape[1:] if varies else shape, int(varies))
        object.__setattr__(self, "dtype", given.name)
        object.__setattr__(self, "shape", (None, *sizes) if varies else sizes)


@dataclass(frozen=True)
class EncodedImage:
    """Each bytes value is a JPEG or PNG file, to decode as (height, width, channels).

    Args:
        size: The height and width that all images have; nothing is resized. Without it they may
            differ, and batches are ragged.
        channels: 3 for RGB or 1 for grey. Images are converted as needed. "index" gives the one
            number that each pixel stores, such as the class in a mask with a palette.
        dtype: "uint16" for 16-bit PNG files.
    """

    size: tuple[int, int] | None = None
    channels: Literal[1, 3, "index"] = 3
    dtype: Literal["uint8", "uint16"] = "uint8"

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", arguments.integer_pair("size", self.size, 1))
        if self.channels != "index":
            arguments.choice(
                "channels", arguments.integer("channels", self.channels), (1, 3, "index")
            )
        arguments.choice("dtype", self.dtype, ("uint8", "uint16"))

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (*(self.size or (None, None)), 3 if self.channels == 3 else 1)
