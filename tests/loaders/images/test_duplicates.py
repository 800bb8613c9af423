"""Links, copies and thumbnails in a folder of classes."""

import os
import shutil

import pytest

import crossfeed as cf
from crossfeed.loaders.images.folders import open_folder
from tests.loaders.images.common import noise, save, write_folder

pytestmark = pytest.mark.one_backend


def sizes(root):
    return [split.size for split in open_folder(root, cf.Limits(), upright=True).splits.values()]


def test_thumbnails_are_no_samples(tmp_path):
    write_folder(tmp_path)
    for name in ("train/cat/@eaDir/000.png/SYNOPHOTO_THUMB_M.jpg", "train/@eaDir/a.png"):
        save(tmp_path / name, noise(4, 4, 3))
    assert sizes(tmp_path) == [12, 4]


@pytest.mark.parametrize(
    ("make", "name", "message", "expected"),
    [
        (os.link, "train/cat/hard.png", "links to other images", [12, 4]),
        (os.symlink, "train/cat/0.png", r"same class: .*/0\.png", [12, 4]),
        (shutil.copy, "train/cat/000 (1).png", "backups and copies", [12, 4]),
        (os.symlink, "train/dog/a.png", "several classes", [13, 4]),
        (os.symlink, "val/cat/a.png", "test images are training images", [12, 5]),
        (os.link, "val/dog/a.png", "test images are training images", [12, 5]),
        (shutil.copy, "train/bird.7z", "archives", [12, 4]),
    ],
)
def test_one_warning(tmp_path, make, name, message, expected):
    write_folder(tmp_path)
    make(tmp_path / "train/cat/000.png", tmp_path / name)
    with pytest.warns(cf.DataWarning, match=message) as caught:
        assert sizes(tmp_path) == expected
    assert len(caught) == 1
