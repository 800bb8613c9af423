"""List what a set of files holds, key by key, from their metadata."""

import collections
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from crossfeed.cli.arrays import patterns
from crossfeed.cli.arrays.keys import ROOT, Key, Member
from crossfeed.cli.arrays.unwritten import Unwritten
from crossfeed.cli.terminal import RefusalError
from crossfeed.cli.watchdog import working_on
from crossfeed.errors import DataError, listing, report_all
from crossfeed.loaders.arrays.indexing.lookups import Tree, array_paths
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.names import natural_key
from crossfeed.loaders.progress import progress_bar

MAX_ATTRIBUTE_VALUES = 16
_MAX_DEPTH_FOLDED = 100  # Folding takes a level of Python's stack for each level of groups.
_NO_COMPRESSORS = ("shuffle", "fletcher32", "crc32", "crc32c", "adler32", "transpose", "sharded")


class Lister(ABC):
    """Lists the datasets of one format's files in turn."""

    @abstractmethod
    def members(self, source: SourceFile, contents: "Contents") -> list[Member]:
        """Describes a file's datasets, and adds whatever else it finds to `contents`."""

    def redundant(self, keys: Collection[Sequence[Member]]) -> set[str]:
        """Returns the files that the loader would drop, as their values come with others."""
        return set()


class TreeLister(Lister):
    """Lists the files of a format that the loader sees as a `Tree`."""

    @abstractmethod
    def open_tree(self, source: SourceFile) -> Tree: ...

    @abstractmethod
    def member(self, source: SourceFile, tree: Tree, path: str, contents: "Contents") -> Member: ...

    def members(self, source: SourceFile, contents: "Contents") -> list[Member]:
        tree, found = self.open_tree(source), []
        for path in array_paths(tree):
            try:
                found.append(self.member(source, tree, path, contents))
            except DataError as error:
                if not path:  # The file is that one array.
                    raise
                contents.problems.append(str(error))
        if not contents.files:
            contents.attributes = {k: as_json(v) for k, v in tree.attributes("").items()}
        return found


@dataclass
class Contents:
    lister: Lister
    axis: int | None  # The axis of samples. With None, each dataset is one sample.
    files: list[str] = field(default_factory=list)  # The files that opened.
    keys: dict[str, Key] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)  # The first file's root attributes.
    unopened: list[str] = field(default_factory=list)  # Why each other file did not open.
    problems: list[str] = field(default_factory=list)  # Why single datasets cannot be read.
    unwritten: list[Unwritten] = field(default_factory=list)
    doubles: list[str] = field(default_factory=list)  # Files whose values all come with others.
    _members: list[Member] = field(default_factory=list)  # Those of `doubles` too.

    def add_keys(self, members: list[Member], given: Mapping[str, str] = {}) -> None:
        """Groups the datasets into keys. Of a master and its parts, only one side counts.

        `given` has the key of some names, in place of the one that they would fold into.
        """
        names = dict.fromkeys(member.name for member in members)
        # A wildcard passes over sparse matrices if it matches any other dataset.
        matrices = {member.name for member in members if member.stored.composite}
        shallow = (name for name in names if name.count("/") < _MAX_DEPTH_FOLDED)
        folded = patterns.fold(name for name in shallow if name not in matrices)
        folded |= given
        grouped = collections.defaultdict(list)
        for member in members:
            grouped[folded.get(member.name, member.name)].append(member)
        doubles = self.lister.redundant(grouped.values())
        self._members, self.doubles = members, [file for file in self.files if file in doubles]
        self.files = [file for file in self.files if file not in doubles]
        for name in sorted(grouped, key=natural_key):
            kept = [member for member in grouped[name] if member.file not in doubles]
            self.keys[name] = self._key(name, kept)

    def files_for(self, key: Key) -> list[str]:
        """Returns the files without those whose values of the key come with other files."""
        if len(key.files) == len(self.files):
            return self.files
        regex = patterns.matcher(key.name)
        doubles = {m.file for m in self._members if regex.fullmatch(m.name)}.difference(key.files)
        return [file for file in self.files if file not in doubles]

    def gaps(self, keys: Iterable[Key]) -> list[Unwritten]:
        """Returns the unwritten rows of the keys, in masters and parts alike."""
        names = {name for key in keys for name in key.stored_names}
        return [each for each in self.unwritten if each.key in names]

    def find(self, names: Iterable[str]) -> list[Key]:
        """Looks up listed keys, or any other names or patterns that the loader would take."""
        return [self._find(name) for name in names]

    def _find(self, name: str) -> Key:
        name = "/".join(filter(None, name.split("/"))) or ROOT
        if name in self.keys:
            return self.keys[name]
        regex = patterns.matcher(name)
        members = [member for member in self._members if regex.fullmatch(member.name)]
        members = [member for member in members if not member.stored.composite] or members
        if not members and (codes := self.keys.get(f"{name}/codes")) and codes.is_categorical:
            return codes
        if not members:
            why = next((problem for problem in self.problems if repr(name) in problem), None)
            known = listing([*map(repr, self.keys)], most=30) or "none"
            raise RefusalError(why or f"There is no dataset {name!r}. The keys are: {known}.")
        return self._key(name, members)

    def _key(self, name: str, members: list[Member]) -> Key:
        doubles = self.lister.redundant([members])
        return Key(name, [member for member in members if member.file not in doubles], self.axis)


def list_contents(sources: Sequence[SourceFile], lister: Lister, axis: int | None) -> Contents:
    """Describes the datasets, with samples along `axis`. With None, each is one sample."""
    contents, members = Contents(lister, axis), []
    with progress_bar("Opening", len(sources), "files") as bar:
        for source in sources:
            try:
                with working_on(source.name):
                    members += lister.members(source, contents)
                contents.files.append(source.name)
            except DataError as error:
                contents.unopened.append(str(error))
            bar.update()
    if not contents.files:
        raise report_all(contents.unopened)
    contents.add_keys(members)
    return contents


def sample_cost(keys: Iterable[Key]) -> int:
    """Returns about the most bytes that are decoded to read one sample of the keys."""
    return sum(int(key.size / max(sum(key.lengths), 1) * key.over_read(0)) for key in keys)


def compressors(names: Sequence[str]) -> list[str]:
    """Returns those of the filters that compress."""
    return [name for name in names if name not in _NO_COMPRESSORS]


def as_json(value: Any) -> Any:
    """Returns the value of an attribute in the types that JSON has."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: as_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    is_json = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else str(value)
