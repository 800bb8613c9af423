"""List the datasets of HDF5 files from their metadata."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import h5py

from crossfeed.cli.arrays.contents import (
    MAX_ATTRIBUTE_VALUES,
    Contents,
    Lister,
    as_json,
    list_contents,
)
from crossfeed.cli.arrays.keys import Member
from crossfeed.cli.arrays.matrices import matrices_among
from crossfeed.cli.hdf5 import walk
from crossfeed.cli.hdf5.masters import redundant_files
from crossfeed.cli.hdf5.reading import open_pieces, unwritten_rows
from crossfeed.errors import DataError, printable
from crossfeed.loaders.arrays.sparse.composites import PARTS
from crossfeed.loaders.arrays.storage import codecs
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.find import Found
from crossfeed.loaders.hdf5 import layout
from crossfeed.loaders.hdf5.aliases import Extents, extents_of
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS, opened

# Listing chunks is slow, and only tells of the rare dataset whose chunk index cannot be trusted.
_MAX_CHUNKS_LISTED = 50_000
_MATLAB_BOOKKEEPING = ("#refs#/", "#subsystem#/")
_FILTER_NAMES = {
    codecs.DEFLATE: "gzip",
    codecs.SHUFFLE: "shuffle",
    codecs.FLETCHER32: "fletcher32",
    codecs.LZF: "lzf",
    codecs.BLOSC: "blosc",
    codecs.LZ4: "lz4",
    codecs.ZSTD: "zstd",
    4: "szip",
    5: "nbit",
    6: "scaleoffset",
    307: "bzip2",
    32008: "bitshuffle",
    32013: "zfp",
    32017: "sz",
    32018: "fcidecomp",
    32024: "sz3",
    32026: "blosc2",
    32028: "sperr",
}


def read_contents(sources: Sequence[SourceFile], axis: int | None = 0) -> Contents:
    """Describes the datasets, with samples along `axis`. With None, each is one sample.

    If `sources` is what the finder returned, its masters and parts count once, as in the loader.
    """
    lister = _Lister(sources.searches if isinstance(sources, Found) else {})
    return list_contents(sources, lister, axis)


def filter_names(dataset: h5py.Dataset) -> tuple[str, ...]:
    creation = dataset.id.get_create_plist()
    codes = [creation.get_filter(place)[0] for place in range(creation.get_nfilters())]
    return tuple(_FILTER_NAMES.get(code, f"filter {code}") for code in codes)


def attributes_of(item: Any) -> dict[str, Any]:
    """Returns the attributes as JSON values, with only the type and shape of large ones."""
    found = {}
    with contextlib.suppress(*H5PY_ERRORS):
        for name in item.attrs:
            try:
                attribute = item.attrs.get_id(name)
                if math.prod(attribute.shape or ()) > MAX_ATTRIBUTE_VALUES:
                    value = f"<{attribute.dtype} of shape {attribute.shape}>"
                else:
                    value = as_json(item.attrs[name])
            except H5PY_ERRORS:
                value = "<unreadable>"
            found[walk.decoded(name)] = value
    return found


class _Lister(Lister):
    def __init__(self, searches: Mapping[str, int]) -> None:
        self._searches, self._chunks_left = searches, _MAX_CHUNKS_LISTED
        self._extents: dict[tuple[str, str], Extents] = {}  # By file and name.

    def members(self, source: SourceFile, contents: Contents) -> list[Member]:
        with opened(source) as file:
            found = self._members(file, source, contents)
            found += matrices_among(found, file, contents.problems)
            if not contents.files:
                contents.attributes = attributes_of(file)
        return found

    def redundant(self, keys: Collection[Sequence[Member]]) -> set[str]:
        return redundant_files(keys, self._extents, self._searches)

    def _members(self, file: h5py.File, source: SourceFile, contents: Contents) -> list[Member]:
        found, problems = [], contents.problems
        for entry in walk.walk(file, source):
            if entry.problem:
                problems.append(entry.problem)
            elif isinstance(entry.item, h5py.Dataset):
                try:
                    if not entry.name.startswith(_MATLAB_BOOKKEEPING):
                        found.append(self._member(entry, file, source, contents))
                except DataError as error:
                    problems.append(str(error))
                except H5PY_ERRORS as error:
                    problems.append(f"{entry.name!r} in {source.name!r}: {printable(error)}")
        return found

    def _member(
        self, entry: walk.FoundDataset, file: h5py.File, source: SourceFile, contents: Contents
    ) -> Member:
        dataset = entry.item
        sizes = zip(dataset.shape or (), dataset.chunks or (), strict=False)
        count = math.prod(-(-size // chunk) for size, chunk in sizes)
        listed = count <= self._chunks_left
        self._chunks_left -= count * listed
        name = entry.name_in_holder
        stored = layout.describe(dataset, name, entry.holder, False, list_chunks=listed)
        self._extents[source.name, entry.name] = extents_of(dataset, file)
        is_data = not (stored.convention and stored.convention.refusal)
        if is_data and (
            unwritten := unwritten_rows(dataset, source.name, entry.name, contents.axis)
        ):
            contents.unwritten.append(unwritten)
        if name.rpartition("/")[2] not in PARTS:  # Only a matrix's cost depends on its tables.
            stored = dataclasses.replace(stored, table=None)
        return Member(
            source.name,
            entry.name,
            stored,
            _layout(dataset) if stored.chunks is None else "chunked",
            filter_names(dataset) if stored.chunks else (),
            functools.partial(open_pieces, stored, entry.holder),
            entry.is_alias,
        )


def _layout(dataset: h5py.Dataset) -> str:
    creation = dataset.id.get_create_plist()
    named = {h5py.h5d.COMPACT: "compact", h5py.h5d.VIRTUAL: "virtual"}
    plain = "external" if creation.get_external_count() else "contiguous"
    return named.get(creation.get_layout(), plain)
