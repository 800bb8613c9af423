"""Ways to read a bytes feature that tf.io has no spec for."""

from dataclasses import dataclass
from typing import Literal

from crossfeed.loaders import arguments
from crossfeed.loaders.arrays.raw_array import RawArray

__all__ = ["EncodedImage", "RawArray"]


@dataclass(frozen=True)
class EncodedImage:
    """Says that a feature holds JPEG or PNG files, to decode as (height, width, channels).

    Args:
        size: The height and width that all images have; nothing is resized. Without it they may
            differ, and batches are ragged.
        channels: 3 for RGB or 1 for grey. Images are converted as needed. "index" gives the one
            number that each pixel stores, such as the class in a mask with a palette. Of such a
            mask, 1 gives the brightness of the colours, and a warning.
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
