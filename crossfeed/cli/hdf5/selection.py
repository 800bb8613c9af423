"""Choose the keys that belong together, and the options that `load_hdf5` needs for them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from crossfeed.cli import calls
from crossfeed.cli.calls import Call
from crossfeed.cli.data import Data, split_of
from crossfeed.cli.hdf5.contents import Contents
from crossfeed.cli.hdf5.keys import Key
from crossfeed.cli.terminal import RefusalError, short_path
from crossfeed.loaders.arrays.keys import Keys
from crossfeed.loaders.arrays.locality import WASTE_TO_WARN_OF
from crossfeed.loaders.arrays.reader import ArrayReader
from crossfeed.loaders.arrays.table import Windows
from crossfeed.loaders.hdf5.source import open_reader
from crossfeed.loaders.limits import Limits


@dataclass(frozen=True)
class Choice:
    data: Data
    contents: Contents
    keys: Sequence[Key]

    @property
    def left_out(self) -> list[str]:
        chosen = {member.name for key in self.keys for member in key.members}
        keys = self.contents.keys.values()
        return [key.name for key in keys if any(each.name not in chosen for each in key.members)]

    @property
    def over_read(self) -> float:
        total = sum(key.size for key in self.keys)
        shares = [Limits().cache_bytes * key.size // total for key in self.keys]
        return max(key.over_read(share) for key, share in zip(self.keys, shares, strict=True))

    @property
    def names(self) -> list[str]:
        """A short name for each key: what follows its last wildcard, if those all differ."""
        tails = [re.sub(r"(?s).*\*[^/]*/", "", key.name) for key in self.keys]
        names = [re.sub(r"[-_/. ]*\*", "", tail) or "values" for tail in tails]
        return names if len(set(names)) == len(names) else [key.name for key in self.keys]

    def call(self) -> Call:
        first, options = self.keys[0], dict[str, Any]()
        fields = [self._field(key, decode=True) for key in self.keys]
        structure: Any = tuple(fields) if len(fields) > 1 else fields[0]
        if len(fields) > 2:
            structure = dict(zip(self.names, fields, strict=True))
        if self.over_read >= WASTE_TO_WARN_OF:
            options["shuffle"] = "blocks"
        if any(_varies(key) for key in self.keys):
            options["shapes"] = "pad"
        if any(key.convention for key in self.keys):
            options["conventions"] = True
        paths = self.data.paths
        if len(first.files) < len(self.contents.files) and "*" not in first.name:
            options["file_filter"] = calls.HasKey(first.name)
        elif len(first.files) < len(self.contents.files):
            paths = [short_path(file) for file in first.files]
        if self.contents.unopened and paths is self.data.paths:
            options["skip_damaged"] = "files"
        return calls.training_call("load_hdf5", paths, structure, **options)

    def reader(self) -> ArrayReader:
        """Opens the files that hold the first key. Samples are dicts; images stay encoded."""
        fields = calls.evaluated([self._field(key, decode=False) for key in self.keys])
        keys = Keys(dict(zip(self.names, fields, strict=True)), {})
        windows = Windows(span=1, step=1)
        # The name of a remote file leaves out its credentials, and so may not open it.
        is_local = all(file.name == file.local_path for file in self.data.files)
        # Only a search tells a master from its parts, since files that are listed are all read.
        is_all = set(self.keys[0].files) == {file.name for file in self.data.files}
        files = self.keys[0].files if is_local and not is_all else self.data.paths
        return open_reader(files, keys, windows, Limits(), shapes_vary=True, conventions=True)

    def _field(self, key: Key, decode: bool) -> str | Call:
        options: dict[str, Any] = {}
        if key.axis is None:
            options["axis"] = None
        elif key.is_framed and (axis := -1 - key.axis if key.convention == "MATLAB" else key.axis):
            options["axis"] = axis
        if decode and key.images:
            options |= {"decode": True, "channels": key.images.channels}
        return Call("Field", [key.name], options) if options else key.name


def choose(data: Data, contents: Contents) -> Choice:
    """Chooses the keys of `--key`, or else the largest one and those that pair with it."""
    if data.wanted:
        keys = contents.find(dict.fromkeys(data.wanted))
        for key in keys:
            if key.obstacle:
                raise RefusalError(f"{key.name!r} cannot be loaded: {key.obstacle}.")
        return Choice(data, contents, keys)
    candidates = loadable(contents)
    if not candidates:
        raise RefusalError("There is no dataset that can be loaded. `crossfeed inspect` says why.")
    return Choice(data, contents, with_companions(candidates[0], candidates))


def loadable(contents: Contents) -> list[Key]:
    """Returns the keys that can be loaded, with the likeliest to be trained on first."""

    def rank(key: Key) -> tuple[Any, ...]:
        is_held_out = split_of(key.name) not in ("", "train")
        return not key.is_framed, is_held_out, not key.images, -key.size

    keys = [key for key in contents.keys.values() if not key.obstacle]
    return sorted((key for key in keys if not key.members[0].is_alias), key=rank)


def with_companions(first: Key, candidates: Sequence[Key]) -> list[Key]:
    def outline(key: Key) -> tuple[Any, ...]:
        groups = key.name.rpartition("*")[0], [_matched(key, each.name) for each in key.members]
        return key.lengths, key.files, key.is_framed, split_of(key.name), groups

    wanted = outline(first)
    others = [key for key in candidates if key is not first and key.lengths == first.lengths]
    return [first, *(key for key in others if outline(key) == wanted)]


def read_samples(reader: ArrayReader, numbers: Sequence[int], step: int) -> Iterator[Any]:
    """Yields each of the samples as a dict, reading `step` of them at a time."""
    tree = optree.tree_structure(reader.structure)
    for start in range(0, len(numbers), step):
        leaves = reader.read(np.array(numbers[start : start + step]))
        yield from map(tree.unflatten, zip(*leaves, strict=True))


def _matched(key: Key, name: str) -> list[str]:
    parts = zip(key.name.split("/"), name.split("/"), strict=True)
    return [part for pattern, part in parts if "*" in pattern]


def _varies(key: Key) -> bool:
    return key.images.size is None if key.images else None in (key.sample_shape or ())
