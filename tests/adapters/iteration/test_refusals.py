"""What cannot be resumed exactly is named, and never resumed wrongly."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from tests.adapters.common import Dataset
from tests.adapters.iteration.common import hdf5, records, rest_of, state_after
from tests.support import write_h5


def state_of(dataset, count=4):
    return state_after(cf.Loader(dataset, "numpy"), count)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda f: hdf5(f, 24), "number of samples: 23 in the state, and 24 here"),
        (lambda f: hdf5(f, seed=8), "seed: 7 in the state, and 8 here"),
        (lambda f: hdf5(f, seed=None), "seed: 7 in the state, and None here"),
        (lambda f: hdf5(f, shuffle=False), "shuffle: True in the state, and False here"),
        (lambda f: hdf5(f, dtype="int64"), "arguments: .* in the state, and .*int64.* here"),
        (lambda f: hdf5(f).take(9), r"operations: absent in the state, and Take\(9\) here"),
        (records, "arguments: .*hdf5.* in the state, and .*tfrecord.* here"),
    ],
)
def test_other_arguments_are_named(tmp_path, other, message):
    with pytest.raises(ValueError, match=message):
        rest_of(other(tmp_path), state_of(hdf5(tmp_path)))


def test_other_values_of_the_same_shape(tmp_path):
    def pipelines(start):
        values = np.arange(start, start + 9)
        path = write_h5(tmp_path / str(start) / "a.h5", {"n": values})
        return cf.load_hdf5(path, "n"), Dataset.from_tensor_slices(values)

    for saved, other in zip(pipelines(0), pipelines(1), strict=True):
        with pytest.raises(ValueError, match="checksum of the data"):
            rest_of(other, state_of(saved))


def test_another_filter(tmp_path):
    def above(bound):
        return hdf5(tmp_path, batch_size=None).filter(lambda n: n > bound)

    with pytest.raises(ValueError, match=r"Filter\(3\) in the state, and Filter\(5\) here"):
        rest_of(above(5), state_of(above(3)))


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        (lambda ds, n: cf.steps.windows(ds.map(tf.size), 3, n), r"windows\(3,2,1\) in the state"),
        (lambda ds, n: cf.steps.batch_by_length(ds, 2, boundaries=[n]), r"length\(2\) in the"),
        (lambda ds, n: cf.steps.batch_by_length(ds, n, boundaries=[9]), "differs in batch_size"),
        (lambda ds, n: cf.steps.batch_by_budget(ds, 20 * n), "differs in batch_size"),
        (lambda ds, n: ds.interleave(Dataset.from_tensor_slices, n), r"Interleave\(2,1\) in the"),
    ],
)
def test_another_grouping(tmp_path, chain, message):
    sequences = hdf5(tmp_path, batch_size=None, shuffle=False).map(tf.range)
    with pytest.raises(ValueError, match=message):
        rest_of(chain(sequences, 3), state_of(chain(sequences, 2)))


def counted(ds):
    counter = tf.Variable(0)
    return ds.map(lambda n: n + counter.assign_add(1))


def flipped(ds):
    layer = keras.layers.RandomFlip()
    return ds.map(lambda n: layer(tf.ones([2, 2, 1])))


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        (lambda ds: ds.shuffle(4, seed=1), "tf.data shuffle"),
        (lambda ds: ds.shuffle(4, reshuffle_each_iteration=False), "tf.data shuffle"),
        (lambda ds: ds.map(lambda n: tf.random.uniform([])), "TensorFlow's own generator"),
        (lambda ds: ds.map(tf.negative, 2, deterministic=False), "deterministic=False"),
        (lambda ds: ds.cache(), "whichever epoch came first"),
        (lambda ds: Dataset.sample_from_datasets([ds, ds]), "without a seed"),
        (lambda ds: Dataset.range(2).flat_map(lambda _: ds), "inside a flat_map"),
        (lambda ds: ds.flat_map(lambda n: Dataset.range(3).shuffle(3)), "shuffles or races"),
        (counted, "keeps state in a variable"),
        (flipped, "Keras layers|own generator"),
    ],
)
@pytest.mark.filterwarnings("ignore:cache.. follows a shuffle")
def test_pipelines_that_do_not_repeat_themselves(tmp_path, chain, message):
    with pytest.warns(cf.DataWarning, match=message):
        state = state_of(chain(hdf5(tmp_path)))
    loader = cf.Loader(chain(hdf5(tmp_path)), "numpy")
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state)
    loader.load_state_dict(state, strict=False)
    assert len(list(loader)) == len(list(loader)) - 4


def test_random_python_shows_in_the_replay(tmp_path):
    generator = np.random.default_rng(0)

    def build():
        return hdf5(tmp_path).map(lambda _: tf.numpy_function(generator.random, [], tf.float64))

    with pytest.raises(ValueError, match="first batch is not the one"):
        rest_of(build(), state_of(build()))


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda state: [state], TypeError, "must be a dict"),
        (lambda state: {}, ValueError, "lacks 'version'"),
        (lambda state: {**state, "version": 2}, ValueError, "newer crossfeed"),
        (lambda state: {**state, "batches": -1}, ValueError, "at least 0"),
        (lambda state: {**state, "epoch": "3"}, ValueError, "must be an integer"),
        (lambda state: {**state, "handovers": [[0, 1]]}, ValueError, "num_shards"),
        (lambda state: {**state, "pipeline": {"seed": "\x1b[2J"}}, ValueError, r"\\x1b"),
    ],
)
def test_damaged_states(tmp_path, damage, error, message):
    with pytest.raises(error, match=message):
        rest_of(hdf5(tmp_path), damage(state_of(hdf5(tmp_path))))
