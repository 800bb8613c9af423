"""`write_tfrecord` and `TFRecordWriter`: dicts of arrays as standard Example records."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from crossfeed.loaders import arguments
from crossfeed.loaders.tfrecord.names import MAX_SHARDS, shard_names
from crossfeed.loaders.tfrecord.writing.encoding import ExampleEncoder
from crossfeed.loaders.tfrecord.writing.output import RecordOutput
from crossfeed.loaders.tfrecord.writing.suffixes import compression_for


class TFRecordWriter:
    """Writes examples one by one. The files appear when the `with` block ends without an error.

        with TFRecordWriter("train.tfrecord") as writer:
            writer.write({"image": image, "label": 3})

    The arguments are those of `write_tfrecord`. Afterwards, `paths` lists the files.
    """

    paths: list[str]
    """The names of the finished files."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        compression: Literal["GZIP", "ZLIB", "gzip", "zlib"] | None = None,
        num_shards: int = 1,
        overwrite: bool = False,
    ) -> None:
        name = os.path.expanduser(os.fsdecode(path))
        if "://" in name or not os.path.basename(name):
            raise ValueError(f"path must name a local file, got {path!r}")
        arguments.choice("compression", compression, (None, "GZIP", "ZLIB", "gzip", "zlib"))
        if arguments.integer("num_shards", num_shards, 1) > MAX_SHARDS:
            raise ValueError(f"num_shards must be at most {MAX_SHARDS}, got {num_shards}")
        self.paths = [name] if num_shards == 1 else shard_names(name, num_shards)
        self._name, chosen = name, compression_for(name, compression)
        self._compression = None if chosen == "none" else chosen.upper()
        self._overwrite = arguments.flag("overwrite", overwrite)
        self._output: RecordOutput | None = None

    def __enter__(self) -> Self:
        if self._output is not None:
            raise ValueError("The writer is already open.")
        stem, *paths = (Path(path).absolute() for path in (self._name, *self.paths))
        self._output = RecordOutput(stem, paths, self._compression, self._overwrite)
        self._encode = ExampleEncoder().encode
        return self

    def write(self, example: Mapping[str, Any]) -> None:
        """Adds one example to the next shard in turn."""
        if self._output is None:
            raise ValueError("The writer is not open. Call write inside its `with` block.")
        self._output.write(self._serialize(example))

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        output, self._output = self._output, None
        if output is not None:
            output.finish(keep=error_type is None)

    def _serialize(self, example: Mapping[str, Any]) -> bytes:
        return self._encode(example)


def write_tfrecord(
    path: str | os.PathLike[str],
    examples: Iterable[Mapping[str, Any]],
    *,
    compression: Literal["GZIP", "ZLIB", "gzip", "zlib"] | None = None,
    num_shards: int = 1,
    overwrite: bool = False,
) -> list[str]:
    """Writes Example records from which `load_tfrecord` restores each shape, dtype and value.

    A write that fails or is killed leaves nothing under the final name.

        paths = write_tfrecord("train.tfrecord", ({"x": x, "y": y} for x, y in zip(xs, ys)))

    Args:
        path: The file. Shards add `-00000-of-00008` to it, and are read back as `path@8`.
        examples: Dicts of arrays, scalars and strings, or an unbatched dataset of them. All have
            the same names, dtypes and ranks; sizes may differ.
        compression: None goes by the name: GZIP for `.gz` and `.gzip`, ZLIB for `.zlib`, `.zz` and
            `.z`, and otherwise none, which keeps random access, and with it a uniform shuffle. A
            name that promises another compression, such as `.zst`, gets a `DataWarning`.
        num_shards: Examples go to the shards in turn.
        overwrite: Replace existing files, and remove those that an earlier write to `path` made
            with another `num_shards`.

    Returns:
        The paths written.

    Raises:
        DataError: If an example differs from the first in its names, dtypes or ranks.
        FileExistsError: If a file exists, unless `overwrite`; or if `overwrite` would have to
            remove shards that crossfeed did not write.
    """
    if isinstance(examples, Mapping):
        raise TypeError("examples must yield one dict per example, but is itself a dict.")
    if arguments.is_endless(examples):
        raise ValueError("examples is an endless dataset. Use .take(n).")
    with TFRecordWriter(
        path, compression=compression, num_shards=num_shards, overwrite=overwrite
    ) as writer:
        for example in examples:
            writer.write(example)
    return writer.paths
