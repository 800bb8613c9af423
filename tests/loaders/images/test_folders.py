import io
import os
import runpy
import shutil
import sys

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from PIL import Image

import crossfeed as cf
from tests.loaders.images.common import noise, save, write_folder
from tests.loaders.images.reference import whitened
from tests.support import ROOT, assert_same, joined, needs, trains


def test_a_plain_folder(tmp_path):
    train, test = write_folder(tmp_path)
    for stray in ("train/notes.txt", "train/cat/Thumbs.db", "train/cat/._000.png", "val/.x/a.png"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("no image")
    (tmp_path / "train/cat/001.png").rename(tmp_path / "train/cat/001.PNG")
    (tmp_path / "train/cat/loop").symlink_to(tmp_path / "train/cat")
    data = cf.load_images(tmp_path)
    assert data.info == cf.ImageInfo(tmp_path.name, (4, 4, 3), ("cat", "dog"), 12, 4, None)
    assert (data.info.num_classes, data.info.prototype_scale**2) == (2, pytest.approx(48))
    assert (len(data.train), len(data.test)) == (12, 4)
    assert_same(data.arrays(), train)
    assert_same(joined(cf.steps.prepare(data.test, batch_size=3, training=False)), test)
    assert_same(data.preprocessing.inverse(train[0]), train[0])


@trains
def test_it_feeds_keras(tmp_path):
    import keras

    write_folder(tmp_path)
    data = cf.load_images(tmp_path, preprocess="zca")
    model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(data.info.num_classes)])
    model.compile(keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy(True))
    loader = cf.Loader(cf.steps.prepare(data.train, batch_size=12, training=True, seed=0))
    losses = model.fit(loader, epochs=3, verbose=0, shuffle=False).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("preprocess", ["standard", "zca"])
def test_preprocessing_is_fitted_on_the_training_split(tmp_path, preprocess):
    (train, _), (test, _) = write_folder(tmp_path, train=270)
    data = cf.load_images(tmp_path, preprocess=preprocess, batch_size=4)
    mean, std = (f(train, axis=(0, 1, 2), dtype=np.float64) for f in (np.mean, np.std))
    assert_allclose([data.preprocessing.mean, data.preprocessing.std], [mean, std], rtol=1e-9)
    expected = (test - mean) / std
    if preprocess == "zca":
        expected = whitened((train - mean) / std, expected)
    ((images, _),) = cf.Loader(data.test)
    assert_allclose(cf.testing.to_numpy(images), expected, atol=1e-5)
    restored = data.preprocessing.inverse(images)
    assert type(restored) is type(images)
    assert_allclose(cf.testing.to_numpy(restored), test, atol=1e-5)


def test_crop_and_resize_match_tensorflow(tmp_path):
    images = [noise(*size, 3) for size in [(31, 20), (9, 14), (7, 7), (3, 5), (21, 21), (7, 12)]]
    for number, image in enumerate(images):
        save(tmp_path / f"train/a/{number}.png", image)
    with pytest.raises(ValueError, match=r"0.png' is \(31, 20\).*1.png.*resolution"):
        cf.load_images(tmp_path)
    data = cf.load_images(tmp_path, resolution=7)
    assert (data.test, data.info.test_size) == (None, 0)
    for result, image in zip(data.arrays()[0], images, strict=True):
        square = tf.image.resize_with_crop_or_pad(image, *[min(image.shape[:2])] * 2)
        assert_allclose(result, tf.image.resize(square, (7, 7), "area") / 255, atol=1e-5)


def test_kinds_of_file(tmp_path):
    rgb, flat = noise(8, 8, 3), np.full((8, 8, 3), (200, 90, 30), np.uint8)
    grey, deep = rgb[..., :1], noise(8, 8).astype(np.uint16) * 251
    sideways = Image.Exif()
    sideways[0x0112] = 6
    palette = Image.fromarray(flat).quantize()
    cases = {
        "a.png": (grey[..., 0], {}, grey / 255),
        "b.png": (np.dstack([rgb, grey]), {}, rgb / 255),
        "c.JPEG": (Image.fromarray(flat).convert("CMYK"), {"quality": 100}, flat / 255),
        "d.png": (deep, {}, deep[..., None] / 65535),
        "e.tif": (deep, {}, deep[..., None] / 65535),
        "f.png": (palette, {"transparency": 0}, flat / 255),
        "g.bmp": (rgb, {}, rgb / 255),
        "h.webp": (rgb, {"lossless": True}, rgb / 255),
        "i.jpg": (rgb, {"format": "PNG"}, rgb / 255),
        "j.png": (np.rot90(rgb), {"exif": sideways}, rgb / 255),
        "k.gif": (palette, {}, flat / 255),
        "l.tif": (np.rot90(rgb), {"exif": sideways}, rgb / 255),
    }
    for name, (pixels, options, _) in cases.items():
        save(tmp_path / "Train" / "é" / name, pixels, **options)
    for name, result in zip(cases, cf.load_images(tmp_path).arrays()[0], strict=True):
        expected = np.broadcast_to(cases[name][2], (8, 8, 3))
        assert_allclose(result, expected, atol=0.005 if "JPEG" in name else 1e-6, err_msg=name)


@pytest.mark.one_backend
def test_grey_sets_have_one_channel(tmp_path):
    (train, _), _ = write_folder(tmp_path, shape=(4, 6))
    assert_same(cf.load_images(tmp_path).arrays()[0], train[..., None])
    assert_same(cf.load_images(tmp_path, channels=3).arrays()[0], np.stack([train] * 3, -1))


@pytest.mark.parametrize("length", [0, 10, 700])
def test_an_undecodable_image_is_named(tmp_path, length):
    write_folder(tmp_path)
    whole = io.BytesIO()
    Image.fromarray(noise(64, 64, 3)).save(whole, "JPEG")
    (tmp_path / "val/dog/bad\n.jpg").write_bytes(whole.getvalue()[:length])
    with pytest.raises(cf.DataError, match=r"bad\\n.jpg' cannot be decoded"):
        cf.load_images(tmp_path, resolution=4)


def tiny_imagenet(root, side=4):
    images = noise(6, side, side, 3)
    for number, name in enumerate(["n01", "n01", "n02", "n02"]):
        save(root / f"train/{name}/images/{name}_{number}.JPEG", images[number], format="PNG")
        (root / f"train/{name}/{name}_boxes.txt").write_text("0")
    for number in (0, 1):
        save(root / f"val/images/val_{number}.JPEG", images[4 + number], format="PNG")
    save(root / "test/images/test_0.JPEG", images[0])
    table = "val_1.JPEG\tn01\t0\t0\t3\t3\nval_0.JPEG\tn02\t0\t0\t3\t3\n"
    (root / "val/val_annotations.txt").write_text(table)
    return images / np.float32(255), table


@pytest.mark.one_backend
@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_tiny_imagenets_layout(tmp_path, encoding):
    images, table = tiny_imagenet(tmp_path)
    path = tmp_path / "val/val_annotations.txt"
    path.write_text(table + "\n", encoding, newline="\r\n")
    data = cf.load_images(tmp_path)
    assert_same(data.arrays("train"), (images[:4], np.array([0, 0, 1, 1])))
    assert_same(data.arrays("test"), (images[4:], np.array([1, 0])))
    for text, message in [
        (table.splitlines()[0], "no class for 'val_0.JPEG'"),
        (table + "val_2.JPEG\tn01", "missing: 'val_2.JPEG'"),
        (table + "val_0.JPEG\tn01", "Line 3"),
        (table.replace("n02", "n03"), "lacks: 'n03'"),
    ]:
        path.write_text(text)
        with pytest.raises(cf.DataError, match=message):
            cf.load_images(tmp_path)


@pytest.mark.one_backend
def test_odd_layouts(tmp_path):
    _, (_, labels) = write_folder(tmp_path)
    save(tmp_path / "test/1.png", noise(4, 4, 3))
    shutil.rmtree(tmp_path / "val/cat")
    assert_same(cf.load_images(tmp_path).arrays("test")[1], labels[2:])
    save(tmp_path / "test/cat/1.png", noise(4, 4, 3))
    with pytest.warns(cf.DataWarning, match="no class.*'1.png'"):
        assert cf.load_images(tmp_path).info.test_size == 1
    shutil.rmtree(tmp_path / "test/cat")
    shutil.rmtree(tmp_path / "val")
    with pytest.warns(cf.DataWarning, match="no test split"):
        assert cf.load_images(tmp_path).test is None
    with pytest.raises(cf.DataError, match=r"one train/ folder.*'cat', 'dog'"):
        cf.load_images(tmp_path / "train")
    os.symlink("gone", tmp_path / "train/cat/link.png")
    with pytest.raises(cf.DataError, match=r"link.png' is a broken link"):
        cf.load_images(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        cf.load_images(tmp_path / "absent")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"preprocess": "ZCA"}, ValueError, "preprocess must be one of"),
        ({"resolution": 0}, ValueError, "resolution"),
        ({"resolution": 10**6}, ValueError, "lower resolution"),
        ({"regularization": 1}, ValueError, "preprocess='zca'"),
        ({"preprocess": "zca", "block_size": 3}, ValueError, "does not divide"),
        ({"preprocess": "zca", "resolution": 250}, ValueError, "block_size=25"),
        ({"limits": cf.Limits(item_bytes=200)}, cf.DataError, "item_bytes"),
    ],
)
def test_refusals(tmp_path, options, error, message):
    write_folder(tmp_path)
    with pytest.raises(error, match=message):
        cf.load_images(tmp_path, **options)


def test_a_flat_channel_cannot_be_standardised(tmp_path):
    save(tmp_path / "train/a/1.png", noise(4, 4, 3) * np.uint8([1, 1, 0]))
    with pytest.raises(cf.DataError, match="Channel 2"):
        cf.load_images(tmp_path, preprocess="standard")


@needs("sklearn")
def test_the_example(tmp_path, monkeypatch):
    command = ["whiten.py", "--resolution=6", "--output", str(tmp_path / "rows.png")]
    monkeypatch.setattr(sys, "argv", command)
    runpy.run_path(str(ROOT / "examples" / "whiten.py"), run_name="__main__")
    original, white, restored = np.split(np.asarray(Image.open(tmp_path / "rows.png"))[:, 64:], 3)
    assert_allclose(restored.astype(int), original, atol=1)
    assert np.abs(white.astype(int) - original).mean() > 20


def test_an_image_needs_room_for_its_pixels_and_its_floats(tmp_path):
    write_folder(tmp_path)
    assert cf.load_images(tmp_path, limits=cf.Limits(item_bytes=256)).arrays()[0].shape[1] == 4
    with pytest.raises(cf.DataError, match=r"declares \(4, 4\) pixels.*item_bytes"):
        cf.load_images(tmp_path, limits=cf.Limits(item_bytes=255), cache=False)
