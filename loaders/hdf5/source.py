"""`open_hdf5`: HDF5 files as a `Source`, without TensorFlow."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import h5py
from numpy.typing import DTypeLike

from crossfeed.loaders.arrays.cutting.patches import Patches
from crossfeed.loaders.arrays.cutting.windows import Edges
from crossfeed.loaders.arrays.fields import Channels, Selector
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.indexing.unwritten import MissingChunks
from crossfeed.loaders.arrays.opening import Options, Query, open_source
from crossfeed.loaders.core.fingerprint import Call
from crossfeed.loaders.core.source import Source
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.find import Paths, as_list, find_files, local_names
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.hdf5.finding import HDF5
from crossfeed.loaders.hdf5.index import index_files
from crossfeed.loaders.limits import Limits

_SHARED = Options.__annotations__


def open_hdf5(
    paths: Paths,
    key: Any,
    *,
    axis: int | None = 0,
    frames: int | None = None,
    stride: int = 1,
    iterate: Sequence[int] = (),
    select: Mapping[int, Selector] | None = None,
    dtype: DTypeLike | None = None,
    decode: bool = False,
    channels: Channels | None = None,
    shift: int | None = None,
    skip_frames: int = 0,
    max_frames: int | None = None,
    edges: Edges = None,
    groups: str | Iterable[str] | None = None,
    join: bool | str = False,
    gaps: Literal["error", "break"] = "error",
    patches: Patches | None = None,
    short: Literal["error", "skip"] = "error",
    shapes: Literal["same", "pad", "ragged"] = "same",
    conventions: bool | None = None,
    missing_chunks: MissingChunks = "warn",
    file_filter: Callable[[h5py.File], Any] | None = None,
    skip_damaged: bool | Literal["files", "samples"] = False,
    limits: Limits | None = None,
    remote: Remote | None = None,
) -> Source:
    """Opens HDF5 datasets as a source of numbered samples. It imports no framework.

    By default a sample is one entry along axis 0, exactly as stored. No window of frames crosses
    a group, nor a file unless they are joined.

        source = open_hdf5("train/", ("images", "labels"))
        image, label = source[0]

    Args:
        paths: A file, folder, glob or URL, or a list of them.
        key: A dataset's name, a `Field`, an `Attribute`, an `Origin` or a `FrameMask`; or tuples
            and dicts of them, whose structure the elements then have.
        axis, frames, stride, iterate, select, dtype, decode, channels: As in `Field`, for the keys
            that are plain strings.
        shift: Frames from one window's anchor to the next. By default windows do not overlap, or
            with `edges` every frame anchors one.
        skip_frames: Frames to pass over at the start of each file, group or joined series.
        max_frames: Use at most this many frames after those.
        edges: What a window holds before its first usable frame and after its last: "repeat" that
            frame, or "fill" in `pad_value`. A pair sets each side, and there None drops the
            windows that cross it. It also pads a volume that is smaller than a patch.
        groups: Use only these matches of the key's wildcards: a list of names, or the path of a
            dataset of names. They keep the file's order.
        join: True makes one series of the files in their order, so that windows cross them. The
            name of a time coordinate also sorts and checks them. Both imply `conventions`.
        gaps: What to do where that coordinate skips a step. "break" lets no window cross there.
        patches: Cut boxes from each sample, as a `Patches` says.
        short: What to do about a file, group or volume that is too small for one sample: raise an
            "error", or "skip" it.
        shapes: "pad" or "ragged" lets samples differ in shape, and batches them in that way.
        conventions: Deliver what netCDF, MATLAB, AnnData, pandas or NWB means by the values, in
            the same terms for all files. False gives what h5py reads, and so does None, with a
            warning if that is not what they mean.
        missing_chunks: What to do about chunks that were never written: "fill" them as h5py does,
            "warn" too unless the dataset names a fill value, or raise an "error".
        file_filter: Gets each open `h5py.File`, and says whether to use it.
        skip_damaged: Warn of damage and go on: "files" that cannot be indexed, or "samples" that
            cannot be read too. True means "samples", with which the length is unknown.
        limits: Budgets of memory, threads and open files.
        remote: Options for URLs.

    Raises:
        DataError: For damaged or unfit data: here if it can be known, or else when it is read.
        FileNotFoundError: If a path is missing or holds no HDF5 files.
    """
    given: Any = {name: value for name, value in locals().items() if name in _SHARED}
    if not (file_filter is None or callable(file_filter)):
        raise TypeError(f"file_filter must be a function of an h5py.File, got {file_filter!r}")
    return open_source(Hdf5Files(as_list(paths), file_filter, remote), key, given)


@dataclass(frozen=True)
class Hdf5Files:
    """The `ArrayFiles` that `open_hdf5` is given."""

    paths: Paths
    file_filter: Callable[[h5py.File], Any] | None = None
    remote: Remote | None = None
    call = Call("hdf5", {})

    def index(self, query: Query) -> tuple[list[IndexedFile], list[str]]:
        open_files = query.resources.open_files
        sources = find_files(self.paths, HDF5, open_files, self.remote)
        options = self.file_filter, query.skip_damaged, query.conventions, query.framed
        return index_files(sources, query.lookups, open_files, *options)

    def opener(self, files: list[SourceFile]) -> Callable[..., Source]:
        # A filter is often a lambda, which would not pickle, and local files need it no more.
        if chosen := local_names(files):
            return partial(open_hdf5, chosen)
        return partial(open_hdf5, self.paths, file_filter=self.file_filter, remote=self.remote)
