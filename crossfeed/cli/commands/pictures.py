"""Turn arrays into pictures, and lay pictures out as a labelled grid."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from crossfeed.errors import printable

_MAX_FRAMES = 8
_SMALLEST_SIDE = 4
_TILE, _SMALL_TILE, _GAP, _TEXT_HEIGHT = 160, 112, 10, 20
_GRID_WIDTH = 1100
_PAPER, _INK, _FRAME, _NOT_FINITE = (255, 255, 255), (30, 30, 30), (190, 190, 190), (255, 0, 255)
_BEHIND_ALPHA = 0.5
_LARGEST_CLASS_ID = 63  # Below this, uint8 is more likely a mask than a dark picture.


class Tile(NamedTuple):
    frames: NDArray[Any]  # (frames, height, width, channels).
    label: str


def arrangement(shape: Sequence[int | None]) -> str | None:
    """Guesses the axes, as letters for Time, Height, Width and Channel. None means no picture."""
    sizes = [math.inf if size is None else size for size in shape if size != 1]
    if len(sizes) == 2:
        letters = "HW"
    elif len(sizes) == 3 and sizes[2] <= 4:
        letters = "HWC" if sizes[2] > 2 else "HWT"
    elif len(sizes) == 3 and sizes[0] == 3:
        letters = "CHW"
    elif len(sizes) == 3:  # A square with many channels is shown channel by channel.
        letters = "HWT" if sizes[0] == sizes[1] > sizes[2] else "THW"
    elif len(sizes) == 4 and (sizes[3] in (3, 4) or sizes[1] == 3 or sizes[0] == 3):
        letters = "THWC" if sizes[3] in (3, 4) else "TCHW" if sizes[1] == 3 else "CTHW"
    else:
        return None
    sides = [size for size, letter in zip(sizes, letters, strict=True) if letter in "HW"]
    return letters if min(sides) >= _SMALLEST_SIDE else None


def as_frames(sample: NDArray[Any]) -> tuple[NDArray[Any], str] | None:
    """Returns (frames, height, width, channels), and a remark if some frames were left out."""
    letters = arrangement(sample.shape)
    if letters is None:
        return None
    missing = "".join(letter for letter in "TC" if letter not in letters)
    values = sample.squeeze()[(..., *[None] * len(missing))]
    frames = values.transpose([(letters + missing).index(letter) for letter in "THWC"])
    if len(frames) <= _MAX_FRAMES:
        return frames, ""
    chosen = np.linspace(0, len(frames) - 1, _MAX_FRAMES).round().astype(int)
    noun = "channels" if letters == "HWT" else "frames"
    return frames[chosen], f"{_MAX_FRAMES} of {len(frames)} {noun}"


def folded(row: NDArray[Any]) -> NDArray[Any]:
    """Wraps a row of values into a square, as text is wrapped, and fills that up with zeros."""
    side = max(_SMALLEST_SIDE, math.ceil(math.sqrt(len(row))))
    return np.pad(row, (0, side**2 - len(row))).reshape(side, side)


def grid(tiles: Sequence[Tile], title: str) -> Image.Image:
    values = [_real(tile.frames) for tile in tiles]
    low, high = _range(values)
    remarks = ["magnitude"] * any(np.iscomplexobj(tile.frames) for tile in tiles)
    remarks += [f"black {low:.4g}, white {high:.4g}"]
    remarks += ["magenta not finite"] * any(not np.isfinite(each).all() for each in values)
    side = _TILE if max(map(len, values)) == 1 else _SMALL_TILE
    strips = [_strip(frames, low, high, side) for frames in values]

    font = ImageFont.load_default(13)
    width = max(side, *(strip.width for strip in strips)) + _GAP
    height = max(strip.height for strip in strips) + _TEXT_HEIGHT + _GAP
    columns = max(1, min(math.ceil(math.sqrt(len(tiles))), _GRID_WIDTH // width))
    if len(tiles) > 36:
        columns = max(columns, math.ceil(math.sqrt(len(tiles) * height / width)))
    top = 2 * _TEXT_HEIGHT + _GAP
    size = max(columns * width + _GAP, 420), top + -(-len(tiles) // columns) * height
    page = Image.new("RGB", size, _PAPER)
    pen = ImageDraw.Draw(page)
    for line, text in enumerate([title, "; ".join(remarks)]):
        place = _GAP, _GAP // 2 + line * (_TEXT_HEIGHT - 2)
        pen.text(place, _fitted(text, font, size[0] - 2 * _GAP), _INK, font)
    for number, (tile, strip) in enumerate(zip(tiles, strips, strict=True)):
        x, y = _GAP + number % columns * width, top + number // columns * height
        page.paste(strip, (x, y))
        pen.rectangle((x - 1, y - 1, x + strip.width, y + strip.height), outline=_FRAME)
        pen.text((x, y + strip.height + 3), _fitted(tile.label, font, width - _GAP), _INK, font)
    return page


def _real(frames: NDArray[Any]) -> NDArray[Any]:
    if frames.dtype == np.uint8:
        return frames
    return np.asarray(np.abs(frames) if np.iscomplexobj(frames) else frames, np.float64)


def _range(values: Sequence[NDArray[Any]]) -> tuple[float, float]:
    """Returns the values of black and white, which all tiles share so that they compare."""
    finite = [some for each in values if (some := each[np.isfinite(each)]).size]
    low = min((float(each.min()) for each in finite), default=0.0)
    high = max((float(each.max()) for each in finite), default=1.0)
    if values[0].dtype == np.uint8 and high > _LARGEST_CLASS_ID:
        return 0, 255
    return (low, high) if low < high else (min(low, 0), max(high, 0) or 1)


def _strip(frames: NDArray[Any], low: float, high: float, side: int) -> Image.Image:
    height, width = frames.shape[1:3]
    scale = side / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    resampling = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BOX
    strip = Image.new("RGB", (len(frames) * (size[0] + 2) - 2, size[1]), _PAPER)
    for number, frame in enumerate(frames):
        picture = Image.fromarray(_rgb(frame, low, high)).resize(size, resampling)
        strip.paste(picture, (number * (size[0] + 2), 0))
    return strip


def _rgb(frame: NDArray[Any], low: float, high: float) -> NDArray[np.uint8]:
    is_finite = np.isfinite(frame)
    # In halves, since the width of the range may be more than a float holds.
    shades = (np.where(is_finite, frame, low) / 2 - low / 2) / (high / 2 - low / 2)
    if shades.shape[-1] == 4:
        alpha = shades[..., 3:]
        shades = shades[..., :3] * alpha + _BEHIND_ALPHA * (1 - alpha)
    pixels = np.broadcast_to((shades * 255).round(), (*frame.shape[:2], 3))
    return np.where(is_finite.all(-1, keepdims=True), pixels, _NOT_FINITE).astype(np.uint8)


def _fitted(text: str, font: Any, width: int) -> str:
    """Cuts the text to the width, and escapes what is not ASCII, which Pillow's font lacks."""
    text = printable(text[:300]).encode("ascii", "backslashreplace").decode()
    if font.getlength(text) <= width:
        return text
    while text and font.getlength(text + "...") > width:
        text = text[:-1]
    return text + "..."
