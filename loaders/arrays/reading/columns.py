"""Read the entries of `key`. Each entry is a column, which adds leaves to a sample."""

import copy
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import optree
from numpy.typing import NDArray

from crossfeed.errors import DamageError, DataError, DataWarning, callers_level, printable
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.cutting.table import Places
from crossfeed.loaders.arrays.fields import is_number
from crossfeed.loaders.arrays.meanings.terms import FieldTerms
from crossfeed.loaders.arrays.reading.encoded_images import ImageError, decode_image, has_palette
from crossfeed.loaders.arrays.reading.frames import FrameReader
from crossfeed.loaders.core.conversion import Cast, Rescale, Scaling, Standardize, UnfitValueError
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.core.reader import Leaf, LeafValues
from crossfeed.loaders.core.rescaling import FLOAT

TEXT = np.dtype(object)
VARYING_REMEDY = "Pass shapes='pad' or shapes='ragged' to batch them together."

Shape = tuple[int | None, ...]


class Column(Protocol):
    structure: Any
    """A `Leaf`, or a dict of them."""
    sample_bytes: int

    def read(self, places: Places) -> list[LeafValues]:
        """Returns the values of these samples, one entry for each leaf in `optree` order."""


@dataclass(frozen=True)
class _Member:
    """One leaf of a field, and the function that extracts it from values in the stored type."""

    leaf: Leaf
    extract: Callable[[NDArray[Any]], NDArray[Any]]


class FieldColumn:
    """Reads a dataset's numbers, text or variable-length rows, or a compound of those."""

    def __init__(self, frames: FrameReader, terms: FieldTerms | None = None) -> None:
        self.frames, self._terms = frames, terms
        self.sample_bytes = frames.sample_bytes
        wanted = frames.field.dtype
        self._cast = None if wanted is None else Cast(dtypes.native(np.dtype(wanted)))
        dtype = frames.dtype
        if self._cast and dtype.kind in "biufc" and not frames.conversion:
            frames.conversion = self._cast
        if frames.conversion:
            dtype, self._cast = frames.conversion.dtype, None
            self.sample_bytes *= max(1, dtype.itemsize // frames.dtype.itemsize)
        elif self._cast and dtypes.is_text(dtype):
            raise DataError(f"{frames.describe(0)} holds text, so dtype={wanted!r} cannot apply.")
        members = self._members_of(dtype, frames.shape, lambda values: values)
        self._members, tree = optree.tree_flatten(members)
        leaves = [replace(member.leaf, frame_axis=frames.frame_axis) for member in self._members]
        if terms:
            leaves = [replace(leaf, terms=(terms,), codes=terms.codes) for leaf in leaves]
        self.structure = tree.unflatten(leaves)

    def read(self, places: Places) -> list[LeafValues]:
        values = self.frames.read(places)
        leaves = [self._extract(member, values, places) for member in self._members]
        for member, leaf in zip(self._members, leaves, strict=True):
            _pad(
                self.frames,
                places,
                leaf,
                b"" if member.leaf.dtype == TEXT else member.leaf.pad_value,
            )
        return leaves

    def fill(self, places: Places, out: NDArray[Any], rows: SampleIds) -> bool:
        """Reads straight into these rows of `out`. False means that `read` must be used."""
        is_plain = self.frames.dtype.kind in "biufc" and self.frames.dtype.isnative
        return is_plain and self._cast is None and self.frames.fill(places, out, rows)

    def rescaled(self, conversion: Scaling) -> "FieldColumn | None":
        """Returns a column that converts as it reads, if that gives the same values as after."""
        frames, stored, earlier = copy.copy(self.frames), self.frames.dtype, self.frames.conversion
        if stored.kind not in "iuf" or self._cast is not None or frames.fills:
            return None
        if earlier == Cast(FLOAT) and np.can_cast(stored, FLOAT):
            earlier = None
        if isinstance(conversion, Standardize) and isinstance(earlier, Rescale | None):
            if None in frames.shape or frames.crossing or not frames.reads_in_place:
                return None
            frames.conversion = _by_frame(conversion, earlier, frames)
        elif earlier is None:
            frames.conversion = conversion
        else:
            return None
        return FieldColumn(frames, self._terms and self._terms.after(conversion))

    def _extract(self, member: _Member, values: LeafValues, places: Places) -> LeafValues:
        samples: list[NDArray[Any]] = []
        try:
            if isinstance(values, np.ndarray) and not member.leaf.varies:
                return member.extract(values)
            for index in range(len(values)):
                sample = values[index] if isinstance(values, list) else values[index, ...]
                samples.append(member.extract(sample))
        except UnfitValueError as error:
            index = len(samples) if member.leaf.varies else error.row
            raise self.frames.unfit(places, index, error) from None
        return samples

    def _members_of(
        self, dtype: np.dtype[Any], shape: Shape, get: Callable[[NDArray[Any]], NDArray[Any]]
    ) -> Any:
        if dtype.names:
            return {
                name: self._members_of(
                    dtype[name].base, shape + dtype[name].shape, _member_getter(get, name)
                )
                for name in dtype.names
            }
        if dtypes.is_text(dtype):
            return _Member(Leaf(TEXT, shape), lambda values: dtypes.as_bytes(get(values)))
        row = dtypes.row_dtype(dtype)
        number = dtypes.native(dtype if row is None else row)
        delivered = self._cast.dtype if self._cast and number.kind in "biufc" else number
        if not is_number(delivered) or (row is not None and None in shape):
            raise self._unsupported(dtype)
        pad_value = _checked_padding(self.frames, delivered)
        if row is not None and self.frames.fills:
            raise DataError(
                f"{self.frames.describe(0)} holds rows of varying length, which pad_value cannot "
                "fill. Pass edges='repeat', with a FrameMask."
            )
        if row is None:
            leaf = Leaf(delivered, shape, pad_value=pad_value)
            return _Member(leaf, lambda values: _converted(get(values), delivered))

        def rows(values: NDArray[Any]) -> NDArray[Any]:
            converted = np.empty(get(values).shape, object)
            for index, each in np.ndenumerate(get(values)):
                converted[index] = _converted(np.asarray(each), delivered)
            return converted if shape else np.asarray(converted[()])

        return _Member(Leaf(delivered, (*shape, None), bool(shape), pad_value), rows)

    def _unsupported(self, dtype: np.dtype[Any]) -> DataError:
        where = self.frames.describe(0)
        if dtype.kind in "fc":
            wide = "float64" if dtype.kind == "f" else "complex128"
            return DataError(f"{where} holds {dtype}, which no tensor has. Pass dtype={wide!r}.")
        kind = "object references" if dtypes.row_dtype(dtype) is None else "nested ragged values"
        return DataError(f"{where} holds {kind}, which cannot become tensors. Use another key.")


def _by_frame(conversion: Standardize, earlier: Rescale | None, frames: FrameReader) -> Standardize:
    """Arranges the means and deviations as `FrameReader` arranges the samples that it converts."""
    pair = np.stack([conversion.mean, conversion.std])
    shape: Any = frames.shape
    last_axes = shape[len(shape) - conversion.mean.ndim :]
    tables = np.broadcast_to(pair, (2, *last_axes)).astype(FLOAT).tobytes()
    whole = np.broadcast_to(
        np.expand_dims(pair, tuple(range(1, len(shape) + 2 - pair.ndim))), (2, *shape)
    )
    mean, std = frames.by_frame(whole, frames.cell_shape(0)) if pair.ndim > 1 else pair
    return Standardize(mean, std, earlier, tables)


def _pad(frames: FrameReader, places: Places, values: LeafValues, value: Any) -> None:
    if not frames.fills:
        return
    if isinstance(values, np.ndarray):
        frames.pad(places, values, value)
    else:
        for row, sample in enumerate(values):
            frames.pad(places.take(slice(row, row + 1)), sample[None], value)


def _member_getter(get: Callable[[Any], Any], name: str) -> Callable[[Any], Any]:
    return lambda values: get(values)[name]


def _converted(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if values.dtype == dtype:
        return np.asarray(values, order="C")
    out = np.empty(values.shape, dtype)
    Cast(dtype)(values, out)
    return out


def _checked_padding(frames: FrameReader, dtype: np.dtype[Any]) -> Any:
    value = frames.field.pad_value
    try:
        return _converted(np.array(value), dtype)[()]
    except UnfitValueError:
        raise ValueError(
            f"pad_value={value!r} does not fit {frames.describe(0)}, a {dtype}"
        ) from None


class ImageColumn:
    """Decodes JPEG or PNG bytes. The first sound image in `firsts` sets the type and shape."""

    def __init__(
        self, frames: FrameReader, firsts: Places, may_vary: bool, limit: int, warn: bool
    ) -> None:
        self.frames, self._limit = frames, limit
        # Whichever thread first meets a palette takes this for good, and warns.
        self._unwarned = threading.Lock() if warn and frames.field.channels == 1 else None
        self._rows_of_bytes = frames.dtype == np.uint8 and bool(frames.shape)
        leading = frames.shape[:-1] if self._rows_of_bytes else frames.shape
        holds_bytes = dtypes.is_text(frames.dtype) or dtypes.row_dtype(frames.dtype) == np.uint8
        if not (self._rows_of_bytes or holds_bytes):
            raise DataError(f"{frames.describe(0)} holds {frames.dtype}, not encoded images.")
        image = self._first_sound(firsts)
        self._stored = image.dtype
        dtype = image.dtype if frames.field.dtype is None else np.dtype(frames.field.dtype)
        size = (None, None) if may_vary else image.shape[-3:-1]
        shape = (*leading, *size, image.shape[-1])
        padding = _checked_padding(frames, dtype)
        self.structure = Leaf(dtype, shape, pad_value=padding, frame_axis=frames.frame_axis)
        self.sample_bytes = image.nbytes

    def read(self, places: Places) -> list[LeafValues]:
        encoded, leaf = self.frames.read(places), self.structure
        images = []
        for index in range(len(encoded)):
            image = self._decoded(encoded, places, index)
            try:
                sizes = zip(leaf.shape, image.shape, strict=True)
                if image.dtype != self._stored or any(a not in (None, b) for a, b in sizes):
                    raise UnfitValueError(
                        index,
                        f"is a {image.dtype} image of shape {image.shape}, unlike the first, a "
                        f"{self._stored} of {leaf.shape}. Pass channels=3 to even out channels, "
                        "and shapes='pad' or shapes='ragged' for other sizes.",
                    )
                images.append(_converted(image, leaf.dtype))
            except UnfitValueError as error:
                raise self.frames.unfit(places, index, error) from None
        values: LeafValues = images
        if not leaf.varies:
            values = np.array(images, leaf.dtype).reshape(len(images), *leaf.shape)
        _pad(self.frames, places, values, leaf.pad_value)
        return [values]

    def _first_sound(self, candidates: Places) -> NDArray[Any]:
        failure = None
        for index in range(len(candidates.segments)):
            place = candidates.take(slice(index, index + 1))
            try:
                return self._decoded(self.frames.read(place), place, 0)
            except DamageError as error:
                failure = failure or error
        raise failure or ValueError("There are no candidates.")

    def _decoded(self, encoded: LeafValues, places: Places, index: int) -> NDArray[Any]:
        sample = encoded[index] if isinstance(encoded, list) else encoded[index, ...]
        leading = sample.shape[:-1] if self._rows_of_bytes else sample.shape
        files = [bytes(sample[place]) for place in np.ndindex(leading)]
        try:
            images = [decode_image(each, self.frames.field.channels, self._limit) for each in files]
        except ImageError as error:
            problem = Exception(f"cannot be decoded: {printable(error)}. Check the key, or pass "
                                "skip_damaged='samples'.")  # fmt: skip
            raise DamageError(*self.frames.unfit(places, index, problem).args) from error
        if len({image.shape for image in images}) != 1:
            problem = Exception("holds images of several sizes, or none. Load one frame a sample.")
            raise self.frames.unfit(places, index, problem)
        if self._unwarned and any(map(has_palette, files)) and self._unwarned.acquire(False):
            message = (
                f"{self.frames.locate(places, index)} has a palette, and channels=1 gives the "
                "brightness of its colours. Pass channels='index' for the classes of a mask, or "
                "conventions=False to get the brightness without this warning."
            )
            warnings.warn(message, DataWarning, stacklevel=callers_level())
        return np.stack(images).reshape(*leading, *images[0].shape)
