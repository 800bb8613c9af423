"""The files that the manual's examples take for granted."""

import h5py
import numpy as np

import crossfeed as cf
from tests.cli.common import encoded_image
from tests.loaders.arrays.sparse.common import counts, names, write_h5ad
from tests.support import write_h5


def write_all(folder):
    random = np.random.default_rng(0)

    def pixels(*shape):
        return random.integers(0, 256, shape, np.uint8)

    for name in "ab":
        datasets = {"images": pixels(64, 16, 16), "labels": np.arange(64) % 10}
        write_h5(folder / f"train/{name}.h5", datasets)
        write_h5(folder / f"scans/{name}.h5", {"data/image": pixels(20, 16, 16) / np.float32(-5)})
    _write_for_windows(folder)
    (folder / "atlas").mkdir()
    for name, kinds in (("blood", ("B", "T")), ("lung", ("NK", "T"))):
        write_h5ad(folder / f"atlas/{name}.h5ad", counts(40, 50), names("gene", 50), kinds)

    photos = [encoded_image(image, "JPEG") for image in pixels(16, 32, 32, 3)]
    examples = ({"image": photo, "label": n} for n, photo in enumerate(photos))
    cf.write_tfrecord(folder / "photos.tfrecord", examples, num_shards=8)
    for number in range(20):
        split, finding = "train" if number < 16 else "val", ("healthy", "ill")[number // 2 % 2]
        path = folder / f"xrays/{split}/{finding}/patient{number // 2}_{number % 2}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded_image(np.full((8 + number, 8, 3), number, np.uint8)))
    # A folder wins over a name, so this stands in for the download.
    for number, image in enumerate(pixels(16, 8, 8, 3)):
        path = (
            folder / "cifar10" / ("train" if number < 12 else "test") / f"{number % 2}/{number}.png"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded_image(image))


def _write_for_windows(folder):
    random = np.random.default_rng(0)
    demos = {"mask/train": np.array(["demo_0", "demo_2"], "S")}
    for episode, length in enumerate((20, 25, 28)):
        demos[f"data/demo_{episode}/actions"] = random.normal(size=(length, 7))
        demos[f"data/demo_{episode}/obs/agentview_image"] = np.ones((length, 8, 8, 3), np.uint8)
    write_h5(folder / "demos.hdf5", demos)

    for number, shape in enumerate([(12, 20, 17), (9, 16, 24)]):
        density, image = random.random((3, 20, 8, 8), np.float32), random.random(shape, np.float32)
        fields = {"t0_fields/density": density, "scalars/nu": random.random(3)}
        write_h5(folder / f"simulations/{number}.hdf5", fields)
        write_h5(folder / f"volumes/{number}.h5", {"image": image, "label": np.uint8(image > 0.99)})

    (folder / "weather").mkdir()
    for month, (name, days) in enumerate({"jan": 31, "feb": 29, "mar": 31, "apr": 30}.items(), 1):
        with h5py.File(folder / f"weather/2020_{name}.nc", "w") as file:
            file["time"], file["t2m"] = (
                np.arange(days),
                random.integers(0, 999, (days, 6, 12), "i2"),
            )
            file["time"].attrs["units"] = f"days since 2020-{month:02}-01"
            file["t2m"].attrs.update(scale_factor=0.01 * month, add_offset=270.0 + month)
