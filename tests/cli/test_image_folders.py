"""The commands on folders of images."""

import numpy as np
import pytest

from crossfeed.cli.image_folders import survey
from tests.cli.common import encoded_image, flip_byte, opened_by
from tests.loaders.files.servers import Web, serving
from tests.support import assert_same

pytestmark = pytest.mark.one_backend


def write_classes(folder, shapes=((6, 8, 3),) * 4, dtype="uint8"):
    """Writes the images as cats and then dogs, and returns their pixels."""
    random = np.random.default_rng(len(str(folder)))
    images = [random.integers(0, np.iinfo(dtype).max, shape, dtype) for shape in shapes]
    for number, image in enumerate(images):
        path = folder / ("cat", "dog")[2 * number >= len(images)] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded_image(image))
    return images


@pytest.mark.parametrize(("shape", "dtype"), [((6, 8, 3), "uint8"), ((6, 8), "uint16")])
def test_the_call_gives_the_pixels_as_they_are(run, tmp_path, shape, dtype):
    images = np.stack(write_classes(tmp_path / "d", [shape] * 4, dtype)).reshape(4, 6, 8, -1)
    report = run("inspect", "d", "--json").json
    assert (report["format"], report["classes"]) == ("images", {"cat": 2, "dog": 2})
    assert_same(opened_by(run("inspect", "d").out), (images, np.array([0, 0, 1, 1])))
    assert f"4 samples of image: {dtype}" in run("preview", "d", "-o", "a.png").out


@pytest.mark.parametrize(("probed", "size"), [(100, (9, 9)), (1, (6, 8))])
def test_the_call_runs_whatever_sizes_were_not_probed(run, tmp_path, monkeypatch, probed, size):
    monkeypatch.setattr(survey, "PROBED", probed)
    write_classes(tmp_path / "d", [(6, 8, 3), (9, 5, 3), (6, 8, 3)])
    assert opened_by(run("inspect", "d").out)[0].shape == (3, *size, 3)


def test_of_several_splits_it_takes_the_training_one_and_verifies_all(run, tmp_path):
    images = write_classes(tmp_path / "web/d/train")
    write_classes(tmp_path / "web/d/val")
    with serving(Web, tmp_path / "web") as server:
        for path in ("web/d", f"{server.url}/d/"):
            assert_same(opened_by(out := run("inspect", path).out)[0], np.stack(images))
            assert "reads them all" not in out
            assert run("verify", path).out.endswith("8 images decoded\nNo damage found.\n")


def test_damaged_images_are_named(run, tmp_path):
    write_classes(tmp_path / "d")
    (tmp_path / "d/cat/1.png").write_bytes((tmp_path / "d/cat/1.png").read_bytes()[:90])
    flip_byte(tmp_path / "d/dog/2.png", -13)  # The CRC of its pixels.
    out = run("verify", "d", status=1).out
    assert [line for line in out.splitlines() if line[:2] == "d/"] == ["d/cat/1.png", "d/dog/2.png"]
    report = run("inspect", "d", "--json").json
    assert "1.png' cannot be decoded" in report["problems"][0]
    assert "skip_damaged=True" in report["call"]
    assert "1.png" in run("preview", "d", "-o", "a.png").err


def test_images_without_classes_can_only_be_verified(run, refusal, tmp_path):
    write_classes(tmp_path)
    assert "Put each class in a folder" in refusal("inspect", "cat")
    assert "2 images decoded" in run("verify", "cat").out
    assert "--key" in refusal("inspect", ".", "-k", "x")
