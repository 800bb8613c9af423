"""Write the samples of HDF5 files as TFRecord, and read them back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optree

import crossfeed as cf
from crossfeed.cli.commands.convert import Plan, Request
from crossfeed.cli.data import Data
from crossfeed.cli.digests import digest_of, mismatch
from crossfeed.cli.hdf5.contents import read_contents
from crossfeed.cli.hdf5.selection import Choice, choose, read_samples
from crossfeed.cli.hdf5.writing import check_mark
from crossfeed.cli.terminal import RefusalError, counted, import_tensorflow
from crossfeed.errors import listing, report_all
from crossfeed.loaders.hdf5.opening import opened
from crossfeed.loaders.progress import progress_bar
from crossfeed.loaders.tfrecord.names import shard_names
from crossfeed.loaders.tfrecord.writing.earlier_shards import stale_shards
from crossfeed.loaders.tfrecord.writing.suffixes import compression_for

COMPRESSIONS = ("none", "gzip", "zlib")
_DRAFT = "draft"  # It has no suffix, which would choose a compression.
_READ_BYTES, _MAX_SAMPLES_READ = 2**24, 256


def plan(data: Data, request: Request) -> Plan:
    target, shards = request.target, request.num_shards
    drafts, names = (
        shard_names(stem, shards) if shards > 1 else [stem] for stem in (_DRAFT, target.name)
    )
    finals = dict(zip(drafts, map(target.with_name, names), strict=True))
    compression = compression_for(target.name, request.compression)

    def write(folder: Path) -> list[str]:
        contents = read_contents(data.files, data.axis)
        if contents.unopened:
            raise report_all(contents.unopened)
        for file in data.files:
            with opened(file) as handle:
                check_mark(handle, file.name)
        choice = choose(data, contents)
        if lacking := sorted({*contents.files} - {*choice.keys[0].files}):
            key = choice.keys[0].name
            raise RefusalError(f"{key!r} is not in {listing(lacking)}. Leave those out of SRC.")
        codec = None if compression == "none" else compression
        count = _write(choice, folder / _DRAFT, codec, shards)
        lines = [f"{counted(count, 'record')} of {listing(choice.names)}."]
        if choice.left_out and not data.wanted:
            lines.append(f"Left out, as they do not pair with those: {listing(choice.left_out)}.")
        return lines + [f"Left out: {problem}" for problem in contents.problems if not data.wanted]

    return Plan(finals, write, stale_shards(target, finals.values(), request.overwrite))


def _write(choice: Choice, draft: Path, compression: Any, shards: int) -> int:
    """Writes and verifies the records, and returns their number."""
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
    step = max(1, min(_MAX_SAMPLES_READ, _READ_BYTES // max(reader.sample_bytes, 1)))
    # A sum, because shards are read back in another order.
    written = 0
    with progress_bar("Converting", 2 * reader.size, "samples", at_once=True) as bar:
        with cf.TFRecordWriter(draft, compression=compression, num_shards=shards) as writer:
            for example in map(_flat, read_samples(reader, range(reader.size), step)):
                writer.write(example)
                written += digest_of(example)
                bar.update()
        import_tensorflow()
        for example in cf.Loader(cf.load_tfrecord(writer.paths), "numpy"):
            written -= digest_of(example)
            bar.update()
    if written:
        raise mismatch("The TFRecord")
    return reader.size


def _flat(tree: Any) -> dict[str, Any]:
    """Flattens nested dicts, so that the members of a compound become `key/member`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{member}": each for member, each in _flat(value).items()}
        else:
            flat[name] = value
    return flat
