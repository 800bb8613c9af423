"""The pinned pipelines by name, and the ways in which they are run."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

import crossfeed as cf
from tests.released import files
from tests.released.digests import digest

SEEDED = {"batch_size": 4, "shuffle": True, "seed": 7}
SAVED_AFTER = 2
"""States are saved after this many batches of a pass."""
_ENDLESS_BATCHES = 9  # These reach into the third repeat of the endless pipelines.


class Pipeline(NamedTuple):
    """A dataset, the options of the `Loader` around it, and how its batches are compared."""

    build: Callable[[Any], tf.data.Dataset]
    """It gets the folder of the data files."""
    options: dict[str, Any] | None = None
    grid: float | None = None
    """Floats that a CPU or a library may round differently are rounded to multiples of this."""
    endless: bool = False

    def loader(self, folder, backend="numpy"):
        return self.around(self.build(folder), backend)

    def around(self, dataset, backend="numpy"):
        return cf.Loader(dataset, backend, **(self.options or {}))

    def digest(self, batches, folder):
        """Read a loader's next pass, or the rest of an iterator, and return its digest."""
        batches = itertools.islice(batches, _ENDLESS_BATCHES if self.endless else None)
        return digest(batches, folder, self.grid)

    def then(self, step, **changes):
        return self._replace(build=lambda folder: step(self.build(folder)), **changes)

    def loaded(self, **options):
        return self._replace(options=options)


def epochs(pipeline, loader, folder):
    """Return the digests of two successive passes, and of one after `set_epoch`.

    The two epochs that follow are pinned along with the saved state.
    """
    found = {f"pass {number}": pipeline.digest(loader, folder) for number in range(2)}
    loader.set_epoch(5)
    found["set_epoch(5)"] = pipeline.digest(loader, folder)
    return found


def advance(loader, batches=SAVED_AFTER):
    """Begin a pass, and return the state after some batches along with the live iterator."""
    iterator = iter(loader)
    for _ in range(batches):
        next(iterator)
    return loader.state_dict(), iterator


def hdf5(key=("x", "id"), path="numbers", **options):
    return Pipeline(lambda folder: cf.load_hdf5(folder / path, key, **SEEDED | options))


def kinds(key, **options):
    return hdf5(key, "kinds.h5", **{"batch_size": 3, **options})


def records(path, **options):
    return Pipeline(lambda folder: cf.load_tfrecord(folder / path, **SEEDED | options))


def images(split="train", grid=None, **options):
    def build(folder):
        return getattr(cf.load_images(folder / "images", **SEEDED | options), split)

    return Pipeline(build, grid=grid)


def frames(path="frames", **options):
    options = {"batch_size": 3, "seed": 7, "wrap_in_keras": False, **options}
    return Pipeline(lambda folder: cf.make_dataloader(folder / path, **options))


def worms(is_train, seed=7):
    def build(folder):
        return cf.wormpose.get_tfrecord_dataset(folder / "worms", (4, 4), 4, 3, is_train, seed=seed)

    return Pipeline(build, endless=is_train)


def shard(index, count=2, batch_size=3):
    return {"num_shards": count, "shard_index": index, "batch_size": batch_size}


def prepared(**options):
    options = {"batch_size": 4, "training": True, "seed": 7, **options}
    return lambda dataset: cf.steps.prepare(dataset, **options)


def augmented(function, **options):
    return lambda dataset: cf.steps.augment(dataset, function, **{"seed": 7, **options})


def mixed(**options):
    return lambda dataset: cf.steps.mix(dataset, **{"num_classes": 3, "seed": 7, **options})


def cropped(seed=7, **options):
    return lambda dataset: cf.steps.resize(
        dataset, (2, 3), method="random_crop", seed=seed, **options
    )


def _add_keyed_noise(x, seed):
    return x + tf.cast(tf.random.stateless_uniform(tf.shape(x), seed, 0, 100, tf.int32), x.dtype)


def _add_noise(x):
    return x + tf.cast(tf.random.uniform(tf.shape(x), 0, 100, tf.int32), x.dtype)


def _doubled_in_python(ids):
    return tf.ensure_shape(tf.numpy_function(lambda values: 2 * values, [ids], tf.int32), [None])


def _flipped_by_keras(dataset):
    import keras

    return cf.steps.augment(dataset, keras.layers.RandomFlip(), seed=7)


def many_fields(last_offset=1):
    """Return a key whose text a state cuts at 200 characters, before `last_offset` is reached."""
    key = {f"window_{n}": cf.Field("x", frames=2, stride=n + 1, dtype="float64") for n in range(2)}
    key |= {f"column_{n}": cf.Field("x", select={1: [n]}) for n in range(2)}
    key["window_z"] = cf.Field("id", offset=last_offset)
    return key


def foreign_features():
    return {
        "weight": tf.io.FixedLenFeature([], tf.float32, default_value=-1.0),
        "tokens": tf.io.RaggedFeature(tf.int64),
        "depth": cf.RawArray("int16", (2, 3)),
        "photo": cf.EncodedImage((2, 3)),
        ...: None,
    }


_IDS = {"id": tf.io.FixedLenFeature([], tf.int64)}
_SAMPLES = {"batch_size": None, "shuffle": False, "seed": None}
_FEW_CHUNKS = cf.Limits(cache_bytes=200)  # The window of "blocks" then holds a part of the data.
_NO_MEMORY = cf.Limits(cache_bytes=0)
_ON_DEMAND = {"limits": _NO_MEMORY, "cache": False}
_CROP = {"resize_type": "random_crop", "image_size": (4, 5)}
# uint8 can leave this range, so checking it needs whole frames. Dividing by 128 is exact.
_RANGE = {"image_range": (0, 128), "normalization_range": (0, 1)}
_READER_CROP = {**_CROP, **_RANGE, "assert_image_range": False}
_GRAPH_CROP = {**_CROP, **_RANGE, "assert_image_range": True}
# Below a regularization of 0.01 the fit is in float64, and so hardly depends on the BLAS.
_ZCA = {"preprocess": "zca", "regularization": 0.008, "grid": 1 / 2}
_PICTURES = hdf5(("image", "label"))
_BITS = hdf5(("bits", "label"))

PIPELINES = {
    # These pin the order of HDF5 samples.
    "hdf5": hdf5(),
    "hdf5-in-order": hdf5(shuffle=False, seed=None),
    "hdf5-samples": hdf5(batch_size=None),
    "hdf5-drop-remainder": hdf5(drop_remainder=True),
    "hdf5-shard-0": hdf5(**shard(0)),
    "hdf5-shard-1": hdf5(**shard(1)),
    "hdf5-shard-in-order": hdf5(shuffle=False, seed=None, **shard(1)),
    "hdf5-blocks": hdf5(shuffle="blocks"),
    "hdf5-blocks-small-cache": hdf5(shuffle="blocks", limits=_FEW_CHUNKS),
    "hdf5-blocks-shard": hdf5(shuffle="blocks", limits=_FEW_CHUNKS, **shard(1)),
    "hdf5-repeat": hdf5(batch_size=16).then(lambda dataset: dataset.repeat(3)),
    "hdf5-repeat-then-batch": hdf5(**shard(1, 2, None)).then(lambda ds: ds.repeat(3).batch(7)),
    "hdf5-repeat-endless": hdf5(batch_size=6).then(lambda dataset: dataset.repeat(), endless=True),
    "hdf5-filter": hdf5(batch_size=None).then(lambda ds: ds.filter(lambda x, n: n > 4).batch(4)),
    # The state of a pipeline that calls Python holds a checksum of the epoch's first batch.
    "hdf5-python-map": hdf5("id").then(lambda dataset: dataset.map(_doubled_in_python)),
    "hdf5-skip-damaged": hdf5(skip_damaged=True),
    # These pin what a key can hold.
    "hdf5-windows": hdf5(frames=2, stride=2, shift=1, skip_frames=1, max_frames=9, short="skip"),
    "hdf5-axes": hdf5("image", iterate=(3,), select={2: slice(1, 5, 2)}, dtype="int16"),
    "hdf5-many-fields": hdf5(many_fields(), shift=1),
    "hdf5-virtual": hdf5("x", "virtual.h5"),
    "hdf5-dtypes": kinds(tuple(f"typed/{name}" for name in files.DTYPES)),
    "hdf5-strings": kinds({"text": "text", "code": "code"}),
    "hdf5-string-samples": kinds(("text", "code", "table"), batch_size=None),
    "hdf5-compound": kinds("table"),
    "hdf5-decoded": kinds("png", decode=True),
    "hdf5-origin-attribute": kinds(
        {
            "step": "runs/*/step",
            "origin": cf.Origin(),
            "run": (cf.Attribute("runs/*", "score"), cf.Attribute("runs/*", "robot")),
            "gain": cf.Field("runs/*/gain", axis=None),
        }
    ),
    "hdf5-ragged": kinds(("runs/*/line", "runs/*/grid"), shapes="ragged"),
    "hdf5-padded": kinds(("runs/*/line", cf.Field("runs/*/grid", pad_value=-1)), shapes="pad"),
    "hdf5-rows-ragged": kinds("rows"),
    "hdf5-rows-padded": kinds(cf.Field("rows", pad_value=-1), shapes="pad"),
    "hdf5-rows-windows": kinds("rows", frames=2, shift=1),
    # These pin the Loader's options. Shard 0 has 12 samples and shard 1 has 11.
    "last-drop": hdf5().loaded(last_batch="drop"),
    "last-pad": hdf5().loaded(last_batch="pad"),
    "last-pad-weighted": hdf5().loaded(last_batch="pad_weighted"),
    "last-pad-ragged": kinds(("rows", "text")).loaded(last_batch="pad"),
    "even-keep": hdf5(**shard(0)).loaded(even=True),
    "even-keep-smaller-shard": hdf5(**shard(1)).loaded(even=True),
    "even-drop": hdf5(**shard(0)).loaded(even=True, last_batch="drop"),
    "even-pad": hdf5(**shard(1)).loaded(even=True, last_batch="pad"),
    "even-samples": hdf5(**shard(0, 2, None)).loaded(even=True),
    "even-padded-shapes": kinds("rows", shapes="pad", **shard(0, 2, 2)).loaded(even=True),
    "even-ragged": kinds("rows", **shard(0, 2, 2)).loaded(even=True),
    # The last of five shards has 4 samples, and so a batch less than the first, which has 5.
    "even-pad-extra-batch": hdf5(**shard(4, 5, 2)).loaded(even=True, last_batch="pad"),
    "even-pad-weighted": hdf5(**shard(4, 5, 2)).loaded(even=True, last_batch="pad_weighted"),
    "channels-first": _PICTURES.loaded(channels_first=True),
    "channels-first-tree": hdf5(("image", "bits")).loaded(
        channels_first=(False, True), last_batch="pad"
    ),
    # These pin TFRecord.
    "records": records("plain"),
    "records-shard": records("plain", **shard(1)),
    "records-samples": records("plain", batch_size=None),
    "records-blocks": records("long.tfrecord", features=["id"], shuffle="blocks"),
    "records-blocks-shard": records("long.tfrecord", features=["id"], shuffle="blocks", **shard(1)),
    "records-features": records("foreign.tfrecord", features=foreign_features()),
    "records-sparse": records(
        "foreign.tfrecord", features={"tokens": tf.io.VarLenFeature(tf.int64)}
    ),
    "records-raw": records("foreign.tfrecord", features="raw"),
    "records-even": records("plain", **shard(0)).loaded(even=True),
    "stream-gzip": records("gzip"),
    "stream-gzip-in-order": records("gzip", shuffle=False, seed=None, **shard(1)),
    "stream-gzip-shard": records("gzip", shuffle_buffer=4, **shard(1)),
    "stream-zlib": records("zlib", shuffle_buffer=4),
    "stream-unscanned-shard": records("plain", features=_IDS, scan=False, **shard(1)),
    "graph-only": records("plain", graph_only=True),
    "graph-only-gzip-shard": records("gzip", graph_only=True, shuffle_buffer=4, **shard(1)),
    "graph-only-unscanned": records("gzip", features=_IDS, graph_only=True, scan=False),
    "wormpose-train": worms(is_train=True),
    "wormpose-evaluation": worms(is_train=False),
    # These pin load_images.
    "images-in-memory": images(),
    "images-on-demand": images(**_ON_DEMAND),
    "images-as-records": images(limits=_NO_MEMORY),
    "images-shard": images(**shard(1)),
    "images-test-split": images("test"),
    "images-blocks-in-memory": images(shuffle="blocks"),
    "images-blocks-on-demand": images(shuffle="blocks", **_ON_DEMAND),
    # At this resolution the records make more than one block.
    "images-blocks-as-records": images(
        shuffle="blocks", limits=_NO_MEMORY, resolution=128, grid=1 / 255, **shard(1)
    ),
    "images-standard": images(preprocess="standard", grid=1 / 16),
    "images-zca": images(**_ZCA),
    "images-zca-blocks": images(block_size=2, checkerboard=True, shared_block=True, **_ZCA),
    # These pin the random steps.
    "augment-seed": hdf5().then(augmented(_add_keyed_noise)),
    "augment-draws-shard": hdf5(**shard(1)).then(augmented(_add_noise, probability=0.5)),
    "augment-keras": _PICTURES.then(_flipped_by_keras),
    "mixup": _BITS.then(mixed(mixup_alpha=1.0), grid=1 / 64),
    "cutmix": _BITS.then(mixed(cutmix_alpha=1.0), grid=1 / 64),
    "mixup-or-cutmix": _BITS.then(mixed(mixup_alpha=0.5, cutmix_alpha=1.0), grid=1 / 64),
    "resize-random-crop": _PICTURES.then(cropped(batched=True)),
    "resize-random-crop-samples": hdf5("image", **shard(1, 2, None)).then(cropped()),
    "prepare": hdf5(**_SAMPLES).then(prepared()),
    "prepare-everything": hdf5(**_SAMPLES).then(
        prepared(shuffle_buffer=5, cache=True, repeat=2, augment=_add_noise, **shard(1))
    ),
    "prepare-shuffled-source": hdf5(batch_size=None).then(prepared()),
    "prepare-reader-crop": frames("large.h5", batch_size=None, **_READER_CROP).then(prepared()),
    "prepare-graph-crop": frames("large.h5", batch_size=None, **_GRAPH_CROP).then(prepared()),
    "prepare-reader-crop-in-order": frames(
        "large.h5", batch_size=None, shuffle=False, **_READER_CROP
    ).then(prepared()),
    "prepare-graph-crop-in-order": frames(batch_size=None, shuffle=False, **_CROP).then(prepared()),
    # These pin make_dataloader.
    "frames": frames(wrap_in_keras=True, **_RANGE),
    "frames-filenames": frames(return_filename=True, n_frames=2, overlapping_blocks=True),
    "frames-repeats-shard": frames(dataset_repetitions=3, limit_n_samples=11, **shard(1)),
    "frames-endless": frames(dataset_repetitions=-1, batch_size=4)._replace(endless=True),
    "frames-blocks": frames(shuffle="blocks", cache=True, n_frames=2, overlapping_blocks=True),
    "frames-resized-clips": frames(
        resize_type="resize", image_size=(4, 4), n_frames=2, overlapping_blocks=True
    ),
    "frames-augmentation": frames(augmentation=_add_noise, **shard(1, 2, 2)),
    "frames-center-crop": frames("large.h5", image_size=(4, 5)),
    "frames-small-crop": frames(**_CROP),
    "frames-reader-crop": frames("large.h5", **_READER_CROP),
    "frames-graph-crop": frames("large.h5", **_GRAPH_CROP),
    "frames-reader-crop-repeats-shard": frames(
        "large.h5", dataset_repetitions=2, **_READER_CROP, **shard(1)
    ),
    "frames-graph-crop-repeats-shard": frames(
        "large.h5", dataset_repetitions=2, **_GRAPH_CROP, **shard(1)
    ),
    "frames-sizes-crop": frames("sizes", **_CROP),
    "frames-sizes-crop-repeats-shard": frames("sizes", dataset_repetitions=2, **_CROP, **shard(1)),
}

UNSEEDED = {
    "unseeded-hdf5": hdf5(seed=None),
    "unseeded-hdf5-shard": hdf5(seed=None, **shard(1)),
    "unseeded-hdf5-blocks": hdf5(seed=None, shuffle="blocks", limits=_FEW_CHUNKS),
    "unseeded-even": hdf5(seed=None, **shard(0)).loaded(even=True),
    "unseeded-records": records("plain", seed=None),
    "unseeded-stream": records("gzip", seed=None),
    "unseeded-graph-only": records("gzip", seed=None, graph_only=True),
    "unseeded-wormpose": worms(is_train=True, seed=None),
    "unseeded-images": images(seed=None),
    # A state lists its seeds without names, so these pin which step gets which.
    "unseeded-steps": hdf5(("image", "label"), seed=None)
    .then(cropped(seed=None, batched=True))
    .then(augmented(_add_keyed_noise, seed=None)),
    "unseeded-cutmix": hdf5(("bits", "label"), seed=None).then(mixed(cutmix_alpha=1.0, seed=None)),
    "unseeded-prepare": hdf5(**_SAMPLES).then(prepared(seed=None, augment=_add_noise)),
    "unseeded-reader-crop": frames("large.h5", seed=None, **_READER_CROP),
    "unseeded-reader-crop-in-order": frames("large.h5", seed=None, shuffle=False, **_READER_CROP),
    "unseeded-graph-crop": frames("large.h5", seed=None, augmentation=_add_noise, **_GRAPH_CROP),
    "unseeded-sizes-crop": frames("sizes", seed=None, **_CROP),
}
"""Only the seeds in a saved state make these repeat themselves."""


def _reshardings(make):
    """Return ranks of two, three and again two shards, which take over from each other."""
    return make(**shard(0, 2, 2)), make(**shard(1, 3, 1)), make(**shard(0, 2, 3))


RESHARDED = {
    "resharded-hdf5": _reshardings(hdf5),
    "resharded-in-order": _reshardings(lambda **order: hdf5(shuffle=False, seed=None, **order)),
    "resharded-blocks": _reshardings(
        lambda **order: hdf5(shuffle="blocks", limits=_FEW_CHUNKS, **order)
    ),
    "resharded-even": _reshardings(lambda **order: hdf5(**order).loaded(even=True)),
    "resharded-pad": _reshardings(lambda **order: hdf5(**order).loaded(last_batch="pad")),
    "resharded-augment": _reshardings(lambda **order: hdf5(**order).then(augmented(_add_noise))),
    "resharded-records": _reshardings(lambda **order: records("plain", **order)),
    "resharded-images": _reshardings(images),
    "resharded-reader-crop": _reshardings(
        lambda **order: frames("large.h5", **_READER_CROP, **order)
    ),
}
"""Each of these three pipelines goes on from the state of the one before, within one epoch."""
