"""Write the samples of HDF5 files as TFRecord, and read them back."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import optree

import crossfeed as cf
from crossfeed.cli.arrays.commands import ArrayData
from crossfeed.cli.arrays.contents import sample_cost
from crossfeed.cli.arrays.selection import Choice, choose, read_samples
from crossfeed.cli.commands.convert import Plan, Request
from crossfeed.cli.digests import digest_of, mismatch
from crossfeed.cli.hdf5.writing import check_mark
from crossfeed.cli.terminal import RefusalError, counted, import_tensorflow
from crossfeed.cli.watchdog import working_on
from crossfeed.errors import DataWarning, listing, report_all
from crossfeed.loaders.arrays.reading.reader import ArrayReader
from crossfeed.loaders.hdf5.opening import opened
from crossfeed.loaders.progress import progress_bar
from crossfeed.loaders.tfrecord.names import shard_names
from crossfeed.loaders.tfrecord.writing.earlier_shards import stale_shards
from crossfeed.loaders.tfrecord.writing.suffixes import compression_for

COMPRESSIONS = ("none", "gzip", "zlib")
_DRAFT = "draft"  # It has no suffix, which would choose a compression.
_READ_BYTES, _MAX_SAMPLES_READ = 2**24, 256


def plan(data: ArrayData, request: Request) -> Plan:
    target, shards = request.target, request.num_shards
    drafts, names = (
        shard_names(stem, shards) if shards > 1 else [stem] for stem in (_DRAFT, target.name)
    )
    finals = dict(zip(drafts, map(target.with_name, names), strict=True))
    compression = compression_for(target.name, request.compression)
    codec = None if compression == "none" else compression

    def write(folder: Path) -> list[str]:
        written = data.guarded(lambda sound: _write(sound, folder / _DRAFT, codec, shards))
        _read_back(written)
        return written.lines

    return Plan(finals, write, stale_shards(target, finals.values(), request.overwrite))


class _Written(NamedTuple):
    paths: Sequence[Any]
    records: int
    digest: int  # A sum, because shards are read back in another order.
    lines: list[str]


def _write(data: ArrayData, draft: Path, compression: Any, shards: int) -> _Written:
    contents = data.contents()
    if unread := [*data.stopped, *contents.unopened]:
        raise report_all(unread)
    for file in data.files:
        with working_on(file.name), opened(file) as handle:
            check_mark(handle, file.name)
    choice = choose(data, contents)
    first = choice.keys[0]
    if lacking := sorted({*contents.files_for(first)} - {*first.files}):
        raise RefusalError(f"{first.name!r} is not in {listing(lacking)}. Leave those out of SRC.")
    if gaps := contents.gaps(choice.keys):
        warnings.warn(listing([*map(str, gaps)], " "), DataWarning, stacklevel=2)
    with working_on(size=sample_cost(choice.keys)):
        reader = _checked_reader(choice)
    step = max(1, min(_MAX_SAMPLES_READ, _READ_BYTES // max(reader.sample_bytes, 1)))
    digest = 0
    with (
        working_on(size=min(step * sample_cost(choice.keys), sum(k.size for k in choice.keys))),
        progress_bar("Converting", reader.size, "samples", at_once=True) as bar,
        cf.TFRecordWriter(draft, compression=compression, num_shards=shards) as writer,
    ):
        for example in map(_flat, read_samples(reader, range(reader.size), step)):
            writer.write(example)
            digest += digest_of(example)
            bar.update()
    lines = [f"{counted(reader.size, 'record')} of {listing(choice.names)}."]
    if not data.wanted:
        if choice.left_out:
            lines.append(f"Left out, as they do not pair with those: {listing(choice.left_out)}.")
        lines += [f"Left out: {problem}" for problem in contents.problems]
    return _Written(writer.paths, reader.size, digest, lines)


def _checked_reader(choice: Choice) -> ArrayReader:
    reader = choice.reader()
    leaves = _flat(reader.structure)
    if len(leaves) < len(optree.tree_leaves(reader.structure)):
        raise RefusalError("A key has the name of another's member. Leave one out with --key.")
    for name, leaf in leaves.items():
        if leaf.ragged_rows:
            raise RefusalError(
                f"A sample of {name!r} has rows of different lengths, which is no array. "
                "Choose the other keys with --key."
            )
    return reader


def _read_back(written: _Written) -> None:
    import_tensorflow()
    digest = 0
    with progress_bar("Reading back", written.records, "samples", at_once=True) as bar:
        for example in cf.Loader(cf.load_tfrecord(written.paths), "numpy"):
            digest += digest_of(example)
            bar.update()
    if digest != written.digest:
        raise mismatch("The TFRecord")


def _flat(tree: Any) -> dict[str, Any]:
    """Flattens nested dicts, so that the members of a compound become `key/member`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{member}": each for member, each in _flat(value).items()}
        else:
            flat[name] = value
    return flat
