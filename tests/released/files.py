"""Where the fixtures lie, and how the data files among them were made.

Saved states hold a checksum of the data files' bytes, which another version of h5py, zlib or
Pillow would write differently. So the files are committed, and only `record` calls `write`.
"""

import gzip
import io
import shutil
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

import crossfeed as cf
from tests.support import counting, write_h5

FIXTURES = Path(__file__).parent / "fixtures"
DATA, PICKLES, PINNED = FIXTURES / "data", FIXTURES / "pickles", FIXTURES / "pinned.json"
DTYPES = "bool", "int64", "float16", "float64", "complex64"
# This layout takes less room than the earliest one, and every supported h5py reads it.
_COMPACT = "v110", "v110"


def unpack(parent):
    """Copy the data files into `parent`, inflate the packed one, and return their folder."""
    folder = Path(shutil.copytree(DATA, parent / "data")).resolve()
    packed = folder / "long.tfrecord.packed"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    return folder


def write():
    """Write all data files. They hold whole numbers, so that no CPU rounds them differently."""
    _write_numbers()
    _write_kinds()
    _write_frames()
    _write_records()
    _write_images()


def _pixels(seed, *shape):
    return np.random.RandomState(seed).randint(0, 128, shape).astype("uint8")


def _write_numbers():
    """Write 23 samples, which no batch size or number of shards divides."""
    (DATA / "numbers").mkdir(parents=True)
    for name, start, count in ("a.h5", 0, 13), ("b.h5", 13, 10):
        ids = counting(count, dtype="int32", start=start)
        datasets = {
            "id": ids,
            "x": counting(count, 3, start=3 * start),
            "label": ids % 3,
            "image": _pixels(start, count, 4, 6, 2),
            "bits": (_pixels(start, count, 4, 4, 1) % 2).astype("float32"),
        }
        with h5py.File(DATA / "numbers" / name, "w", libver=_COMPACT) as file:
            for key, values in datasets.items():
                file.create_dataset(key, data=values, chunks=(3, *values.shape[1:]))
    layout = h5py.VirtualLayout((23, 3), "float32")
    layout[:10] = h5py.VirtualSource("numbers/b.h5", "x", (10, 3))
    layout[10:] = h5py.VirtualSource("numbers/a.h5", "x", (13, 3))
    with h5py.File(DATA / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)


def _write_kinds():
    with h5py.File(DATA / "kinds.h5", "w", libver=_COMPACT) as file:
        file["text"] = np.array([f"é{'z' * n}" for n in range(11)], h5py.string_dtype())
        file["code"] = np.array([f"c{n * n}" for n in range(11)], "S4")
        # The fields are not in alphabetical order, which is the order that tf.nest would give.
        kind = [("weight", ">f4"), ("count", "i2"), ("name", "S3"), ("corner", "u1", (2,))]
        file["table"] = np.array([(n / 2, -n, f"n{n}", (n, 2 * n)) for n in range(11)], kind)
        rows = file.create_dataset("rows", (11,), h5py.vlen_dtype("int32"))
        for n in range(11):
            rows[n] = counting(n * 3 % 5, dtype="int32", start=10 * n + 1)
        for dtype in DTYPES:
            file[f"typed/{dtype}"] = (counting(11, 2) % 7).astype(dtype)
        pngs = file.create_dataset("png", (11,), h5py.vlen_dtype("uint8"))
        for n in range(11):
            pngs[n] = np.frombuffer(_png(_pixels(n, 2, 3, 3)), "uint8")
        for n, (count, height, width) in enumerate([(4, 1, 2), (3, 3, 1), (4, 2, 4)]):
            group = file.create_group(f"runs/run_{n}")
            group["line"] = counting(count, width, dtype="int16", start=100 * n + 1)
            group["grid"] = counting(count, height, width, dtype="int16", start=100 * n + 1)
            group["step"] = counting(count, dtype="int32", start=10 * n)
            group["gain"] = np.float32(n + 1)
            group.attrs.update(score=np.int32(7 * n), robot=f"arm {n}")


def _png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def _write_frames():
    for n, count in enumerate((7, 6)):
        write_h5(DATA / "frames" / f"{n}.h5", {"data/image": _pixels(n, count, 8, 8)})
        write_h5(DATA / "sizes" / f"{n}.h5", {"data/image": _pixels(n, count, 8 + n, 10 - 3 * n)})
    # The reader crops frames of 64 kB or more. These ramps have that size, and compress well.
    frame, row, column = np.ogrid[:19, :256, :256]
    ramps = ((11 * frame + 16 * row + column + row // 8) % 128).astype("uint8")
    write_h5(DATA / "large.h5", {"data/image": ramps}, chunks=(1, 128, 256), compression="gzip")


def _write_records():
    import tensorflow as tf

    examples = [
        {"id": n, "x": counting(2, 2, dtype="int16", start=n), "tokens": np.arange(n % 4)}
        for n in range(23)
    ]
    for name, compression in ("plain", None), ("gzip", "GZIP"), ("zlib", "ZLIB"):
        (DATA / name).mkdir()
        path = DATA / name / "part.tfrecord"
        cf.write_tfrecord(path, examples, compression=compression, num_shards=3)

    with tf.io.TFRecordWriter(str(DATA / "foreign.tfrecord")) as writer:
        for n in range(11):
            example = tf.train.Example()
            feature = example.features.feature
            feature["id"].int64_list.value.append(n)
            feature["tokens"].int64_list.value.extend(range(n % 4))
            feature["name"].bytes_list.value.append(b"n%d" % n)
            feature["depth"].bytes_list.value.append(counting(2, 3, dtype="<i2", start=n).tobytes())
            feature["photo"].bytes_list.value.append(_png(_pixels(n, 2, 3, 3)))
            if n % 3:
                feature["weight"].float_list.value.append(n)
            writer.write(example.SerializeToString(deterministic=True))

    # "blocks" shuffles runs of about 4 MiB of plain records, so this file needs several such runs.
    long = DATA / "long.tfrecord"
    cf.write_tfrecord(long, ({"id": n, "filler": np.zeros(2**19, "uint8")} for n in range(23)))
    (DATA / "long.tfrecord.packed").write_bytes(gzip.compress(long.read_bytes(), mtime=0))
    long.unlink()

    (DATA / "worms").mkdir()
    for part in range(2):
        with cf.wormpose.TfrecordLabeledDataWriter(DATA / "worms" / f"{part}.tfrecord") as writer:
            for n in range(7 * part, 7 * part + 7):
                labels = counting(3, start=n), counting(3, start=-n)
                writer.write({"image_data": _pixels(n, 4, 4), "label_data": labels})


def _write_images():
    for split, seeds in ("train", range(26)), ("test", range(26, 37)):
        for seed in seeds:
            path = DATA / "images" / split / ("cat", "dog", "eel")[seed % 3] / f"{seed}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_png(_pixels(seed, 4, 4, 3)))
