"""`load_images`: a labelled image set, standardised or whitened, with the way back."""

import dataclasses
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import PIL
import tensorflow as tf

from crossfeed import __version__
from crossfeed.image_sets.preprocessing import (
    Images,
    Preprocessing,
    Recipe,
    read_preprocessing,
    write_preprocessing,
)
from crossfeed.loaders import arguments
from crossfeed.loaders.core.fingerprint import Call, Fingerprint
from crossfeed.loaders.core.ordering.order import Order, Shuffle
from crossfeed.loaders.files.cache_folder import cache_folder
from crossfeed.loaders.images import store as stores
from crossfeed.loaders.images.collection import Snapshot
from crossfeed.loaders.images.pixels import Batch, Pixels, Shape, common_shape
from crossfeed.loaders.images.presets import Preset
from crossfeed.loaders.images.sources import open_source
from crossfeed.loaders.images.splits import InMemory, InRecords, OnDemand, Served, joined
from crossfeed.loaders.images.store import Store, digest
from crossfeed.loaders.images.tfds_builders import Location
from crossfeed.loaders.limits import Limits, checked_limits
from crossfeed.loaders.torch_keywords import translating_torch_keywords
from crossfeed.zca.blocks import DEFAULT_MEMORY_BYTES, BlockLayout
from crossfeed.zca.transform import checked_regularization

# How fingerprints spell each way of serving a split, and how their version 1 did.
_STORAGE: dict[type, tuple[str, str]] = {
    InMemory: ("memory", "InMemory"),
    InRecords: ("records", "InRecords"),
    OnDemand: ("files", "OnDemand"),
}


@dataclass(frozen=True)
class ImageInfo:
    """Describes an image set. The sizes count images over all shards."""

    name: str
    image_shape: Shape
    class_names: tuple[str, ...] = field(repr=False)
    train_size: int
    test_size: int
    preprocess: Literal["standard", "zca"] | None

    @property
    def num_classes(self) -> int:
        """The number of `class_names`."""
        return len(self.class_names)

    @property
    def prototype_scale(self) -> float:
        """Returns FRePo's sqrt(3 * resolution**2). The 3 stays for grey images."""
        return math.sqrt(3 * self.image_shape[0] * self.image_shape[1])


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Holds the splits that `load_images` returns.

    Attributes:
        train, test: Datasets of `(image, label)` with a known length: float32 (height, width,
            channels) and int64. `test` is None if no held-out split has labels.
        info: The shape, the classes and the sizes.
        preprocessing: The function from [0, 1] to what the datasets yield, with its `inverse`.
    """

    train: tf.data.Dataset
    test: tf.data.Dataset | None
    info: ImageInfo
    preprocessing: Preprocessing
    _served: dict[str, Served] = field(repr=False)

    def arrays(self, split: Literal["train", "test"] = "train") -> Batch:
        """Returns a whole split as new NumPy images and labels, unshuffled and unsharded."""
        return self._served[arguments.choice("split", split, list(self._served))].arrays()


@translating_torch_keywords
def load_images(
    source: Location,
    *,
    resolution: int | None = None,
    preprocess: Literal["auto", "standard", "zca"] | None = "auto",
    channels: Literal[1, 3] | None = None,
    data_dir: Location | None = None,
    download: bool = True,
    regularization: float = 0.1,
    block_size: int | None = None,
    checkerboard: bool | None = None,
    shared_block: bool | None = None,
    memory_bytes: int = DEFAULT_MEMORY_BYTES,
    cache: bool = True,
    batch_size: int | None = None,
    drop_remainder: bool = False,
    shuffle: Shuffle = False,
    seed: int | None = None,
    num_shards: int = 1,
    shard_index: int = 0,
    limits: Limits | None = None,
) -> ImageSet:
    """Loads a classification set, scaled to [0, 1] and then preprocessed.

        data = load_images("cifar10", batch_size=256, shuffle=True)
        pictures = data.preprocessing.inverse(prototypes)

    Args:
        source: A preset's or TFDS's name, a prepared TFDS folder, or a folder of `train/` and
            `test/` or `val/` with a subfolder per class.
        resolution: Crop each image to its central square, and area-resize it to this side. By
            default the preset's, or the images' own size. Images of varying size need it.
        preprocess: None, "standard", or "zca", which standardises and then whitens. "auto" is a
            preset's own, or else None.
        channels: By default 1 if every image is grey, and otherwise 3.
        data_dir, download: Where named datasets are kept, and whether to fetch a missing one. By
            default TFDS's folder, or the cache folder for archives.
        regularization, block_size, checkerboard, shared_block, memory_bytes: As in `ZCA.fit`.
            None leaves the blocks to the preset.
        cache: Keep the fitted preprocessing and the processed splits in the cache folder.
        batch_size, num_shards, shard_index: As in `Batches`, for both splits.
        drop_remainder, shuffle, seed: Likewise, for the training split alone. All ranks must pass
            the same seed, or their shards overlap.
        limits: Splits that together fit `cache_bytes` are served from memory. `item_bytes` bounds
            an image, and `threads` the decoding.

    Raises:
        DataError: For an unfit layout or an undecodable image, which it names.
        FileNotFoundError: For a missing dataset, with `download=False`.
    """
    evaluation = Order(batch_size, num_shards=num_shards, shard_index=shard_index)
    training = Order(batch_size, drop_remainder, shuffle, seed, num_shards, shard_index)
    limits = checked_limits(limits)
    resolution = arguments.optional_integer("resolution", resolution, 1)
    depth = arguments.choice(
        "channels", arguments.optional_integer("channels", channels), (None, 1, 3)
    )
    arguments.choice("preprocess", preprocess, ("auto", None, "standard", "zca"))
    arguments.integer("memory_bytes", memory_bytes, 1)
    arguments.flag("cache", cache)
    whitening = _Whitening(regularization, block_size, checkerboard, shared_block)

    name, collection, preset = open_source(
        source, data_dir, arguments.flag("download", download), limits
    )
    kind = (preset.preprocess if preset else None) if preprocess == "auto" else preprocess
    if kind != "zca" and preprocess == "auto" and whitening != _Whitening():
        raise ValueError(f"{name!r} is not whitened by default. Pass preprocess='zca' as well.")
    resolution = resolution or (preset.resolution if preset else None)
    snapshot = Snapshot(collection)
    home = cache_folder().absolute() / stores.FOLDER
    home /= digest(snapshot.digest, __version__, PIL.__version__)
    store = Store(home if cache and snapshot.is_reliable else None, snapshot.check_unchanged)

    shape: Shape = store.get(
        f"shape-{digest(resolution, depth)}",
        lambda: common_shape(collection, resolution, depth, limits),
        lambda folder, found: (folder / "shape.json").write_text(json.dumps(found)),
        lambda folder: tuple(json.loads((folder / "shape.json").read_text())),
    )
    if 4 * math.prod(shape) > limits.item_bytes:
        raise ValueError(f"Images of shape {shape} exceed item_bytes. Pass a lower resolution.")
    recipe = Recipe.identity(shape[2])
    if kind is not None:
        known = (preset.mean, preset.std) if preset and len(preset.mean) == shape[2] else None
        options = whitening.options(shape, preset, memory_bytes) if kind == "zca" else None
        recipe = Recipe(known, options)
    settings = shape, resolution is not None, dataclasses.asdict(recipe)
    pixels = {
        split: Pixels(encoded, shape, resolution is not None, collection.upright, limits)
        for split, encoded in collection.splits.items()
    }
    processing = _Processing(pixels, store, digest(*settings), recipe, memory_bytes)

    served = {split: processing.served(split) for split in pixels}
    files = [file for split in collection.splits.values() for file in split.files]
    selections = [split.selection for split in collection.splits.values()]
    datasets = {}
    for split, order in zip(served, (training, evaluation), strict=False):
        # Only records have blocks to shuffle by.
        storage = _STORAGE[type(served[split])] if order.shuffle == "blocks" else (None, None)
        given = {"split": split, "selection": selections, "processing": settings}
        call = Call("images", {**given, "storage": storage[0]})
        fingerprint = Fingerprint(files, (call,), ("images", *given.values(), storage[1]))
        datasets[split] = served[split].dataset(fingerprint, order)
    sizes = [pixels[split].split.size if split in pixels else 0 for split in ("train", "test")]
    info = ImageInfo(name, shape, collection.class_names, sizes[0], sizes[1], kind)
    return ImageSet(datasets["train"], datasets.get("test"), info, processing.fitted, served)


@dataclass(frozen=True)
class _Whitening:
    """Holds the ZCA options as they were given."""

    regularization: float = 0.1
    block_size: int | None = None
    checkerboard: bool | None = None
    shared_block: bool | None = None

    def __post_init__(self) -> None:
        checked_regularization(self.regularization)
        arguments.optional_integer("block_size", self.block_size, 1)
        for name in ("checkerboard", "shared_block"):
            if getattr(self, name) is not None:
                arguments.flag(name, getattr(self, name))

    def options(self, shape: Shape, preset: Preset | None, memory_bytes: int) -> dict[str, Any]:
        """Completes the options from the preset, and checks them before any image is decoded."""
        own = preset.block_size if preset else None
        size = int(self.block_size) if self.block_size else None
        if size is None and own and shape[0] > own:
            size = own
        checkerboard, shared = (
            bool(own and size) if given is None else bool(given)
            for given in (self.checkerboard, self.shared_block)
        )
        BlockLayout(shape, size, checkerboard, shared).check_fits(memory_bytes)
        blocks = {"block_size": size, "checkerboard": checkerboard, "shared_block": shared}
        return {"regularization": float(self.regularization), **blocks}


class _Processing:
    """Fits the preprocessing and applies it, unless the store has the results."""

    def __init__(
        self, pixels: dict[str, Pixels], store: Store, key: str, recipe: Recipe, memory_bytes: int
    ) -> None:
        self._pixels, self._store, self._key = pixels, store, key
        train = pixels["train"]
        total = sum(each.split.size for each in pixels.values())
        self._is_small = total * (4 * math.prod(train.shape) + 8) <= train.limits.cache_bytes
        self._decoded: dict[str, Batch] = {}
        self.fitted = store.get(
            f"preprocessing-{key}",
            lambda: recipe.fit(self._training_pass, memory_bytes),
            write_preprocessing,
            read_preprocessing,
        )

    def served(self, split: str) -> Served:
        if self._is_small:
            name = f"{split}-arrays-{self._key}"
            return self._store.get(
                name, lambda: self._in_memory(split), lambda to, made: made.write(to), InMemory.open
            )
        pixels, name = self._pixels[split], f"{split}-records-{self._key}"
        fresh = OnDemand(pixels, self.fitted)

        def read(folder: Any) -> Served:
            return InRecords(folder, pixels.split.size, pixels.shape, pixels.limits)

        found: Served = self._store.get(name, lambda: fresh, lambda to, _: fresh.write(to), read)
        folder = self._store.kept(name)
        return read(folder) if found is fresh and folder else found

    def _training_pass(self) -> Iterator[Images]:
        if self._is_small:
            return iter(self._pieces("train"))
        return (images for images, _ in self._pixels["train"].batches())

    def _pieces(self, split: str) -> list[Images]:
        """Returns views of the decoded split, cut as `Pixels.batches` would cut it."""
        pixels = self._pixels[split]
        if split not in self._decoded:
            self._decoded[split] = joined(pixels.batches(), pixels.split.size, pixels.shape)
        images = self._decoded[split][0]
        return np.split(images, range(pixels.batch_size, len(images), pixels.batch_size))

    def _in_memory(self, split: str) -> InMemory:
        for piece in self._pieces(split):
            piece[...] = self.fitted(piece)
        return InMemory(*self._decoded.pop(split))
