"""WormPose's files, against ones that TensorFlow writes and parses."""

import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from tests.loaders.tfrecord.records import example, read_records, write_records
from tests.support import assert_same, batches, counting, joined, trains

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 6, 6), np.uint8)
LABELS = counting(10, 2, 3)
RECORDS = [
    example(data=[image.tobytes()], label0=labels[0].tolist(), label1=labels[1].tolist())
    for image, labels in zip(IMAGES, LABELS, strict=True)
]


@pytest.fixture
def paths(tmp_path):
    halves = {"a": RECORDS[:4], "b": RECORDS[4:]}
    return [write_records(tmp_path / name, each, "GZIP") for name, each in halves.items()]


def test_evaluation_is_ordered_and_complete(paths):
    dataset = cf.wormpose.get_tfrecord_dataset(paths, (4, 9), 4, 3, is_train=False)
    assert len(dataset) == 3
    assert_same(joined(dataset), (IMAGES.reshape(10, 4, 9, 1) / np.float32(255), LABELS))


def test_training_is_shuffled_and_endless(paths):
    dataset = cf.wormpose.get_tfrecord_dataset(paths, (6, 6), 4, 3, is_train=True, seed=0)
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    assert {len(images) for images, _ in batches(dataset.take(5))} == {4}
    images, labels = joined(dataset.take(5))
    order = labels[:, 0, 0].astype(int) // 6
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert list(order[:10]) != list(order[10:])
    assert_same((images[..., 0], labels), (IMAGES[order] / np.float32(255), LABELS[order]))


@trains
def test_keras_trains_on_it(paths):
    import keras

    layers = [keras.layers.Flatten(), keras.layers.Dense(6), keras.layers.Reshape((2, 3))]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    dataset = cf.wormpose.get_tfrecord_dataset(paths, (6, 6), 5, 3, True)
    first, second = model.fit(dataset, epochs=2, steps_per_epoch=2, verbose=0).history["loss"]
    assert second < first


def test_read(paths):
    found = cf.testing.to_numpy(list(cf.wormpose.read(paths[0], 3)))
    assert_same(found, [(IMAGES[number], list(LABELS[number])) for number in range(4)])


def test_wrong_sizes_are_errors(paths, tmp_path):
    with pytest.raises(cf.DataError, match=r"record 0 .*36 bytes in a value, not 25"):
        cf.wormpose.get_tfrecord_dataset(paths, (5, 5), 4, 3, False)
    with pytest.raises(cf.DataError, match=r"record 0 .*3 values, not 4"):
        list(cf.wormpose.read(paths[0], 4))
    oblong = example(data=[bytes(12)], label0=[0.0] * 3, label1=[0.0] * 3)
    path = write_records(tmp_path / "c", [RECORDS[0], oblong], "GZIP")
    with pytest.raises(cf.DataError, match="record 1: an image of 12 bytes is not square"):
        list(cf.wormpose.read(path, 3))


def test_the_writer_writes_the_same_records(tmp_path):
    with cf.wormpose.TfrecordLabeledDataWriter(tmp_path / "a") as writer:
        for image, labels in zip(IMAGES, LABELS.astype("float64"), strict=True):
            writer.write({"image_data": np.asfortranarray(image), "label_data": tuple(labels)})
        with pytest.raises(TypeError, match="uint8"):
            writer.write({"image_data": IMAGES[0] / 255, "label_data": LABELS[0]})
        with pytest.raises(ValueError, match="two vectors"):
            writer.write({"image_data": IMAGES[0], "label_data": LABELS[0, 0]})
    parse = tf.train.Example.FromString
    assert [*map(parse, read_records(tmp_path / "a", "GZIP"))] == [*map(parse, RECORDS)]
