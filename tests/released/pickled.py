"""The values whose pickles are pinned, built from public names."""

import datetime
from pathlib import PurePosixPath

import numpy as np
import tensorflow as tf

import crossfeed as cf
from tests.support import counting

IMAGES = np.random.RandomState(0).randint(0, 256, (60, 4, 4, 2)).astype("float32") / 256


def plain_values():
    """Return the values that compare with `==`. No address in them is ever contacted."""
    return {
        "field": cf.Field("x", frames=2, stride=2, offset=1, select={1: [2, 0]}, dtype="int16"),
        "field-defaults": cf.Field("id"),
        "attribute": cf.Attribute("runs/*", "score"),
        "origin": cf.Origin(),
        "limits": cf.Limits(cache_bytes=200, threads=2, open_files=3, reads_in_flight=1),
        "remote": cf.Remote(download=True, storage_options={"anon": True}),
        "raw-array": cf.RawArray("int16", (2, 3)),
        "encoded-image": cf.EncodedImage((2, 3)),
        "service": cf.Service("grpc://127.0.0.1:5050", patience=5),
        # One from `list_caches` would hold the paths of the machine that recorded it.
        "cache-info": cf.steps.CacheInfo(
            name="0123abcd",
            path=PurePosixPath("caches/0123abcd"),
            size_bytes=512,
            created=datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
            key="first",
            elements="int32",
            files=("a.h5",),
        ),
    }


def containers():
    rows = cf.Ragged(counting(6, dtype="int32"), np.array([0, 1, 3, 6]))
    return {
        "ragged": cf.Ragged(rows, np.array([0, 2, 3])),
        "sparse": cf.Sparse(np.array([[0, 1], [2, 0]]), counting(2, start=5), np.array([3, 2])),
    }


def whitenings():
    blocks = {"block_size": 2, "checkerboard": True}
    return {
        "zca": cf.ZCA.fit(IMAGES),
        "zca-blocks": cf.ZCA.fit(IMAGES, **blocks),
        "zca-shared-block": cf.ZCA.fit(IMAGES, shared_block=True, **blocks),
    }


def image_set(folder):
    return cf.load_images(folder / "images", preprocess="zca", block_size=2)


def first_of_two_shards():
    return cf.auto_shard(tf.distribute.InputContext(num_input_pipelines=2, input_pipeline_id=0))


def everything(folder):
    """Return every value by the name of its pickle."""
    loader = cf.Loader(cf.load_hdf5(folder / "numbers", "id", batch_size=4), "numpy")
    list(loader)
    images, transforms = image_set(folder), whitenings()
    # A transform keeps constants from its calls, so one that has been used may pickle differently.
    transforms["zca-blocks"](IMAGES)
    return {
        **plain_values(),
        **containers(),
        **transforms,
        "image-info": images.info,
        "preprocessing": images.preprocessing,
        "stats": loader.stats,
        "auto-shard": first_of_two_shards(),
    }
