"""`open_npy`: .npy, .npz and headerless files as a `Source`."""

import collections
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Unpack

from crossfeed.errors import DamageError, DataError, DataWarning, callers_level, listing, report_all
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.indexing.pairs import refuse_pairs, warn_of_unlike_names
from crossfeed.loaders.arrays.opening import Options, Query, open_source
from crossfeed.loaders.arrays.raw_array import RawArray
from crossfeed.loaders.core.fingerprint import Call
from crossfeed.loaders.core.source import Source
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding import find
from crossfeed.loaders.files.io_pool import Overlap
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.npy.checksums import damage_in
from crossfeed.loaders.npy.folders import folders_of, stem_of
from crossfeed.loaders.npy.index import NpyFile, refuse_other_members
from crossfeed.loaders.npy.trees import HEADERLESS, NUMPY, ROOT, is_npz
from crossfeed.loaders.progress import progress_bar

_FILES_AT_ONCE = 8
_JOINING = "pass the key '*'"


def open_npy(
    paths: find.Paths,
    key: Any = None,
    *,
    raw: RawArray | None = None,
    remote: Remote | None = None,
    **options: Unpack[Options],
) -> Source:
    """Opens .npy, .npz or headerless files as a source of numbered samples.

    Files are read by position, and are neither mapped nor unpickled.

        frames = open_npy("shards/")
        pairs = open_npy("mnist.npz", ("x_train", "y_train"))
        windows = open_npy("tokens.bin", raw=RawArray("uint16", ()), frames=1025, shift=1)

    Args:
        paths: A file, folder, glob or URL, or a list of them.
        key: As in `open_hdf5`. It names the members of a .npz, or the .npy files of a folder
            without their suffix. None, or "/" in a `Field`, is the only array of each file.
        raw: The type and shape of one frame, for files that have no header.
        remote: Options for URLs.
        options: Those of `open_hdf5`, such as `frames`, `select` and `dtype`.

    Raises:
        DataError: For truncated, damaged or unfit data, and for pickled objects.
        FileNotFoundError: If a path is missing or holds no such files.
    """
    if isinstance(paths, Mapping):
        raise TypeError("paths cannot be a dict. Give the folder, and a dict of its files as key.")
    if not (raw is None or isinstance(raw, RawArray)):
        raise TypeError(f"raw must be a crossfeed.RawArray, got {raw!r}")
    if raw and (None in raw.shape or 0 in raw.shape):
        raise ValueError(
            f"raw needs the shape of one frame, without None or 0, got {raw.shape}. The size of "
            "each file tells how many frames it has."
        )
    files = NpyFiles(find.as_list(paths), raw, remote)
    return open_source(files, ROOT if key is None else key, options)


@dataclass(frozen=True)
class NpyFiles:
    """The `ArrayFiles` that `open_npy` is given."""

    paths: find.Paths
    raw: RawArray | None = None
    remote: Remote | None = None
    _needed: list[SourceFile] = field(default_factory=list, init=False)
    """All that was found, if keys name files. Only these together give the same samples again."""

    @property
    def call(self) -> Call:
        return Call("npy", {"raw": self.raw})

    def index(self, query: Query) -> tuple[list[IndexedFile], list[str]]:
        kind = HEADERLESS if self.raw else NUMPY
        found = find.find_files(self.paths, kind, query.resources.open_files, self.remote)
        if found.oddly_named:
            find.warn_of_other_suffixes(found.oddly_named)
        files: list[IndexedFile] = []
        problems, skipped = list[str](), list[str]()
        outcomes = _outcomes(list(self._jobs(found, query)), query)
        damage = damage_in([each for each in outcomes if isinstance(each, NpyFile)])
        for outcome in outcomes:
            try:
                if isinstance(outcome, DataError):
                    raise outcome
                if isinstance(outcome, NpyFile):
                    if outcome in damage:
                        raise damage[outcome]
                    outcome.check_unpacked_size(query.framed, query.resources.tiles.budget)
                files.append(outcome)
            except DataError as error:
                may_skip = query.skip_damaged and isinstance(error, DamageError)
                (skipped if may_skip else problems).append(str(error))
        if not files:
            raise report_all(problems + skipped)
        refuse_other_members(files, query.lookups)
        if skipped:
            message = f"Skipped {len(skipped)} damaged files:\n  " + listing(skipped, "\n  ", 1000)
            warnings.warn(message, DataWarning, stacklevel=callers_level())
        return files, problems

    def _jobs(self, found: find.Found, query: Query) -> Iterator[Callable[[], IndexedFile]]:
        """Yields a function that indexes each file, or each set of files that keys pair."""
        plain: Sequence[SourceFile] = ()
        if all(lookup.paths == (ROOT,) for lookup in query.lookups):
            _check_names(found, not query.framed)
        else:
            plain = [file for file in found if self.raw or not _is_archive(file)]
        folders, named = folders_of(plain, query.lookups), set(plain)
        self._needed[:] = found if folders else ()
        for file in found:
            if file in folders:
                yield from folders[file].parts(query, self.raw)
            elif file not in named:
                yield partial(NpyFile, file, query.lookups, self.raw)

    def opener(self, files: list[SourceFile]) -> Callable[..., Source]:
        paths = find.local_names(self._needed or files) or self.paths
        return partial(open_npy, paths, raw=self.raw, remote=self.remote)


def _check_names(found: find.Found, are_samples: bool) -> None:
    """Refuses or warns of files that are about to be joined, and may hold different things."""
    stems, searches = [*map(stem_of, found)], collections.defaultdict(list)
    refuse_pairs(stems, _JOINING)
    for file, stem in zip(found, stems, strict=True):
        if file.name in found.searches:
            searches[found.searches[file.name]].append(stem)
    for names in searches.values():
        warn_of_unlike_names(names, are_samples, _JOINING)


def _is_archive(file: SourceFile) -> bool:
    name = file.name.lower()
    return name.endswith(".npz") or (not name.endswith(".npy") and is_npz(file))


def _outcomes(jobs: list[Callable[[], IndexedFile]], query: Query) -> list[IndexedFile | DataError]:
    """Runs the jobs, on threads if storage keeps them waiting."""
    outcomes: list[Any] = [None] * len(jobs)

    def run(some: slice) -> None:
        for number in range(some.start, some.stop):
            try:
                outcomes[number] = jobs[number]()
            except DataError as error:
                outcomes[number] = error
            bar.update()

    with progress_bar("Indexing", len(jobs), "files") as bar:
        Overlap(query.resources.io_pool).run(run, len(jobs), _FILES_AT_ONCE)
    return outcomes
