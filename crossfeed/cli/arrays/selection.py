"""Choose the keys that belong together, and the options that the loader needs for them."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import click
import numpy as np
import optree
from click.core import ParameterSource

from crossfeed.cli import calls
from crossfeed.cli.arrays import samples
from crossfeed.cli.arrays.contents import Contents
from crossfeed.cli.arrays.keys import ROOT, Key
from crossfeed.cli.arrays.samples import with_companions as with_companions
from crossfeed.cli.arrays.splits import Split, training_split
from crossfeed.cli.calls import Call
from crossfeed.cli.terminal import RefusalError, short_path
from crossfeed.errors import DataWarning
from crossfeed.loaders.arrays.cutting.windows import Windows
from crossfeed.loaders.arrays.keys import Keys
from crossfeed.loaders.arrays.locality import WASTE_TO_WARN_OF
from crossfeed.loaders.arrays.opening import open_reader
from crossfeed.loaders.arrays.reading.reader import ArrayReader
from crossfeed.loaders.limits import Limits

if TYPE_CHECKING:
    from crossfeed.cli.arrays.commands import ArrayData


@dataclass(frozen=True)
class Choice:
    data: "ArrayData"
    contents: Contents
    keys: Sequence[Key]
    doubts: Sequence[str] = ()
    """Why these may not be the samples."""

    @property
    def left_out(self) -> list[str]:
        chosen = {name for key in self.keys for name in key.stored_names}
        keys = [key for key in self.contents.keys.values() if key.obstacle or not key.refusal]
        return [key.name for key in keys if any(each.name not in chosen for each in key.members)]

    @property
    def cache_bytes(self) -> int:
        """The default budget, or more if the loader would refuse a key with that."""
        need, usual = sum(key.min_cache for key in self.keys), Limits().cache_bytes
        return usual + need * (need > usual)

    @property
    def holders(self) -> list[str]:
        """The files that hold the first key, and the parts of a folder that hold the others."""
        parts = (member.part for key in self.keys for member in key.members if member.part)
        return list(dict.fromkeys([*self.keys[0].holders, *parts]))

    @property
    def over_read(self) -> float:
        total = sum(key.size for key in self.keys)
        shares = [self.cache_bytes * key.size // total for key in self.keys]
        return max(key.over_read(share) for key, share in zip(self.keys, shares, strict=True))

    @cached_property
    def listed_split(self) -> Split | None:
        return training_split(self.keys[0], self.contents.keys.values())

    @property
    def split(self) -> Split | None:
        """The split that the call takes."""
        return self.listed_split if self.listed_split and self.listed_split.groups else None

    @property
    def names(self) -> list[str]:
        """A short name for each key: what follows its last wildcard, if those all differ."""
        tails = [re.sub(r"(?s).*\*[^/]*/", "", key.name) for key in self.keys]
        names = [re.sub(r"[-_/. ]*\*", "", tail) or "values" for tail in tails]
        return names if len(set(names)) == len(names) else [key.name for key in self.keys]

    def suggestion(self) -> Call:
        """Returns the call for training, which delivers no float64 and no held-out group."""
        groups: dict[str, Any] = {"groups": self.split.groups} if self.split else {}
        narrowed = [key.name for key in self.keys if key.suits_float32]
        are_plain = all(isinstance(self._field(key, decode=True), str) for key in self.keys)
        if are_plain and len(narrowed) == len(self.keys):
            return self.call(dtype="float32", **groups)
        return self.call(narrowed, **groups)

    def call(self, as_float32: Collection[str] = (), **options: Any) -> Call:
        first = self.keys[0]
        fields = [self._field(key, True, key.name in as_float32) for key in self.keys]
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
        if self.cache_bytes > Limits().cache_bytes:
            options["limits"] = Call("Limits", options={"cache_bytes": self.cache_bytes})
        is_in_some = len(first.files) < len(self.contents.files)
        if is_in_some and self.data.has_file_filter and "*" not in first.name:
            options["file_filter"] = calls.HasKey(first.name)
        elif is_in_some:
            paths = [short_path(file) for file in self.holders]
        if self.contents.unopened and paths is self.data.paths:
            options["skip_damaged"] = "files"
        arguments = [structure]
        if [key.name for key in self.keys] == [ROOT]:  # It is the default, and needs no `Field`.
            arguments, options = [], getattr(structure, "options", {}) | options
        call = calls.training_call(f"open_{self.data.format.name}", paths, *arguments, **options)
        masks = [
            f"{key.name!r} has palettes, and is taken for masks. For colours, pass channels=3."
            for key in self.keys
            if key.has_palettes
        ]
        return dataclasses.replace(call, doubts=[*self.doubts, *masks])

    def reader(self) -> ArrayReader:
        """Opens the files that hold the first key. Samples are dicts; images stay encoded."""
        for doubt in self.doubts:
            warnings.warn(f"Unsure of the samples. {doubt}", DataWarning, stacklevel=2)
        fields = calls.evaluated([self._field(key, decode=False) for key in self.keys])
        keys = Keys(dict(zip(self.names, fields, strict=True)), {})
        windows, limits = Windows(span=1, step=1), Limits(cache_bytes=self.cache_bytes)
        # The name of a remote file leaves out its credentials, and so may not open it.
        is_local = all(file.name == file.local_path for file in self.data.files)
        # Only a search tells a master from its parts, since files that are listed are all read.
        is_all = set(self.holders) == {file.name for file in self.data.files}
        files = self.holders if is_local and not is_all else self.data.paths
        # The commands report unwritten rows themselves.
        options: dict[str, Any] = {"conventions": True, "missing_chunks": "fill"}
        return open_reader(
            self.data.array_files(files), keys, windows, limits, shapes_vary=True, **options
        )

    def _field(self, key: Key, decode: bool, as_float32: bool = False) -> str | Call:
        options: dict[str, Any] = {}
        if key.axis is None:
            options["axis"] = None
        elif key.is_framed and (axis := -1 - key.axis if key.convention == "MATLAB" else key.axis):
            options["axis"] = axis
        if decode and key.images:
            channels = "index" if key.has_palettes else key.images.channels
            options |= {"decode": True, "channels": channels}
        if as_float32:
            options["dtype"] = "float32"
        return Call("Field", [key.name], options) if options else key.name


def choose(data: "ArrayData", contents: Contents) -> Choice:
    """Chooses the keys of `--key`, or else the likeliest one and those that pair with it."""
    finds_axis = data.axis == 0 and not _is_axis_given()
    if data.wanted:
        keys = contents.find(dict.fromkeys(data.wanted))
        for key in keys:
            if reason := key.obstacle or (key.refusal and f"it {key.refusal}"):
                raise RefusalError(f"{key.name!r} cannot be loaded: {reason}.")
        if not finds_axis:
            return Choice(data, contents, keys)
        keys = samples.along_samples(keys)
        return Choice(data, contents, keys, [*samples.axis_doubts(keys, [])])
    candidates = loadable(contents)
    if not candidates:
        raise RefusalError("There is no dataset that can be loaded. `crossfeed inspect` says why.")
    candidates = samples.along_samples(candidates) if finds_axis else candidates
    candidates = sorted(samples.with_buckets_joined(candidates, contents), key=samples.likelihood)
    keys = with_companions(candidates[0], candidates)
    if keys[0].is_sparse:  # Barcodes are no input to a model, and slower to read than the cells.
        keys = [key for key in keys if not key.is_text]
    names = {key.name for key in keys}
    others = [key for key in candidates if key.name not in names]
    doubts = [*samples.doubts(keys, others, contents)]
    doubts += samples.axis_doubts(keys, others) if finds_axis else ()
    return Choice(data, contents, keys, doubts)


def loadable(contents: Contents) -> list[Key]:
    """Returns the keys that can be loaded, with the likeliest to be trained on first."""
    keys = [key for key in contents.keys.values() if not (key.obstacle or key.refusal)]
    return sorted((key for key in keys if not key.members[0].is_alias), key=samples.likelihood)


def _is_axis_given() -> bool:
    context = click.get_current_context(silent=True)
    return bool(context and context.get_parameter_source("axis") == ParameterSource.COMMANDLINE)


def read_samples(reader: ArrayReader, numbers: Sequence[int], step: int) -> Iterator[Any]:
    """Yields each of the samples as a dict, reading `step` of them at a time."""
    tree = optree.tree_structure(reader.structure)
    for start in range(0, len(numbers), step):
        leaves = reader.read(np.array(numbers[start : start + step]))
        yield from map(tree.unflatten, zip(*leaves, strict=True))


def _varies(key: Key) -> bool:
    return key.images.size is None if key.images else None in (key.sample_shape or ())
