"""List what a set of HDF5 files holds, key by key, from their metadata."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from crossfeed.cli.hdf5 import patterns, walk
from crossfeed.cli.hdf5.keys import Key, Member
from crossfeed.cli.hdf5.masters import redundant_files
from crossfeed.cli.hdf5.unwritten import Unwritten, unwritten_rows
from crossfeed.cli.terminal import RefusalError
from crossfeed.cli.watchdog import working_on
from crossfeed.errors import DataError, listing, printable, report_all
from crossfeed.loaders.arrays.storage import codecs
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.find import Found
from crossfeed.loaders.files.names import natural_key
from crossfeed.loaders.hdf5 import layout
from crossfeed.loaders.hdf5.aliases import Extents, extents_of
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS, opened
from crossfeed.loaders.progress import progress_bar

# Listing chunks is slow, and only tells of the rare dataset whose chunk index cannot be trusted.
_MAX_CHUNKS_LISTED = 50_000
_MATLAB_BOOKKEEPING = ("#refs#/", "#subsystem#/")
_MAX_ATTRIBUTE_VALUES = 16
_MAX_DEPTH_FOLDED = 100  # Folding takes a level of Python's stack for each level of groups.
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


@dataclass
class Contents:
    files: list[str] = field(default_factory=list)  # The files that opened.
    keys: dict[str, Key] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)  # The first file's root attributes.
    unopened: list[str] = field(default_factory=list)  # Why each other file did not open.
    problems: list[str] = field(default_factory=list)  # Why single datasets cannot be read.
    unwritten: list[Unwritten] = field(default_factory=list)
    extents: dict[tuple[str, str], Extents] = field(default_factory=dict)  # By file and name.
    searches: Mapping[str, int] = field(default_factory=dict)  # As in `Found`.
    doubles: list[str] = field(default_factory=list)  # Files whose values all come with others.
    _members: list[Member] = field(default_factory=list)  # Those of `doubles` too.

    def add_keys(self, members: list[Member], axis: int | None) -> None:
        """Groups the datasets into keys. Of a master and its parts, only one side counts."""
        names = dict.fromkeys(member.name for member in members)
        folded = patterns.fold(name for name in names if name.count("/") < _MAX_DEPTH_FOLDED)
        grouped = collections.defaultdict(list)
        for member in members:
            grouped[folded.get(member.name, member.name)].append(member)
        doubles = redundant_files(grouped.values(), self.extents, self.searches)
        self._members, self.doubles = members, [file for file in self.files if file in doubles]
        self.files = [file for file in self.files if file not in doubles]
        for name in sorted(grouped, key=natural_key):
            kept = [member for member in grouped[name] if member.file not in doubles]
            self.keys[name] = self._key(name, kept, axis)

    def files_for(self, key: Key) -> list[str]:
        """Returns the files without those whose values of the key come with other files."""
        if len(key.files) == len(self.files):
            return self.files
        regex = patterns.matcher(key.name)
        doubles = {m.file for m in self._members if regex.fullmatch(m.name)}.difference(key.files)
        return [file for file in self.files if file not in doubles]

    def gaps(self, keys: Iterable[Key]) -> list[Unwritten]:
        """Returns the unwritten rows of the keys, in masters and parts alike."""
        names = {member.name for key in keys for member in key.members}
        return [each for each in self.unwritten if each.key in names]

    def find(self, names: Iterable[str]) -> list[Key]:
        """Looks up listed keys, or any other names or patterns that `load_hdf5` would take."""
        return [self._find(name) for name in names]

    def _find(self, name: str) -> Key:
        name = "/".join(filter(None, name.split("/")))
        if name in self.keys:
            return self.keys[name]
        regex = patterns.matcher(name)
        members = [member for member in self._members if regex.fullmatch(member.name)]
        if not members:
            why = next((problem for problem in self.problems if repr(name) in problem), None)
            known = listing([*map(repr, self.keys)], most=30) or "none"
            raise RefusalError(why or f"There is no dataset {name!r}. The keys are: {known}.")
        return self._key(name, members, next(iter(self.keys.values())).axis)

    def _key(self, name: str, members: list[Member], axis: int | None) -> Key:
        doubles = redundant_files([members], self.extents, self.searches)
        return Key(name, [member for member in members if member.file not in doubles], axis)


def read_contents(sources: Sequence[SourceFile], axis: int | None = 0) -> Contents:
    """Describes the datasets, with samples along `axis`. With None, each is one sample.

    If `sources` is what the finder returned, its masters and parts count once, as in the loader.
    """
    contents = Contents(searches=sources.searches if isinstance(sources, Found) else {})
    members, describer = [], _Describer(contents, axis)
    with progress_bar("Opening", len(sources), "files") as bar:
        for source in sources:
            try:
                with working_on(source.name), opened(source) as file:
                    members += describer.members(file, source)
                    if not contents.files:
                        contents.attributes = attributes_of(file)
                contents.files.append(source.name)
            except DataError as error:
                contents.unopened.append(str(error))
            bar.update()
    if not contents.files:
        raise report_all(contents.unopened)
    contents.add_keys(members, axis)
    return contents


def sample_cost(keys: Iterable[Key]) -> int:
    """Returns about the most bytes that are decoded to read one sample of the keys."""
    return sum(int(key.size / max(sum(key.lengths), 1) * key.over_read(0)) for key in keys)


def filter_names(dataset: h5py.Dataset) -> tuple[str, ...]:
    creation = dataset.id.get_create_plist()
    codes = [creation.get_filter(place)[0] for place in range(creation.get_nfilters())]
    return tuple(_FILTER_NAMES.get(code, f"filter {code}") for code in codes)


def compressors(names: Sequence[str]) -> list[str]:
    """Returns those of the `filter_names` that compress."""
    return [name for name in names if name not in ("shuffle", "fletcher32")]


def attributes_of(item: Any) -> dict[str, Any]:
    """Returns the attributes as JSON values, with only the type and shape of large ones."""
    found = {}
    with contextlib.suppress(*H5PY_ERRORS):
        for name in item.attrs:
            try:
                attribute = item.attrs.get_id(name)
                if math.prod(attribute.shape or ()) > _MAX_ATTRIBUTE_VALUES:
                    value = f"<{attribute.dtype} of shape {attribute.shape}>"
                else:
                    value = _plain(item.attrs[name])
            except H5PY_ERRORS:
                value = "<unreadable>"
            found[walk.decoded(name)] = value
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    is_json = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else str(value)


class _Describer:
    def __init__(self, contents: Contents, axis: int | None) -> None:
        self._contents, self._axis, self._chunks_left = contents, axis, _MAX_CHUNKS_LISTED

    def members(self, file: h5py.File, source: SourceFile) -> list[Member]:
        found, problems = [], self._contents.problems
        for entry in walk.walk(file, source):
            if entry.problem:
                problems.append(entry.problem)
            elif isinstance(entry.item, h5py.Dataset):
                try:
                    if not entry.name.startswith(_MATLAB_BOOKKEEPING):
                        found.append(self._member(entry, file, source))
                except DataError as error:
                    problems.append(str(error))
                except H5PY_ERRORS as error:
                    problems.append(f"{entry.name!r} in {source.name!r}: {printable(error)}")
        return found

    def _member(self, entry: walk.FoundDataset, file: h5py.File, source: SourceFile) -> Member:
        dataset = entry.item
        sizes = zip(dataset.shape or (), dataset.chunks or (), strict=False)
        count = math.prod(-(-size // chunk) for size, chunk in sizes)
        listed = count <= self._chunks_left
        self._chunks_left -= count * listed
        name = entry.name_in_holder
        stored = layout.describe(dataset, name, entry.holder, False, list_chunks=listed)
        self._contents.extents[source.name, entry.name] = extents_of(dataset, file)
        is_data = not (stored.convention and stored.convention.refusal)
        if is_data and (unwritten := unwritten_rows(dataset, source.name, entry.name, self._axis)):
            self._contents.unwritten.append(unwritten)
        return Member(
            source.name,
            entry.name,
            entry.holder,
            dataclasses.replace(stored, table=None),
            _layout(dataset) if stored.chunks is None else "chunked",
            filter_names(dataset) if stored.chunks else (),
            entry.is_alias,
        )


def _layout(dataset: h5py.Dataset) -> str:
    creation = dataset.id.get_create_plist()
    named = {h5py.h5d.COMPACT: "compact", h5py.h5d.VIRTUAL: "virtual"}
    plain = "external" if creation.get_external_count() else "contiguous"
    return named.get(creation.get_layout(), plain)
