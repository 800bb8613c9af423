"""Have zarr-python parse an array's metadata, and translate its codecs for the shared readers."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DamageError, DataError, printable
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.conventions.datetimes import with_counted_times
from crossfeed.loaders.arrays.storage import codecs

_FILTERS = {
    "blosc": codecs.BLOSC,
    "crc32c": codecs.CRC32C,
    "fletcher32": codecs.FLETCHER32,
    "gzip": codecs.GZIP,
    "lz4": codecs.LZ4_BLOCK,
    "shuffle": codecs.SHUFFLE,
    "zlib": codecs.DEFLATE,
    "zstd": codecs.ZSTD,
}
_SHARDING = "sharding_indexed"
_OMITTED = b"\xff" * 16  # An entry of a shard's index.
_PLAIN_KEYS = ("default", "v2")
_MAX_CHUNKS = 2**62
_SLOTS = 2**16  # Far more than there are threads.
_DECODED_CHUNKS_KEPT, _MAX_KEPT_BYTES = 4, 2**22

Codec = tuple[str, dict[str, Any]]
"""A name and a configuration."""


class Sharding(NamedTuple):
    """Says how chunks lie in a shard, whose index has an offset and a size for each."""

    chunks_per_shard: tuple[int, ...]
    index_dtype: np.dtype[Any]
    has_checksum: bool
    is_index_first: bool


class ArrayMetadata:
    """Describes one array, given its document. In version 2, that includes its "attributes"."""

    def __init__(self, document: dict[str, Any], where: str) -> None:
        self.document, self.where = document, where
        self._is_v3 = document.get("zarr_format") == 3
        array = self._parsed(document)
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.library_dtype: np.dtype[Any] = array.dtype
        self.fill_value = array.metadata.fill_value
        self.chunks, self.sharding, self._codecs = self._grid()
        self.key_of = self._key_encoder(array.metadata.encode_chunk_key)
        """Returns the name of the file at these indices of the grid of files."""

        is_variable = array.dtype.kind in "OT"
        self.dtype = dtypes.VARIABLE_TEXT if is_variable else with_counted_times(array.dtype)
        """The type of a stored value."""
        self.order: tuple[int, ...] = ()
        self.filters: tuple[int, ...] | None = None
        """None if only zarr-python can decode the chunks."""
        self.fill = b""
        if not is_variable and array.dtype.itemsize:
            self._translate()
        if self.filters is None:
            self.decode = self._library_decoder(document)
        self.shard_depth = [name for name, _ in _flattened(self._codecs)].count(_SHARDING)
        """The number of levels of shards that only zarr-python sees."""
        self._data_type = array.metadata.dtype

    def omits_chunks(self, data: memoryview, extents: Sequence[int]) -> bool:
        """Says whether such a shard omits a chunk within `extents` of its corner."""
        shows_index = self.shard_depth == 1 and self._codecs[-1][0] == _SHARDING
        if shows_index and _OMITTED not in bytes(data):
            return False
        box = tuple(map(slice, extents))
        one, other = (decode(data)[box] for decode in (self.decode, self._decode_with_other_fill))
        if self.dtype.hasobject:
            return not np.array_equal(one, other)
        return bool(one.tobytes() != other.tobytes())

    @functools.cached_property
    def _decode_with_other_fill(self) -> Callable[[memoryview | None], NDArray[Any]]:
        dtype = np.dtype("S1") if self.library_dtype.kind == "O" else self.library_dtype
        one, zero = np.ones(1, dtype)[0], np.zeros(1, dtype)[0]
        other = zero if one == self.fill_value else one
        fill = self._data_type.to_json_scalar(other, zarr_format=3)
        return self._library_decoder({**self.document, "fill_value": fill})

    def _parsed(self, document: dict[str, Any], values: dict[str, Any] | None = None) -> Any:
        try:
            import zarr
        except ImportError as error:
            raise ImportError("Zarr needs its extra: pip install 'crossfeed[zarr]'") from error
        try:
            if any(name == "pickle" for name, _ in _flattened(_codecs_of(document))):
                raise ValueError("it holds pickles, which could run any code")
            if document.get("storage_transformers"):
                raise ValueError("it needs a storage transformer")
            if self._is_v3 and document["chunk_grid"]["name"] != "regular":
                raise ValueError("its chunks differ in size")
            # Its warnings are for writers, as of codecs that other libraries may not know.
            with warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning):
                store = zarr.storage.MemoryStore({} if values is None else values)
                return zarr.Array(
                    zarr.AsyncArray(cast(Any, document), zarr.storage.StorePath(store))
                )
        except Exception as error:  # Any value may lie in any field, and codecs are plugins.
            raise DataError(
                f"{self.where} cannot be read ({type(error).__name__}: {printable(error)}). "
                "Restore its metadata, install the codec that it names, or write it again."
            ) from error

    def _grid(self) -> tuple[tuple[int, ...], Sharding | None, list[Codec]]:
        """Returns the chunks and their codecs. A shard that is not understood is one chunk."""
        document, listed = self.document, _codecs_of(self.document)
        grid = document["chunk_grid"]["configuration"] if self._is_v3 else {}
        outer = tuple(grid["chunk_shape"] if self._is_v3 else document["chunks"])
        if not all(self.shape):
            return tuple(max(1, size) for size in outer), None, listed
        inner, sharding = outer, None
        if [name for name, _ in listed] == [_SHARDING]:
            given = listed[0][1]
            of_index = _named(given["index_codecs"])
            if [name for name, _ in of_index] in (["bytes"], ["bytes", "crc32c"]):
                inner, listed = tuple(given["chunk_shape"]), _named(given["codecs"])
                sharding = Sharding(
                    tuple(a // max(1, b) for a, b in zip(outer, inner, strict=True)),
                    np.dtype(">u8" if of_index[0][1].get("endian") == "big" else "<u8"),
                    len(of_index) == 2,
                    given.get("index_location") == "start",
                )
        counts = (-(-a // max(1, b)) for a, b in zip(self.shape, inner, strict=True))
        if not all((*outer, *inner)) or math.prod(counts) > _MAX_CHUNKS:
            raise DamageError(
                f"{self.where} has chunks of {inner} for its shape {self.shape}, which cannot be. "
                "Restore its metadata."
            )
        return inner, sharding, listed

    def _key_encoder(self, encode: Callable[[Any], str]) -> Callable[[Any], str]:
        if self._is_v3 and _named([self.document["chunk_key_encoding"]])[0][0] not in _PLAIN_KEYS:
            return encode
        return encode(("%d",) * len(self.shape)).__mod__  # It is several times faster.

    def _translate(self) -> None:
        """Sets the filters, the order and the byte order, if every codec is known."""
        rank, dtype, filters = len(self.shape), self.dtype, []
        order = list(range(rank))[:: -1 if self.document.get("order") == "F" else 1]
        for name, given in self._codecs:
            if name == "transpose":
                order = [order[axis] for axis in given["order"]]
            elif name == "bytes" and not dtype.names:
                dtype = dtype.newbyteorder(">" if given.get("endian") == "big" else "<")
            elif name == "shuffle" and given.get("elementsize", 4) != dtype.itemsize:
                return
            elif name in _FILTERS and given.get("location") in (None, "end"):
                filters.append(_FILTERS[name])
            elif name != "bitround":  # It has nothing to undo.
                return
        if codecs.can_decode(filters):
            self.dtype = np.dtype(dtype.str) if self._is_v3 else dtype
            self.filters, self.order = tuple(filters), tuple(order) * (order != sorted(order))
            fill = np.zeros((), self.library_dtype)
            if self.fill_value is not None:
                fill[...] = self.fill_value
            self.fill = fill.view(with_counted_times(fill.dtype)).astype(self.dtype).tobytes()

    def _library_decoder(
        self, document: dict[str, Any]
    ) -> Callable[[memoryview | None], NDArray[Any]]:
        """Has zarr-python decode chunks, by putting each into an array that lies in memory."""
        from zarr.core.buffer import default_buffer_prototype

        chunk, values = self.chunks or (1,), dict[str, Any]()
        document = {**document, "shape": [_SLOTS * chunk[0], *chunk[1:]], "attributes": {}}
        if not self._is_v3:
            document["chunks"] = chunk
        else:
            document["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": chunk}}
            document["dimension_names"] = None
            if self.sharding:
                document["codecs"] = _codecs_of(self.document)[0][1]["codecs"]
        array, numbers = self._parsed(document, values), itertools.count()
        as_buffer = default_buffer_prototype().buffer.from_bytes

        def decode(data: bytes | None) -> NDArray[Any]:
            slot = next(numbers) % _SLOTS
            key = array.metadata.encode_chunk_key((slot, *[0] * len(chunk[1:])))
            if data is not None:
                values[key] = as_buffer(data)
            try:
                found = array[slot * chunk[0] : (slot + 1) * chunk[0]].reshape(self.chunks)
            except Exception as error:  # Each codec has errors of its own.
                raise codecs.ChunkError(f"zarr-python says {printable(repr(error))}") from error
            finally:
                values.pop(key, None)
            if not self.dtype.hasobject:
                return np.asarray(found.view(with_counted_times(found.dtype)), self.dtype)
            found[np.equal(found.astype(object), None)] = ""  # type: ignore[call-overload]
            return dtypes.as_bytes(found)

        # No tile holds text, so without this each name would cost the decoding of its whole chunk.
        kept = functools.lru_cache(_DECODED_CHUNKS_KEPT * self.dtype.hasobject)(decode)
        return lambda data: (
            decode(None)
            if data is None
            else (kept if len(data) <= _MAX_KEPT_BYTES else decode)(bytes(data))
        )


def _codecs_of(document: dict[str, Any]) -> list[Codec]:
    """Lists the codecs of either version, in the order in which the writer applied them."""
    if document.get("zarr_format") == 3:
        return _named(document["codecs"])
    listed = [*(document.get("filters") or ()), document.get("compressor")]
    return [(codec["id"], codec) for codec in listed if codec]


def _named(listed: Sequence[Any]) -> list[Codec]:
    full: Any = ({"name": each} if isinstance(each, str) else each for each in listed)
    return [(c["name"].removeprefix("numcodecs."), c.get("configuration") or {}) for c in full]


def _flattened(listed: list[Codec]) -> list[Codec]:
    """Adds the codecs within shards."""
    inner = (_flattened(_named(given.get("codecs", ()))) for _, given in listed)
    return [*listed, *itertools.chain.from_iterable(inner)]


def codec_names(metadata: ArrayMetadata) -> list[str]:
    return [name for name, _ in _flattened(_codecs_of(metadata.document)) if name != "bytes"]
