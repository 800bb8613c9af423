"""Pixels equal Pillow's, and a file that cannot be decoded is named."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import crossfeed as cf
from tests.loaders.images.common import noise, save

pytestmark = pytest.mark.one_backend

KINDS = [
    *(("jpg", mode, {}) for mode in ("RGB", "L", "CMYK")),
    *(("jpg", "RGB", each) for each in ({"progressive": True}, {"subsampling": 0})),
    ("jpg", "RGB", {"keep_rgb": True}),
    *(("png", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
    ("png", "RGB", {"transparency": (1, 2, 3)}),
    ("png", "L", {"transparency": 7}),
    ("png", "P", {"transparency": bytes(range(9))}),
    *(("tif", "CMYK", {}), ("gif", "P", {}), ("bmp", "RGB", {}), ("webp", "RGBA", {})),
]
SIDES = st.tuples(st.integers(1, 70), st.integers(1, 70))


def as_pillow_reads(path, size, crop, channels):
    with Image.open(io.BytesIO(path.read_bytes())) as stored:
        if size:
            sideways = stored.getexif().get(0x0112, 1) > 4
            stored.draft(None, size if sideways else size[::-1])
        image = ImageOps.exif_transpose(stored)
    image = image.convert("RGBA") if image.mode == "P" else image
    image = image.convert("RGB" if channels == 3 else "L")
    if size:
        resize = ImageOps.fit if crop else Image.Image.resize
        image = resize(image, size[::-1], Image.Resampling.BILINEAR)
    return np.atleast_3d(image)


@pytest.mark.parametrize(("suffix", "mode", "options"), KINDS)
@settings(max_examples=12)
@given(SIDES, st.none() | SIDES, st.booleans(), st.sampled_from([3, 1]), st.integers(0, 8))
def test_pixels_are_pillows(tmp_path, suffix, mode, options, shape, size, crop, channels, turn):
    image, exif = Image.fromarray(noise(*shape, 4)), Image.Exif()
    image = image if "A" in mode else image.convert("RGB")
    exif[0x0112] = turn
    # The file without EXIF takes the quick way, and is also read at its own size.
    for tags, wanted in (({"exif": exif}, size), ({}, size), ({}, None), ({}, shape)):
        path = save(tmp_path / f"a/1.{suffix}", image.convert(mode), **options, **tags)
        arguments = {"size": wanted, "crop": crop and bool(wanted), "channels": channels}
        source = cf.open_image_folder(tmp_path, **arguments)
        expected = as_pillow_reads(path, **arguments)
        np.testing.assert_array_equal(source[0][0], expected, strict=True)
        assert source.spec[0].shape == expected.shape


def test_a_large_photo_that_is_scaled_while_decoded_looks_the_same(tmp_path):
    smooth = Image.fromarray(noise(6, 8, 3)).resize((640, 480), Image.Resampling.BICUBIC)
    save(tmp_path / "a/1.jpg", smooth, quality=95)
    expected = np.asarray(smooth.resize((40, 30), Image.Resampling.BILINEAR), int)
    assert abs(cf.open_image_folder(tmp_path, size=(30, 40))[0][0] - expected).mean() < 2


@pytest.mark.parametrize("shape", [(4, 6), (4, 6, 3)])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bits(tmp_path, suffix, shape):
    deep, plain = noise(*shape).astype("uint16") * 256 + noise(*shape, seed=1), noise(4, 6, 3)
    save(tmp_path / "a/2.png", plain)
    imagecodecs.imwrite(tmp_path / f"a/1.{suffix}", deep)
    deep = np.broadcast_to(np.atleast_3d(deep), (4, 6, 3))

    def images(**options):
        return cf.open_image_folder(tmp_path, **options).read([0, 0, 1])[0][1:]

    with pytest.warns(cf.DataWarning, match=f"1.{suffix}' has 16 bits") as caught:
        assert (images() == [np.rint(deep / 65535 * 255), plain]).all()
    assert len(caught) == 1
    assert (images(dtype="uint16") == [deep, plain.astype(int) * 257]).all()
    wide, narrow = (images(size=(3, 2), dtype=dtype)[0] for dtype in ("uint16", "uint8"))
    expected = Image.fromarray((deep >> 8).astype("uint8")).resize((2, 3), Image.BILINEAR)
    assert (wide.dtype, narrow.dtype) == ("uint16", "uint8")
    assert abs(np.array([wide / 257, narrow]) - np.asarray(expected)).max() < 2


def encoded(pixels, format, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def bomb(side):
    """A small PNG that declares a huge size."""
    data = encoded(noise(2, 2), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


JPEG, PNG = (encoded(noise(16, 16, 3), format) for format in ("JPEG", "PNG"))
DAMAGED = {
    "empty.jpg": b"",
    "page.jpg": b"<html>Not found</html>",
    "cut.jpg": JPEG[:-40],
    "header.jpg": JPEG[:100] + JPEG[-2:],
    "cut.png": PNG[:-40],
    "flipped.png": PNG[:200] + bytes([PNG[200] ^ 1]) + PNG[201:],
    "bomb.png": bomb(60_000),
    "photo.heic": b"\0\0\0\x18ftypheic",
    "float.tif": encoded(np.zeros((16, 16), "float32"), "TIFF"),
}


@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_named_or_skipped(tmp_path, name, size):
    save(tmp_path / "b/1.png", noise(16, 16, 3))
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / name).write_bytes(DAMAGED[name])
    with pytest.raises(cf.DataError, match=f"{name}' cannot be decoded.*skip_damaged"):
        cf.open_image_folder(tmp_path, size=size).read([1, 0])
    with pytest.warns(cf.DataWarning, match=f"Skipped sample 0.*{name}"):
        images, labels = cf.open_image_folder(tmp_path, size=size, skip_damaged=True).read([0, 1])
    assert (len(images), labels.tolist()) == (1, [1])


def test_broken_exif_does_not_cost_the_image(tmp_path):
    for name in "1.jpg", "2.png", "3.webp":
        save(tmp_path / "a" / name, noise(4, 6, 3), exif=b"Exif\0\0garbage, and no TIFF header")
    assert cf.open_image_folder(tmp_path).values(0).shape == (3, 4, 6, 3)


def test_item_bytes_bounds_files_and_pixels(tmp_path):
    save(tmp_path / "a/1.png", np.zeros((40, 40), "uint8"))
    for most, message in (20, "larger than item_bytes"), (2000, r"declares \(40, 40\) pixels"):
        with pytest.raises(cf.DataError, match=message):
            cf.open_image_folder(tmp_path, limits=cf.Limits(item_bytes=most))


def test_images_of_different_sizes(tmp_path):
    images = [noise(2 + (number == 1), 4, 3, seed=number) for number in range(20)]
    for number, image in enumerate(images):
        save(tmp_path / f"a/{number:02d}.png", image)
    unaware = cf.open_image_folder(tmp_path, skip_damaged=True)
    with pytest.raises(cf.DataError, match=r"01\.png' is \(3, 4\).*size="):
        unaware.read([0, 1])
    with pytest.raises(cf.DataError, match=r"00\.png' is \(2, 4\).*01\.png' is \(3, 4\).*size="):
        cf.open_image_folder(tmp_path, ignore=["0[2-9].png", "1?.png"])

    padded = cf.open_image_folder(tmp_path, shapes="pad").read([0, 1])[0]
    assert (padded == [np.pad(images[0], ((0, 1), (0, 0), (0, 0))), images[1]]).all()
    ragged = cf.open_image_folder(tmp_path, shapes="ragged")
    assert isinstance(ragged.read([0, 1])[0], cf.Ragged)
    for (image, _), expected in zip(ragged, images, strict=True):
        np.testing.assert_array_equal(image, expected, strict=True)
        assert image.flags.writeable
