"""A declared length is checked, and never keeps a pass from ending."""

import os

import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from crossfeed.loaders.tfdata.length import with_length
from tests.support import write_h5


def failing_at(bad, count):
    def check(number):
        with tf.control_dependencies([tf.debugging.assert_none_equal(number, np.int64(bad))]):
            return tf.identity(number)

    return tf.data.Dataset.range(count).map(check)


@pytest.mark.parametrize("declared", [0, 3, 5])
def test_a_pass_of_another_length_raises(declared):
    dataset = with_length(tf.data.Dataset.range(4).filter(lambda _: True), declared)
    assert len(dataset) == declared
    with pytest.raises(tf.errors.FailedPreconditionError, match="expected to contain"):
        list(dataset)


@pytest.mark.parametrize("declared", [4, 5])
def test_ignore_errors_ends_and_keeps_every_sound_element(declared):
    dataset = with_length(failing_at(2, 5), declared).ignore_errors()
    assert list(dataset.as_numpy_iterator()) == [0, 1, 3, 4]


def test_ignore_errors_ends_after_a_file_is_truncated(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.arange(10)})
    dataset = cf.load_hdf5(path, "x", batch_size=4)
    os.truncate(path, 100)
    assert list(dataset.ignore_errors()) == []
