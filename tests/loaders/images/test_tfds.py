"""Real TFDS builders, whose download manager is handed local files."""

import gzip
import shutil
import sys
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import crossfeed as cf
from crossfeed.loaders.images.tfds_builders import tfds_offline
from tests.loaders.images.common import noise, save
from tests.support import SAMPLES, assert_same, batches, joined, needs, needs_samples

pytestmark = needs("tensorflow_datasets")


@pytest.fixture(scope="module", autouse=True)
def tfds():
    def refuse(*arguments, **options):
        raise AssertionError("TFDS tried to download")

    with tfds_offline() as module, pytest.MonkeyPatch.context() as patch:
        for name in ("download", "download_and_extract"):
            patch.setattr(module.download.DownloadManager, name, refuse)
        patch.setattr(module.core.utils.gcs_utils, "exists", refuse)
        yield module


@pytest.fixture
def downloads(tfds, monkeypatch):
    def give(result):
        for name in ("download", "download_and_extract"):
            monkeypatch.setattr(tfds.download.DownloadManager, name, lambda *_: result)

    return give


def feed_mnist(folder, downloads, monkeypatch, images, labels, train):
    from tensorflow_datasets.image_classification import mnist

    files = {}
    for split, part in (("train", np.s_[:train]), ("test", np.s_[train:])):
        monkeypatch.setattr(mnist, f"_{split.upper()}_EXAMPLES", len(labels[part]))
        for kind, header, values in (("data", 16, images), ("labels", 8, labels)):
            files[f"{split}_{kind}"] = path = folder / f"{split}_{kind}"
            path.write_bytes(bytes(header) + values[part].astype(np.uint8).tobytes())
    downloads(files)


def by_label(data, split):
    images, labels = data.arrays(split)
    return images[labels.argsort()]


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("name", "mean", "std"), [("mnist", 0.1307, 0.3081), ("fashion_mnist", 0.2861, 0.3530)]
)
def test_mnist(tfds, tmp_path, downloads, monkeypatch, name, mean, std):
    images = noise(9, 28, 28, 1)
    feed_mnist(tmp_path, downloads, monkeypatch, images, np.arange(9), 6)
    # As in releases that ask the bucket by default. The `tfds` fixture fails any such look.
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", False)
    with pytest.raises(FileNotFoundError, match="not prepared"):
        cf.load_images(name, data_dir=tmp_path, download=False)
    data = cf.load_images(name, data_dir=tmp_path)
    assert (data.info.image_shape, data.info.num_classes) == ((28, 28, 1), 10)
    assert_allclose(by_label(data, "test"), (images[6:] / 255 - mean) / std, atol=1e-6)
    assert_same(cf.load_images(tmp_path / name).arrays(), data.arrays())
    assert tfds.core.utils.gcs_utils._is_gcs_disabled is False


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar(tfds, tmp_path, downloads, name):
    layout = tfds.builder(name, data_dir=tmp_path)._cifar_info
    folder, images = tmp_path / layout.prefix, noise(2, 3, 32, 32)
    folder.mkdir()
    for file in layout.label_files:
        count = 20 if "coarse" in file else int(name[5:])
        (folder / file).write_text("".join(f"class {number}\n" for number in range(count)))
    records = [bytes([n] * len(layout.label_keys)) + images[n].tobytes() for n in range(2)]
    for file in (*layout.train_files, *layout.test_files):
        (folder / file).write_bytes(b"".join(records))
    downloads(tmp_path)
    data = cf.load_images(name, data_dir=tmp_path)
    assert (data.info.preprocess, data.info.num_classes) == ("zca", int(name[5:]))
    assert data.info.class_names[1] == "class 1"
    restored = data.preprocessing.inverse(by_label(data, "test"))
    assert_allclose(restored, images.transpose(0, 2, 3, 1) / 255, atol=1e-4)


@pytest.mark.one_backend
def test_imagenette(tmp_path, downloads):
    for split in ("train", "val"):
        for number, name in enumerate(["n01440764", "n02102040"]):
            path = tmp_path / f"imagenette2-160/{split}/{name}/{number}.JPEG"
            save(path, noise(160, 170 + number, 3, seed=number))
    downloads(tmp_path)
    data = cf.load_images("imagenette", data_dir=tmp_path)
    assert (data.info.name, data.info.test_size) == ("imagenette/160px-v2", 2)
    zca = data.preprocessing.zca
    assert zca.image_shape == (128, 128, 3)
    assert (zca.block_size, zca.checkerboard, zca.shared_block) == (64, True, True)


@pytest.mark.one_backend
@pytest.mark.parametrize(("side", "red"), [(32, 0.4811), (64, 0.4815)])
def test_imagenet_resized(tmp_path, downloads, side, red):
    paths = [tmp_path / f"{number}.zip" for number in range(1 + side // 32)]
    for seed, path in enumerate(paths):
        with zipfile.ZipFile(path, "w") as zipped, zipped.open(f"{seed}.npz", "w") as file:
            np.savez(file, data=noise(2, 3 * side**2, seed=seed), labels=[1, 1000])
    downloads(paths)
    data = cf.load_images(f"imagenet_resized/{side}x{side}", data_dir=tmp_path)
    assert (data.preprocessing.mean[0], data.preprocessing.zca.image_shape[0]) == (red, side)
    assert sorted(data.arrays("test")[1]) == [0, 999]


def stored(tfds, folder, name, features, splits, **options):
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        name=name,
        version="1.0.0",
        features=tfds.features.FeaturesDict(features),
        split_datasets={split: list(enumerate(examples)) for split, examples in splits.items()},
        data_dir=folder,
        download_config=tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False),
        disable_shuffling=True,
        **options,
    )
    return builder.data_path


def test_caltech_birds(tfds, tmp_path):
    """Its builder needs OpenCV, so only its features are used."""
    features = tfds.builder("caltech_birds2011", data_dir=tmp_path).info.features
    kept = {key: features[key] for key in ("image", "label", "segmentation_mask")}
    examples = [
        {"image": noise(40, 50 + n, 3), "label": n, "segmentation_mask": noise(4, 4, 1)}
        for n in range(3)
    ]
    splits = {"train": examples, "test": examples}
    data = cf.load_images(stored(tfds, tmp_path, "caltech_birds2011", kept, splits))
    assert (data.preprocessing.zca.image_shape, data.info.num_classes) == ((32, 32, 3), 200)


def test_validation_serves_where_test_has_no_labels(tfds, tmp_path):
    features = {"photo": tfds.features.Image(), "kind": tfds.features.ClassLabel(names=["a", "b"])}
    labels = {"train": [0, 1], "test": [-1, -1], "validation": [1, 1, 0]}
    splits = {
        split: [{"photo": noise(3, 5, 3), "kind": label} for label in of_split]
        for split, of_split in labels.items()
    }
    stored(tfds, tmp_path, "pets", features, splits)
    data = cf.load_images("pets", data_dir=tmp_path)
    assert data.info == cf.ImageInfo("pets", (3, 5, 3), ("a", "b"), 2, 3, None)
    assert data.arrays("test")[1].tolist() == [1, 1, 0]


@pytest.fixture(scope="module")
def sentences(tfds, tmp_path_factory):
    features = {"id": np.int64, "text": tfds.features.Text()}
    features["tokens"] = tfds.features.Sequence(np.int32)
    splits = {"train": [{"id": n, "text": f"é{n}", "tokens": [n] * (n % 3)} for n in range(11)]}
    return {
        kind: stored(
            tfds, tmp_path_factory.mktemp(kind), "sentences", features, splits, file_format=kind
        )
        for kind in ("tfrecord", "array_record")
    }


@pytest.mark.one_backend
@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
def test_any_other_dataset(tfds, sentences, kind):
    theirs = tfds.builder_from_directory(sentences["tfrecord"])
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    for split in ("train", "train[3:8]+train[-1:]"):
        dataset = cf.load_tfds(sentences[kind], split)
        expected = list(theirs.as_dataset(split, read_config=in_order).as_numpy_iterator())
        assert len(dataset) == len(expected)
        assert_same(list(dataset.as_numpy_iterator()), expected)


def test_order_keywords(sentences):
    order = {"batch_size": 4, "shuffle": True, "seed": 0, "num_shards": 2}
    shards = [cf.load_tfds(sentences["tfrecord"], shard_index=n, **order) for n in range(2)]
    assert isinstance(shards[0].element_spec["tokens"], tf.RaggedTensorSpec)
    ids = [joined(shard.map(lambda example: example["id"])).tolist() for shard in shards]
    assert sorted(ids[0] + ids[1]) == list(range(11))
    assert ids[0] != sorted(ids[0])
    assert len(shards[0]) == len(batches(shards[0])) == 2


def test_faults(sentences, tmp_path):
    folder = shutil.copytree(sentences["tfrecord"], tmp_path / "copy")
    with pytest.raises(cf.DataError, match=r"no single Image.*load_tfds"):
        cf.load_images(folder)
    with pytest.raises(ValueError, match=r"one of \['train'\]"):
        cf.load_tfds(folder, "test")
    with pytest.raises(FileNotFoundError, match="Did you mean 'cifar10'"):
        cf.load_images("cifar_10", data_dir=tmp_path, download=False)
    shard = next(folder.glob("*-00001-of-*"))
    shard.write_bytes(b"")
    with pytest.raises(cf.DataError, match="00001-of-00002' holds 0 records"):
        cf.load_tfds(folder)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match="00001-of-00002"):
        cf.load_tfds(folder)
    (folder / "dataset_info.json").write_text("{")
    with pytest.raises(cf.DataError, match="cannot read the description"):
        cf.load_tfds(folder)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(ModuleNotFoundError, match=r"crossfeed\[tfds\]"):
        cf.load_images("mnist")


@pytest.mark.one_backend
@needs_samples
def test_a_published_folder_of_episodes():
    folder = SAMPLES / "tfds/prepared/bridge"
    (episode,) = cf.load_tfds(folder)
    assert "action" in next(iter(episode["steps"]))
    with pytest.raises(ValueError, match="nested dataset"):
        cf.load_tfds(folder, batch_size=2)


@pytest.mark.one_backend
@needs_samples
def test_real_digits_come_out_standard(tmp_path, downloads, monkeypatch):
    files = sorted(SAMPLES.glob("images/mnist/*.gz"))
    images, labels = (np.frombuffer(gzip.decompress(f.read_bytes()), np.uint8) for f in files)
    images, labels = images[16:].reshape(-1, 28, 28)[::20], labels[8::20]
    feed_mnist(tmp_path, downloads, monkeypatch, images, labels, 490)
    standard, _ = cf.load_images("mnist", data_dir=tmp_path).arrays()
    assert_allclose([standard.mean(), standard.std()], [0, 1], atol=0.03)
