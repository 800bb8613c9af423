"""The table of file formats. A format's code is named here, and imported only when it is needed."""

import functools
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True, eq=False)
class Format:
    name: str  # As in `--format` and in JSON.
    title: str  # As in messages.
    noun: str = "file"  # What one of them is called.
    suffix: str  # The usual ending of a file's name.
    signature: bytes = b""  # A file that starts with these bytes has this format.
    detection: str  # A module that is quick to import, with `find`, `has_name` and `has_content`.
    commands: str  # A subclass of `Data`.
    converters: Mapping[str, str] = field(default_factory=dict)  # A module for each target format.
    linked_files: str = ""  # A function that lists the other files that some files refer to.
    index: str = ""  # What `crossfeed cache` says of the format's stored index, if it has one.
    has_shards: bool = False  # Whether `name@N` and `--num-shards` apply.
    is_ragged: bool = False  # Whether `--pad` applies.
    is_folder: bool = False  # Then `detection` also has `is_one`, `may_be_part` and `finds_any`.
    gives_way: bool = False  # Beside a format that does not, these files are taken for extras.
    min_folders: int = 1  # If they lie in fewer, beside any other format, they are mere strays.

    @functools.cached_property
    def detector(self) -> Any:
        return pkgutil.resolve_name(self.detection)

    @property
    def data_class(self) -> Any:
        return pkgutil.resolve_name(self.commands)


_ROWS = [
    Format(
        name="hdf5",
        title="HDF5",
        suffix=".h5",
        signature=b"\x89HDF\r\n\x1a\n",
        detection="crossfeed.cli.hdf5.detection",
        commands="crossfeed.cli.hdf5.commands:Hdf5Data",
        converters={
            "hdf5": "crossfeed.cli.hdf5.rechunk",
            "tfrecord": "crossfeed.cli.hdf5.to_tfrecord",
        },
        linked_files="crossfeed.cli.hdf5.linked_files:linked_files",
        index="Where the datasets of HDF5 files lie",
    ),
    Format(
        name="tfrecord",
        title="TFRecord",
        suffix=".tfrecord",
        detection="crossfeed.cli.tfrecord.detection",
        commands="crossfeed.cli.tfrecord.commands:TFRecordData",
        converters={"hdf5": "crossfeed.cli.tfrecord.to_hdf5"},
        index="Where TFRecord records lie, and their schema",
        has_shards=True,
        is_ragged=True,
    ),
    Format(
        name="zarr",
        title="Zarr",
        noun="store",
        suffix=".zarr",
        detection="crossfeed.cli.zarr.detection",
        commands="crossfeed.cli.zarr.commands:ZarrData",
        is_folder=True,
        gives_way=True,
    ),
    Format(
        name="npy",
        title="NumPy",
        suffix=".npy",
        signature=b"\x93NUMPY",
        detection="crossfeed.cli.npy.detection",
        commands="crossfeed.cli.npy.commands:NpyData",
        index="Which members of .npz files passed their CRC",
        gives_way=True,
    ),
    Format(
        name="images",
        title="image",
        suffix=".jpg",
        detection="crossfeed.cli.image_folders.detection",
        commands="crossfeed.cli.image_folders.commands:ImageData",
        gives_way=True,
        min_folders=2,
    ),
]
FORMATS = {row.name: row for row in _ROWS}
