"""Which files of a folder become samples, and with which labels."""

import os
import shutil
import unicodedata

import pytest

import crossfeed as cf
from tests.loaders.images.common import noise, save

pytestmark = pytest.mark.one_backend


def write(root, *names):
    for number, name in enumerate(names):
        save(root / name, noise(2, 3, 3, seed=number), format="PNG")
    return root


def samples(root, **options):
    source = cf.open_image_folder(root, **options)
    names = [os.path.relpath(path, root) for path in source.paths]
    return list(zip(names, source.values(1).tolist(), strict=True))


def test_classes_and_files_sort_as_text(tmp_path):
    names = "10/10.png", "10/9.PNG", "2/a/b/1.png", "2/c.JPG", "Z/1.png", "a/1.jpeg"
    assert samples(write(tmp_path, *names)) == list(zip(names, [0, 0, 1, 1, 2, 3], strict=True))
    assert cf.open_image_folder(tmp_path).classes == ["10", "2", "Z", "a"]


def test_what_systems_leave_behind_is_no_sample_and_gets_no_warning(tmp_path):
    litter = ".DS_Store", "cat/._1.png", "cat/Thumbs.db", "cat/desktop.ini", "__MACOSX/cat/1.png"
    checkpoints = ".ipynb_checkpoints/1.png", "dog/.ipynb_checkpoints/1-checkpoint.png"
    write(tmp_path, "cat/1.png", "dog/1.png", "README.md", *litter, *checkpoints)
    assert samples(tmp_path) == [("cat/1.png", 0), ("dog/1.png", 1)]


@pytest.mark.parametrize(
    ("name", "message", "pattern"),
    [
        ("cat/notes.txt", r"no image's suffix.*notes\.txt.*ignore=\['\*\.txt'\]", "*.txt"),
        ("cat/deep/2.jpg_large", r"no image's suffix.*2\.jpg_large", "cat/deep"),
        ("dog/IMG0002", "no image's suffix.*IMG0002", "IMG*"),
        ("dog/more.zip", r"no image's suffix.*more\.zip", "more.zip"),
        ("loose.png", r"have no class.*loose\.png", "loose.png"),
        ("birds.7z", "archives.*birds", "*.7z"),
    ],
)
def test_no_file_is_left_out_silently(tmp_path, name, message, pattern):
    expected = [("cat/1.png", 0), ("dog/1.png", 1)]
    write(tmp_path, "cat/1.png", "dog/1.png", name)
    with pytest.warns(cf.DataWarning, match=message) as caught:
        assert samples(tmp_path) == expected
    assert [warning.filename for warning in caught] == [__file__]
    assert samples(tmp_path, ignore=pattern) == expected


def test_a_rare_stray_shows_among_many_captions(tmp_path):
    write(tmp_path, "a/1.png", "b/1.png", "b/z.raw", *(f"a/{n}.txt" for n in range(12)))
    with pytest.warns(cf.DataWarning, match=r"z\.raw"):
        samples(tmp_path)


def test_ignoring_images_and_classes(tmp_path):
    write(tmp_path, "a/1.png", "a/1_mask.png", "b/1.png", "cab/1.png", "cab/x/b/2.png")
    assert samples(tmp_path, ignore=["*_mask.png", "b/"]) == [("a/1.png", 0), ("cab/1.png", 1)]


def test_an_empty_class_keeps_its_number(tmp_path):
    (write(tmp_path, "a/1.png", "c/1.png") / "b").mkdir()
    with pytest.warns(cf.DataWarning, match="no images: 'b'"):
        assert samples(tmp_path) == [("a/1.png", 0), ("c/1.png", 2)]
    assert samples(tmp_path, classes=["c", "a"]) == [("a/1.png", 1), ("c/1.png", 0)]


@pytest.mark.parametrize(
    "folders",
    [
        ["train/cat", "train/dog", "val/cat"],
        ["Train", "TEST"],
        ["train/cat"],
        ["seg_train/a", "seg_test/a", "seg_pred"],
        ["training_set/a", "testset/a"],
        ["train/cat", "train/dog", "unlabelled"],
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, folders):
    write(tmp_path, *(f"{folder}/1.png" for folder in folders))
    with pytest.raises(cf.DataError, match="look like splits"):
        samples(tmp_path)
    tops = sorted({folder.partition("/")[0] for folder in folders})
    assert len(samples(tmp_path, classes=tops)) == len(folders)


@pytest.mark.parametrize(
    "classes",
    [["bus", "train"], ["invalid", "valid"], ["bullet_train", "cat", "dog", "test_tube"]],
)
def test_classes_are_not_taken_for_splits(tmp_path, classes):
    write(tmp_path, *(f"{name}/1.png" for name in classes))
    assert cf.open_image_folder(tmp_path).classes == classes


def test_a_folder_too_high_or_too_low(tmp_path):
    write(tmp_path, "pets/cat/1.png", "pets/dog/1.png")
    with pytest.warns(cf.DataWarning, match="the one class 'pets'"):
        samples(tmp_path)
    with pytest.raises(cf.DataError, match="no images in subfolders"):
        samples(tmp_path / "pets/cat")
    with pytest.raises(NotADirectoryError, match=r"1\.png' is no folder"):
        samples(tmp_path / "pets/cat/1.png")
    with pytest.raises(FileNotFoundError, match="absent"):
        samples(tmp_path / "absent")


def test_a_validation_folder_with_other_classes(tmp_path):
    write(tmp_path, "train/a/1.png", "train/b/1.png", "train/c/1.png", "val/a/1.png", "val/c/1.png")
    train, val = cf.open_image_folder(tmp_path / "train"), tmp_path / "val"
    assert samples(val, classes=train.classes) == [("a/1.png", 0), ("c/1.png", 2)]
    with pytest.warns(cf.DataWarning, match="differ in the classes 'b'"):
        renumbered = cf.open_image_folder(val)
    with pytest.raises(cf.DataError, match=r"1 is 'c' in .*val', but 'b' in .*same classes="):
        cf.Source.concatenate([train, renumbered.subset([1])])
    both = cf.Source.concatenate([train, cf.open_image_folder(val, classes=train.classes)])
    assert both.values(1).tolist() == [0, 1, 2, 0, 2]

    write(tmp_path, "val/d/1.png")
    with pytest.raises(cf.DataError, match=r"lacks: 'd'.*ignore=\['d'\]"):
        samples(val, classes=train.classes)
    assert len(samples(val, classes=train.classes, ignore=["d"])) == 2


def test_accents_are_one_however_they_are_spelt(tmp_path):
    spelt_by_macos = unicodedata.normalize("NFD", "é")
    write(tmp_path, "a/1.png", f"{spelt_by_macos}/1.png")
    assert cf.open_image_folder(tmp_path).classes == ["a", "é"]
    for name in "é", spelt_by_macos:
        assert [label for _, label in samples(tmp_path, classes=[name, "a"])] == [1, 0]


def test_links_and_copies(tmp_path):
    root = write(tmp_path, "pool/1.png", "pool/dogs/1.png", "set/cat/2.png") / "set"
    (root / "cat/1.png").symlink_to(tmp_path / "pool/1.png")
    (root / "cat/loop").symlink_to(root / "cat")
    (root / "dog").symlink_to(tmp_path / "pool/dogs")
    expected = [("cat/1.png", 0), ("cat/2.png", 0), ("dog/1.png", 1)]
    assert samples(root) == expected
    shutil.copy(root / "cat/2.png", root / "cat/2 (1).png")
    (root / "cat/3.png").symlink_to("2.png")
    with pytest.warns(cf.DataWarning, match=r"(?s)copies.*2 \(1\).*links.*3\.png"):
        assert samples(root) == expected
    (root / "eel").symlink_to("gone")
    with pytest.raises(cf.DataError, match="eel' is a broken link"):
        samples(root)


def test_it_finds_what_load_images_finds(tmp_path):
    write(tmp_path / "train", "b/z.png", "b/m/1.png", "b/a.png", "10/1.png", "2/1.png")
    source, loaded = cf.open_image_folder(tmp_path / "train"), cf.load_images(tmp_path, cache=False)
    images, labels = loaded.arrays()
    assert (source.values(0) == (255 * images).round()).all()
    assert source.values(1).tolist() == labels.tolist()
    assert source.classes == list(loaded.info.class_names)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "size"),
        ({"size": 0.5}, TypeError, "size"),
        ({"size": (2, 2, 3)}, ValueError, "two integers"),
        ({"size": 10**5}, ValueError, "item_bytes"),
        ({"size": 2, "shapes": "pad"}, ValueError, "one shape"),
        ({"crop": True}, ValueError, "needs a size"),
        ({"channels": 4}, ValueError, "channels"),
        ({"dtype": "float32"}, ValueError, "dtype.*rescale"),
        ({"classes": "ab"}, TypeError, "list of strings"),
        ({"classes": [2, 10]}, TypeError, "list of strings"),
        ({"classes": {"a", "b"}}, TypeError, "must be a list"),
        ({"classes": ["a", "a"]}, ValueError, "repeats 'a'"),
        ({"skip_damaged": "no"}, TypeError, "skip_damaged"),
        ({"transform": abs}, TypeError, r"source\.map"),
        ({"path": ["a", "b"]}, TypeError, "one folder"),
    ],
)
def test_bad_arguments_are_refused_before_the_folder_is_looked_at(options, error, message):
    with pytest.raises(error, match=message):
        cf.open_image_folder(**{"path": "absent", **options})
