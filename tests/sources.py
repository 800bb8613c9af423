"""Small files with every kind of leaf, and a source over each."""

import collections
import io

import h5py
import numpy as np
from PIL import Image

import crossfeed as cf
from tests.support import aged, counting, write_h5

COUNT = 23
SPLIT = 10
"""The first of the two HDF5 files has this many samples."""
Pair = collections.namedtuple("Pair", "x y")
COMPOUND = np.dtype([("z", "<f4", (2,)), ("a", "<i2"), ("name", "S4")])


def image(number):
    return ((counting(2 + number % 3, 4, 3, dtype="int64") + number) % 256).astype("uint8")


def row(number):
    return np.arange(number % 4, dtype="int16") + number


def _png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return np.frombuffer(file.getvalue(), "uint8")


def write_files(folder):
    for part, numbers in enumerate((np.arange(SPLIT), np.arange(SPLIT, COUNT))):
        count = len(numbers)
        with h5py.File(write_h5(folder / "h5" / f"{part}.h5", {"n": numbers}), "a") as file:
            pixels = counting(count, 2, 3, 4, dtype="uint8", start=part)
            file.create_dataset("pixels", data=pixels, chunks=(4, 2, 3, 4), compression="gzip")
            file["weight"] = (numbers / 8).astype("float16")
            file["text"] = ["é" * (number % 3) for number in numbers]
            file["compound"] = np.array([([n, -n], n, b"ab") for n in numbers], COMPOUND)
            file["varying"] = counting(count, 2, 1 + 2 * part, 3, start=100 * part)
            file.attrs["sizes"] = np.arange(2 + part)
            rows = file.create_dataset("rows", (count,), h5py.vlen_dtype("int16"))
            grid = file.create_dataset("grid", (count, 2, 2), h5py.vlen_dtype("int16"))
            png = file.create_dataset("png", (count,), h5py.vlen_dtype("uint8"))
            for index, number in enumerate(numbers):
                rows[index], png[index] = row(number), _png(image(number))
                for i, j in np.ndindex(2, 2):
                    grid[index, i, j] = row(number + 2 * i + j)
        aged(folder / "h5" / f"{part}.h5")

    damaged = write_h5(folder / "damaged.h5", {"n": np.arange(COUNT)}, chunks=(2,), fletcher32=True)
    with h5py.File(damaged) as file:
        offsets = [file["n"].id.get_chunk_info(chunk).byte_offset for chunk in (1, 7)]
    with damaged.open("r+b") as file:
        for offset in offsets:
            file.seek(offset)
            file.write(b"\xff")
    aged(damaged)

    examples = (
        {"n": n, "name": f"no. {n}", "pixels": image(3 * n), "image": image(n), "row": row(n)}
        for n in range(COUNT)
    )
    aged(*cf.write_tfrecord(folder / "a.tfrecord", examples))
    return folder


def _sparse(folder):
    import tensorflow as tf

    path = folder / "sparse.tfrecord"
    if not path.exists():
        with tf.io.TFRecordWriter(str(path)) as writer:
            for number in range(COUNT):
                example = tf.train.Example()
                example.features.feature["row"].int64_list.value.extend(row(number))
                writer.write(example.SerializeToString())
    return cf.open_tfrecord(aged(path), features={"row": tf.io.VarLenFeature(tf.int64)})


def _hdf5(key, **options):
    return lambda folder: cf.open_hdf5(folder / "h5", key, **options)


def _records(features):
    return lambda folder: cf.open_tfrecord(folder / "a.tfrecord", features=features)


_VARYING = cf.Field("varying", pad_value=-1), ("rows", "grid", cf.Attribute("/", "sizes"))
HDF5 = {
    "numbers": _hdf5("n"),
    "pairs": _hdf5(Pair("pixels", "n")),
    "weighted": _hdf5(("pixels", {"b": "n", "a": "pixels"}, {"b": "weight", "a": "n"})),
    "windows": _hdf5(("pixels", "n"), frames=3, shift=2),
    "strings": _hdf5({"text": "text", "compound": "compound", "at": cf.Origin()}),
    "ragged": _hdf5(_VARYING, shapes="ragged"),
    "padded": _hdf5(_VARYING, shapes="pad"),
    "ragged images": _hdf5((cf.Field("png", decode=True), "n"), shapes="ragged"),
    "padded images": _hdf5((cf.Field("png", decode=True), "rows"), shapes="pad"),
    "rescaled": lambda folder: HDF5["padded"](folder).rescale((0, 400), fields=[0, (1, 1)]),
    "damaged": lambda folder: cf.open_hdf5(folder / "damaged.h5", ("n", "n"), skip_damaged=True),
}
RECORDS = {
    "dense records": _records(["pixels", "n", "name"]),
    "ragged records": _records(None),
    "raw records": _records("raw"),
    "sparse records": _sparse,
    "rescaled records": lambda f: _records(None)(f).rescale((0, 255), fields=["image", "n"]),
}
SOURCES = HDF5 | RECORDS
