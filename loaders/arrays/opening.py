"""Open the files of any array format as a `Source`, with the options that all formats share."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypedDict

from numpy.typing import DTypeLike

from crossfeed.errors import DataError
from crossfeed.loaders import arguments
from crossfeed.loaders.arrays.cutting.groups import GroupChooser, checked_groups
from crossfeed.loaders.arrays.cutting.patches import Patches
from crossfeed.loaders.arrays.cutting.segments import warn_of_mixed_datasets
from crossfeed.loaders.arrays.cutting.series import Joiner
from crossfeed.loaders.arrays.cutting.table import SampleTable
from crossfeed.loaders.arrays.cutting.volumes import Volumes, as_whole_volumes
from crossfeed.loaders.arrays.cutting.windows import Edges, Windows, checked_edges
from crossfeed.loaders.arrays.fields import Channels, Field, Selector
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.indexing.lookups import warn_of_passed_over
from crossfeed.loaders.arrays.indexing.unwritten import MissingChunks, check_written
from crossfeed.loaders.arrays.keys import Keys
from crossfeed.loaders.arrays.meanings.comparison import settle_meanings
from crossfeed.loaders.arrays.reading.reader import ArrayReader
from crossfeed.loaders.arrays.source import ArraySource
from crossfeed.loaders.arrays.sparse.budgets import reserve_memory
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.storage.layouts import Lookup
from crossfeed.loaders.core.fingerprint import Call
from crossfeed.loaders.core.source import Source
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.limits import Limits, checked_limits


class Options(TypedDict, total=False):
    """The keywords that every array format takes. `open_hdf5` describes them."""

    axis: int | None
    frames: int | None
    stride: int
    iterate: Sequence[int]
    select: Mapping[int, Selector] | None
    dtype: DTypeLike | None
    decode: bool
    channels: Channels | None
    shift: int | None
    skip_frames: int
    max_frames: int | None
    edges: Edges
    groups: str | Iterable[str] | None
    join: bool | str
    gaps: Literal["error", "break"]
    patches: Patches | None
    short: Literal["error", "skip"]
    shapes: Literal["same", "pad", "ragged"]
    conventions: bool | None
    missing_chunks: MissingChunks
    skip_damaged: bool | Literal["files", "samples"]
    limits: Limits | None


_MAX_REACH = 2**60
_OF_FIELDS = ("axis", "frames", "stride", "iterate", "select", "dtype", "decode", "channels")


class Query(NamedTuple):
    """Says what to find in each file."""

    lookups: Sequence[Lookup]
    resources: Resources
    conventions: bool | None = None
    skip_damaged: bool = False
    """Files that cannot be indexed are left out with a warning."""
    framed: Collection[int] = ()
    """The lookups whose datasets are cut into samples."""
    compares_groups: bool = False
    """`groups` or `join` looks at all groups of a file together, so no file may be divided."""


class Cutting(NamedTuple):
    """Holds the checked options that choose groups, join files and cut patches."""

    groups: str | tuple[str, ...] | None = None
    join: bool | str = False
    breaks_at_gaps: bool = False
    patches: Patches | None = None


class ArrayFiles(Protocol):
    """Stands for the files that one call names. Each array format implements this."""

    @property
    def call(self) -> Call:
        """The format's name, and those of its own arguments that decide the samples."""

    def index(self, query: Query) -> tuple[list[IndexedFile], list[str]]:
        """Returns the files that could be indexed, and a message for each one that could not."""

    def opener(self, files: list[SourceFile]) -> Callable[..., Source]:
        """Returns a function of a key and `Options` that pickles, and opens these files again."""


def open_source(files: ArrayFiles, key: Any, options: Options) -> Source:
    """Checks the options, indexes the files, and numbers their samples."""
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise TypeError(f"open_{files.call.name}() got an unexpected keyword {unknown[0]!r}")
    given: dict[str, Any] = dict(options)
    defaults = {name: given.pop(name) for name in _OF_FIELDS if name in given}
    keys = Keys(key, {**defaults, "select": defaults.get("select") or {}})
    cutting = _cutting(keys, options)
    windows = _windows(keys, options)
    given["groups"] = cutting.groups  # An iterator has been used up.
    shapes = arguments.choice("shapes", options.get("shapes", "same"), ("same", "pad", "ragged"))
    conventions = arguments.choice("conventions", options.get("conventions"), (None, False, True))
    if cutting.join and conventions is None:  # Packed numbers of two files are not one series.
        conventions = True
    missing_chunks = options.get("missing_chunks", "warn")
    arguments.choice("missing_chunks", missing_chunks, ("warn", "fill", "error"))
    skip_damaged = options.get("skip_damaged", False)
    arguments.choice("skip_damaged", skip_damaged, (False, True, "files", "samples"))
    if skip_damaged and skip_damaged != "files":
        skip_damaged = "samples"
    if skip_damaged and cutting.join is True:
        raise ValueError(
            "With join=True, leaving out a damaged file would close the gap unseen. Name a "
            "coordinate, as in join='time'."
        )
    reader = open_reader(
        files,
        keys,
        windows,
        checked_limits(options.get("limits")),
        shapes_vary=shapes != "same",
        conventions=conventions,
        missing_chunks=missing_chunks,
        skip_damaged=skip_damaged,
        cutting=cutting,
    )

    recipe = partial(files.opener(reader.files), keys.tree, **given)
    deciding = {
        "key": keys.tree,
        "shift": windows.step,
        "skip_frames": windows.skip or None,
        "max_frames": windows.limit,
        "short": windows.skip_short and "skip",
        "shapes": shapes != "same" and shapes,
        "conventions": bool(conventions),
        "skip_damaged": skip_damaged or False,
    }
    name, own = files.call.name, files.call.arguments
    version_1 = name, keys.tree, windows.in_version_1(), shapes, bool(conventions), skip_damaged
    later = {"edges": windows.edges, **cutting._asdict()}
    call = Call(name, {**deciding, **later, **own})
    pad = shapes == "pad"
    return ArraySource(reader, pad, recipe, call, None if any(later.values()) else version_1)


def _cutting(keys: Keys, options: Options) -> Cutting:
    join, patches = options.get("join", False), options.get("patches")
    join = join if join and isinstance(join, str) else arguments.flag("join", join)
    gaps = arguments.choice("gaps", options.get("gaps", "error"), ("error", "break"))
    if gaps == "break" and not isinstance(join, str):
        raise ValueError("Gaps are found in a coordinate, so name one, as in join='time'.")
    if not isinstance(patches, Patches | None):
        raise TypeError(f"patches must be a crossfeed.Patches, got {patches!r}")
    groups = checked_groups(options.get("groups"), keys.lookups)
    return Cutting(groups, join, gaps == "break", patches)


def _windows(keys: Keys, options: Options) -> Windows:
    fields = [field for field, _ in keys.fields]
    shift, short = options.get("shift"), options.get("short", "error")
    edges, lead = checked_edges(options.get("edges")), -min(0, *(each.offset for each in fields))
    apart = lead + max(1, *(field.offset + field.frame_count * field.stride for field in fields))
    windows = Windows(
        span=max(1, *(field.reach for field in fields)),
        step=arguments.optional_integer("shift", shift, 1) or (1 if edges else apart),
        lead=lead,
        edges=edges,
        skip=arguments.integer("skip_frames", options.get("skip_frames", 0), 0),
        limit=arguments.optional_integer("max_frames", options.get("max_frames"), 1),
        skip_short=arguments.choice("short", short, ("error", "skip")) == "skip",
    )
    if edges and max(lead, windows.span, windows.step) > _MAX_REACH:
        raise ValueError(f"With edges, a window can reach at most {_MAX_REACH} frames far.")
    _check_frames(keys.fields, bool(shift or windows.skip or windows.limit or options.get("join")))
    return windows


def _check_frames(fields: Sequence[tuple[Field, int]], are_counted: bool) -> None:
    if are_counted and all(field.is_whole for field, _ in fields):
        raise ValueError(
            "shift, skip_frames and max_frames count frames, and with axis=None there are none, "
            "nor any to join. To take a part of each dataset, pass select={0: slice(start, stop)}."
        )


def open_reader(
    files: ArrayFiles,
    keys: Keys,
    windows: Windows,
    limits: Limits,
    *,
    shapes_vary: bool = False,
    conventions: bool | None = None,
    missing_chunks: MissingChunks = "warn",
    skip_damaged: bool | str = False,
    cutting: Cutting = Cutting(),  # noqa: B008
) -> ArrayReader:
    """Indexes and checks the files. The options are those of `open_hdf5`."""
    resources, (groups, join, breaks_at_gaps, patches) = Resources(limits), cutting
    if patches and patches.foreground:
        keys.index_of(patches.foreground[0])
    choose = joiner = None
    if groups is not None:
        names = keys.lookup_of_dataset(groups) if isinstance(groups, str) else groups
        choose = GroupChooser(names, keys.lookups, resources)
    if join:
        time = keys.lookup_of_dataset(join) if isinstance(join, str) else None
        joiner = Joiner(time, breaks_at_gaps, windows, resources)
    framed = [lookup for field, lookup in keys.fields if field.axis is not None]
    lookups = [each._replace(by_convention=bool(conventions)) for each in keys.lookups]
    query = Query(lookups, resources, conventions, bool(skip_damaged), framed, bool(choose or join))
    indexed, problems = _index(files, query, cutting)
    fields = as_whole_volumes(keys.fields, patches, indexed[0]) if patches else keys.fields
    _check_frames(fields, bool(patches and (windows.skip or windows.limit or windows.step > 1)))
    table = SampleTable(indexed, lookups, fields, windows, problems, choose, joiner)
    warn_of_mixed_datasets(table.segments, lookups, fields)
    settle_meanings(table, conventions, shapes_vary)
    warn_of_passed_over((file.source.name, file.record) for file in indexed)
    reserve_memory(table, resources)
    if patches:
        table.cut_into(Volumes(table, patches))
    may_skip = skip_damaged == "samples"
    reader = keys.reader(table, resources, shapes_vary, may_skip, conventions is not False)
    check_written(table, missing_chunks)
    return reader


def _index(
    files: ArrayFiles, query: Query, cutting: Cutting
) -> tuple[list[IndexedFile], list[str]]:
    """Indexes the files. If a dataset that an option names is at fault, it names the option."""
    groups, join, _, patches = cutting
    labels = patches and patches.foreground and patches.foreground[0]
    meanings = {
        groups: f"groups={groups!r} must be the whole path of a dataset of names, such as "
        f"'mask/train'. For one group, pass groups=[{groups!r}].",
        join: f"join={join!r} must name the dataset of times.",
        labels if isinstance(labels, str) else None: "foreground must name a field or a dataset.",
    }

    def explained(message: str) -> str:
        own = (f"{text} " for path, text in meanings.items() if f"no dataset {path!r}" in message)
        return "".join(own) + message

    try:
        indexed, problems = files.index(query)
    except DataError as error:
        error.args = (explained(str(error)),)
        raise
    return indexed, [*map(explained, problems[:1]), *problems[1:]]
