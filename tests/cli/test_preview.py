import h5py
import numpy as np
import pytest
from PIL import Image

import crossfeed as cf
from crossfeed.cli.commands import pictures
from tests.cli.common import encoded_image, write_byte_rows, write_examples
from tests.support import write_h5

COLOURS = np.uint8([[200, 10, 20], [10, 200, 20], [10, 20, 200]])
FLAT = np.broadcast_to(COLOURS[:, None, None], (3, 8, 6, 3)).copy()


def patches(path):
    """The colours that cover much of the picture, paper aside, in reading order."""
    pixels = np.asarray(Image.open(path).convert("RGB"))[50::4, ::4].reshape(-1, 3)
    colours, firsts, counts = np.unique(pixels, axis=0, return_index=True, return_counts=True)
    large = (counts > 400) & (colours != 255).any(axis=1)
    return colours[large][np.argsort(firsts[large])].tolist()


@pytest.mark.parametrize(
    "values",
    [FLAT, FLAT.transpose(0, 3, 1, 2), FLAT[None], FLAT.transpose(0, 3, 1, 2)[None, [0, 1, 2, 2]]],
    ids=["last", "first", "clip", "clip with channels first"],
)
def test_colours_come_out_as_they_are(run, tmp_path, values):
    write_h5(tmp_path / "a.h5", {"x": values, "table": np.zeros((len(values), 9999))})
    run("preview", "a.h5", "-o", "out/grid.png")
    assert patches("out/grid.png") == COLOURS.tolist()


def test_floats_share_one_scale_and_gaps_are_marked(run, tmp_path):
    values = np.float32([-2, 0.5, np.nan, 8])[:, None, None] * np.ones((6, 6), np.float32)
    write_h5(tmp_path / "a.h5", {"x": values})
    run("preview", "a.h5", "-o", "grid.png")
    assert patches("grid.png") == [[0, 0, 0], [64, 64, 64], [255, 0, 255]]


def test_a_picture_is_not_turned_or_mirrored():
    image = np.zeros((10, 20), np.uint8)
    image[:5, :5] = 100
    frames, _ = pictures.as_frames(image)
    page = np.asarray(pictures.grid([pictures.Tile(frames, "")], ""))[48:]
    dark, light = (np.argwhere((page == shade).all(-1)) for shade in (0, 100))
    assert np.ptp(dark, axis=0).tolist() == [79, 159]
    assert light.min(0).tolist() == dark.min(0).tolist()


@pytest.mark.parametrize(
    ("shape", "letters"),
    [
        *[((28, 28), "HW"), ((1, 28, 28), "HW"), ((9, 8, 4), "HWC"), ((3, 9, 8), "CHW")],
        *[((20, 9, 8), "THW"), ((32, 32, 10), "HWT"), ((5, 9, 8, 1), "THW"), ((9, 8, 2), "HWT")],
        *[((5, 9, 8, 3), "THWC"), ((3, 5, 9, 8), "CTHW"), ((784,), None), ((100, 3), None)],
    ],
)
def test_how_axes_are_understood(shape, letters):
    assert pictures.arrangement(shape) == letters


def test_encoded_raw_and_flat_samples(run, tmp_path):
    files = [encoded_image(image) for image in FLAT]
    with h5py.File(tmp_path / "encoded.h5", "w") as file:
        write_byte_rows(file, "x", files)
    with h5py.File(tmp_path / "each.h5", "w") as file:
        file.update({f"{n}/x": image for n, image in enumerate(FLAT)})
    write_h5(tmp_path / "flat.h5", {"x": FLAT.reshape(3, -1)})
    write_examples(tmp_path / "encoded.tfrecord", [{"x": [each]} for each in files])
    write_examples(tmp_path / "clip.tfrecord", [{"x": [[each] for each in files]}])
    write_examples(tmp_path / "raw.tfrecord", [{"x": [each.tobytes()]} for each in FLAT])
    cf.write_tfrecord(tmp_path / "arrays.tfrecord", [{"x": each} for each in FLAT])
    options = {"each.h5": ["--axis=none"], "flat.h5": ["--shape=8,6,3"]}
    options["raw.tfrecord"] = ["--shape=8x6x3"]
    for path in sorted(tmp_path.iterdir()):
        run("preview", path, "-o", "grid.png", *options.get(path.name, []))
        assert patches("grid.png") == COLOURS.tolist(), path.name


def test_labels_belong_to_their_samples(run, tmp_path, monkeypatch):
    drawn = []
    grid = pictures.grid
    monkeypatch.setattr(
        pictures, "grid", lambda tiles, title: drawn.extend(tiles) or grid(tiles, title)
    )
    images = np.arange(50)[:, None, None] * np.ones((5, 5), int)
    names = [f"n\x1b\u732b{n}" for n in range(50)]
    write_h5(tmp_path / "a.h5", {"x": images, "label": names, "a": range(50), "b": range(50)})
    out = run("preview", "a.h5", "-o", "grid.png", "-n", 5, "--seed", 1).out
    assert "5 samples of x: int64 (5, 5); labels: label" in out
    shown = [int(tile.frames.max()) for tile in drawn]
    assert len(set(shown)) == 5 < max(shown)
    assert [tile.label for tile in drawn] == [f"#{n}: {names[n]}" for n in shown]


def test_refusals(refusal, tmp_path):
    write_h5(tmp_path / "a.h5", {"x": np.zeros((4, 10))})
    assert "'x' (10,). For flat values" in refusal("preview", "a.h5", "-o", "grid.png")
    assert "float64 of shape (10,)" in refusal("preview", "a.h5", "-o", "grid.png", "-k", "x")
    assert "10 values" in refusal("preview", "a.h5", "-o", "grid.png", "-kx", "--shape=4,4")
    assert "must end in .png" in refusal("preview", "a.h5", "-o", "a.h5")
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]
