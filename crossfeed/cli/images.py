"""Tell whether byte strings are encoded images, from the first few."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from crossfeed.loaders.arrays.reading.encoded_images import ImageError, decode_image
from crossfeed.loaders.limits import Limits

IMAGES_PROBED = 8
_SIGNATURES = {b"\xff\xd8\xff": "JPEG", b"\x89PNG": "PNG"}


class ImageInfo(NamedTuple):
    format: str
    size: tuple[int, int] | None  # None if the images differ in size.
    channels: int  # 3 for colour, 1 for grey.
    dtype: str


def image_format(data: bytes) -> str | None:
    return next((name for start, name in _SIGNATURES.items() if data.startswith(start)), None)


def probe_images(strings: Iterable[bytes]) -> ImageInfo | None:
    found = []
    for data in itertools.islice(strings, IMAGES_PROBED):
        if (format := image_format(data)) is None:
            return None
        try:
            image = decode_image(data, None, Limits().item_bytes)
        except ImageError:
            return None
        found.append((format, image.shape[:2], image.shape[2], image.dtype.name))
    if len({dtype for *_, dtype in found}) != 1:
        return None
    formats, sizes, channels, dtypes = map(set, zip(*found, strict=True))
    size = sizes.pop() if len(sizes) == 1 else None
    return ImageInfo(
        " and ".join(sorted(formats)), size, 3 if max(channels) > 2 else 1, dtypes.pop()
    )
