"""Load data files into any training loop, with the same batches in each framework."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from crossfeed.errors import DataError, DataWarning
from crossfeed.moved_modules import MovedModules

if TYPE_CHECKING:
    from crossfeed import steps, testing, wormpose
    from crossfeed.adapters.batches import Batches
    from crossfeed.adapters.integrations.keras_backup import BackupLoader
    from crossfeed.adapters.integrations.ranks import auto_shard
    from crossfeed.adapters.integrations.service import Service
    from crossfeed.adapters.loader import Loader
    from crossfeed.image_sets.load import ImageInfo, ImageSet, load_images
    from crossfeed.image_sets.preprocessing import Preprocessing
    from crossfeed.loaders.arrays.cutting.patches import Patches
    from crossfeed.loaders.arrays.fields import Attribute, Field, FrameMask, Origin
    from crossfeed.loaders.arrays.raw_array import RawArray
    from crossfeed.loaders.core.containers import Ragged, Sparse
    from crossfeed.loaders.core.drawn_source import DrawnSource
    from crossfeed.loaders.core.python.objects import as_source
    from crossfeed.loaders.core.source import Source
    from crossfeed.loaders.core.statistics import Statistics
    from crossfeed.loaders.files.options import Remote
    from crossfeed.loaders.hdf5.load import load_hdf5
    from crossfeed.loaders.hdf5.source import open_hdf5
    from crossfeed.loaders.images.class_folders.source import open_image_folder
    from crossfeed.loaders.images.load_tfds import load_tfds
    from crossfeed.loaders.limits import Limits
    from crossfeed.loaders.npy.arrays import open_arrays
    from crossfeed.loaders.npy.source import open_npy
    from crossfeed.loaders.tfrecord.load import load_tfrecord
    from crossfeed.loaders.tfrecord.parsing.features import EncodedImage
    from crossfeed.loaders.tfrecord.source import open_tfrecord
    from crossfeed.loaders.tfrecord.writing.writer import TFRecordWriter, write_tfrecord
    from crossfeed.loaders.zarr.source import open_zarr
    from crossfeed.zca.transform import ZCA
    from crossfeed.zea.dataloader import make_dataloader

__version__ = "0.2.0"

__all__ = [
    "ZCA",
    "Attribute",
    "BackupLoader",
    "Batches",
    "DataError",
    "DataWarning",
    "DrawnSource",
    "EncodedImage",
    "Field",
    "FrameMask",
    "ImageInfo",
    "ImageSet",
    "Limits",
    "Loader",
    "Origin",
    "Patches",
    "Preprocessing",
    "Ragged",
    "RawArray",
    "Remote",
    "Service",
    "Source",
    "Sparse",
    "Statistics",
    "TFRecordWriter",
    "as_source",
    "auto_shard",
    "load_hdf5",
    "load_images",
    "load_tfds",
    "load_tfrecord",
    "make_dataloader",
    "open_arrays",
    "open_hdf5",
    "open_image_folder",
    "open_npy",
    "open_tfrecord",
    "open_zarr",
    "steps",
    "testing",
    "wormpose",
    "write_tfrecord",
]

# Names are imported on first use, so that `import crossfeed` loads no framework.
_SUBMODULES = ("steps", "testing", "wormpose")
_HOMES = {
    "Attribute": "loaders.arrays.fields",
    "BackupLoader": "adapters.integrations.keras_backup",
    "Batches": "adapters.batches",
    "DrawnSource": "loaders.core.drawn_source",
    "EncodedImage": "loaders.tfrecord.parsing.features",
    "Field": "loaders.arrays.fields",
    "FrameMask": "loaders.arrays.fields",
    "ImageInfo": "image_sets.load",
    "ImageSet": "image_sets.load",
    "Limits": "loaders.limits",
    "Loader": "adapters.loader",
    "Origin": "loaders.arrays.fields",
    "Patches": "loaders.arrays.cutting.patches",
    "Preprocessing": "image_sets.preprocessing",
    "Ragged": "loaders.core.containers",
    "RawArray": "loaders.arrays.raw_array",
    "Remote": "loaders.files.options",
    "Service": "adapters.integrations.service",
    "Source": "loaders.core.source",
    "Sparse": "loaders.core.containers",
    "Statistics": "loaders.core.statistics",
    "TFRecordWriter": "loaders.tfrecord.writing.writer",
    "ZCA": "zca.transform",
    "as_source": "loaders.core.python.objects",
    "auto_shard": "adapters.integrations.ranks",
    "load_hdf5": "loaders.hdf5.load",
    "load_images": "image_sets.load",
    "load_tfds": "loaders.images.load_tfds",
    "load_tfrecord": "loaders.tfrecord.load",
    "make_dataloader": "zea.dataloader",
    "open_arrays": "loaders.npy.arrays",
    "open_hdf5": "loaders.hdf5.source",
    "open_image_folder": "loaders.images.class_folders.source",
    "open_npy": "loaders.npy.source",
    "open_tfrecord": "loaders.tfrecord.source",
    "open_zarr": "loaders.zarr.source",
    "write_tfrecord": "loaders.tfrecord.writing.writer",
}

# TensorFlow reserves nearly all GPU memory at its first operation, which starves JAX and torch.
# Growing on demand leaves them room, and still lets a TensorFlow model train on the GPU.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

sys.meta_path.append(MovedModules())

if not TYPE_CHECKING:  # Hidden from type checkers, so that they still catch misspelt names.

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"crossfeed.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"crossfeed.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'crossfeed' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
