"""What a `Loader` straight over `load_hdf5` does besides giving batches, whatever runs it."""

import collections
import pickle

import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from tests.released.pickled import first_of_two_shards
from tests.support import KERAS_BACKEND, assert_same, batches, trains

Pair = collections.namedtuple("Pair", ["second", "first"])


@pytest.fixture(params=sorted({"numpy", "tensorflow", KERAS_BACKEND}))
def backend(request):
    return request.param


def numbers(data, **options):
    """Return the numbers up to 22, in six shuffled batches."""
    order = {"batch_size": 4, "shuffle": True, "seed": 7, **options}
    return cf.load_hdf5(data / "numbers", "id", **order)


def flat(some_batches):
    return [number for batch in some_batches for number in cf.testing.to_numpy(batch).tolist()]


def first_of(dataset, backend, **options):
    with cf.Loader(dataset, backend, **options) as loader:
        return next(iter(loader))


def take(loader, count):
    """Drop a pass after `count` batches, and return their numbers."""
    iterator = iter(loader)
    return flat([next(iterator) for _ in range(count)])


def place(loader):
    state = loader.state_dict()
    return state["epoch"], state["batches"]


def called_from(module, expression, **names):
    """Evaluate an expression in a frame that belongs to `module`, without importing it."""
    return eval(expression, {"__name__": module, **names})


@pytest.fixture(scope="module")
def epoch(data):
    """The numbers of each of the first epochs. Without shards, `set_epoch` gives the same."""
    loader = cf.Loader(numbers(data), "numpy")
    found = [flat(loader) for _ in range(7)]
    assert len(set(map(tuple, found))) == len(found)
    return found


@pytest.mark.parametrize(("count", "following"), [(1, 0), (3, 0), (4, 1)])
def test_a_first_pass_is_free_if_dropped_within_three_batches(
    data, backend, epoch, count, following
):
    loader = cf.Loader(numbers(data), backend)
    assert take(loader, count) == epoch[0][: 4 * count]
    assert flat(loader) == epoch[following]


def test_one_look_is_free_and_set_epoch_grants_another(data, backend, epoch):
    loader = cf.Loader(numbers(data), backend)
    assert [take(loader, 1) for _ in range(3)] == [epoch[n][:4] for n in (0, 0, 1)]
    loader.set_epoch(5)
    assert take(loader, 1) == epoch[5][:4]
    assert flat(loader) == epoch[5]


def test_a_whole_pass_of_few_batches_is_no_look(data, backend, epoch):
    loader = cf.Loader(numbers(data, batch_size=12), backend)
    assert take(loader, 2) == epoch[0]
    assert flat(loader) == epoch[1]


def test_a_look_keeps_a_restored_place(data, backend, epoch):
    saved, loader = cf.Loader(numbers(data), backend), cf.Loader(numbers(data), backend)
    take(saved, 2)
    loader.load_state_dict(saved.state_dict())
    assert take(loader, 1) == epoch[0][8:12]
    assert flat(loader) == epoch[0][8:]


def test_an_iterator_takes_its_epoch_at_the_first_next(data, backend, epoch):
    loader = cf.Loader(numbers(data), backend)
    unused, earlier, later = iter(loader), iter(loader), iter(loader)
    begun = [next(later)]
    assert flat(earlier) == epoch[1]
    assert flat([*begun, *later]) == epoch[0]
    loader.set_epoch(5)
    assert flat(unused) == epoch[5]


def test_a_loaders_pass_moves_its_bare_dataset_on(data, backend, epoch):
    dataset = numbers(data)
    loader = cf.Loader(dataset, backend)
    assert flat(loader) == epoch[0]
    assert flat(dataset) == epoch[1]
    assert flat(loader.dataset) == epoch[2]
    # The loader keeps a count of its own, and takes the dataset back to it.
    assert flat(loader) == epoch[1]
    assert flat(dataset) == epoch[2]
    loader.set_epoch(5)
    assert flat(dataset) == epoch[5]


def test_tf_distribute_goes_on_from_the_loaders_last_pass(data, backend, epoch):
    loader = cf.Loader(numbers(data), backend)
    assert flat(loader) == epoch[0]
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    assert flat(strategy.experimental_distribute_dataset(loader)) == epoch[1]


def test_even_cuts_a_batch_after_it_was_padded(data, backend):
    # The shard has rows 0, 2, 4, 6 and 8. Evening drops the last, which is the longest.
    options = {"max_frames": 9, "batch_size": 5, "num_shards": 2, "shapes": "pad"}
    dataset = cf.load_hdf5(data / "kinds.h5", cf.Field("rows", pad_value=-1), **options)
    (batch,) = batches(cf.Loader(dataset, backend, even=True))
    rows = [[-1, -1, -1, -1], [21, -1, -1, -1], [41, 42, -1, -1], [61, 62, 63, -1]]
    assert_same(batch, np.array(rows, "int32"))


@pytest.mark.parametrize(
    ("key", "options", "splits", "values"),
    [
        ("rows", {}, [[0, 0, 3]], [11, 12, 13]),
        ("rows", {"frames": 2}, [[0, 2, 4], [0, 0, 3, 4, 8]], [11, 12, 13, 21, 31, 32, 33, 34]),
        ("runs/*/line", {"shapes": "ragged"}, [[0, 2, 4]], [1, 2, 3, 4]),
        ("runs/*/grid", {"shapes": "ragged"}, [[0, 1, 2], [0, 2, 4]], [1, 2, 3, 4]),
        # An axis of one size is ragged too, if a ragged one follows it.
        (
            "runs/*/grid",
            {"shapes": "ragged", "frames": 2},
            [[0, 2, 4], [0, 1, 2, 3, 4], [0, 2, 4, 6, 8]],
            [1, 2, 3, 4, 5, 6, 7, 8],
        ),
    ],
)
def test_ragged_batches_nest_once_for_each_axis(data, backend, key, options, splits, values):
    batch = first_of(cf.load_hdf5(data / "kinds.h5", key, batch_size=2, **options), backend)
    for expected in splits:
        assert isinstance(batch, tf.RaggedTensor if backend == "tensorflow" else cf.Ragged)
        found = cf.testing.to_numpy(batch.row_splits)
        assert_same(found, np.array(expected, "int32" if backend == "jax" else "int64"))
        batch = batch.values
    assert cf.testing.to_numpy(batch).tolist() == values


def ragged_spec(shape, dtype):
    return tf.RaggedTensorSpec(shape, dtype, len(shape) - 1, tf.int64)


_GRID, _TWO, _FULL = "runs/*/grid", {"batch_size": 2}, {"batch_size": 2, "drop_remainder": True}


@pytest.mark.parametrize(
    ("key", "options", "spec"),
    [
        ("rows", {}, tf.TensorSpec([None], tf.int32)),
        ("rows", {"frames": 2}, ragged_spec([2, None], tf.int32)),
        ("rows", _TWO, ragged_spec([None, None], tf.int32)),
        ("rows", {"frames": 2, **_FULL}, ragged_spec([2, 2, None], tf.int32)),
        ("rows", {"shapes": "pad", **_TWO}, tf.TensorSpec([None, None], tf.int32)),
        (_GRID, {"shapes": "ragged"}, tf.TensorSpec([None, None], tf.int16)),
        (_GRID, {"shapes": "ragged", **_TWO}, ragged_spec([None, None, None], tf.int16)),
        (_GRID, {"shapes": "pad", **_FULL}, tf.TensorSpec([2, None, None], tf.int16)),
    ],
)
def test_the_element_spec_of_varying_shapes(data, backend, key, options, spec):
    dataset = cf.load_hdf5(data / "kinds.h5", key, **options)
    assert dataset.element_spec == spec
    assert cf.Loader(dataset, backend).element_spec == spec


@pytest.mark.parametrize("batch_size", [None, 2])
def test_dicts_keep_their_order_and_named_tuples_their_type(data, backend, batch_size):
    pair = Pair("runs/*/step", cf.Field("runs/*/gain", axis=None))
    key = {"z": pair, "a": {"y": "runs/*/step", "b": cf.Origin()}}
    batch = first_of(cf.load_hdf5(data / "kinds.h5", key, batch_size=batch_size), backend)
    assert type(batch) is dict
    assert (list(batch), list(batch["a"])) == (["z", "a"], ["y", "b"])
    assert list(batch["a"]["b"]) == ["dataset", "file", "frame"]
    assert type(batch["z"]) is Pair
    assert [leaf.dtype.name for leaf in cf.testing.to_numpy(batch["z"])] == ["int32", "float32"]

    table = first_of(cf.load_hdf5(data / "kinds.h5", "table", batch_size=batch_size), backend)
    assert list(table) == ["weight", "count", "name", "corner"]


def test_a_single_sample_has_arrays_without_axes_and_bytes(data, backend):
    dataset = cf.load_hdf5(data / "kinds.h5", ("text", "code", "table"), skip_frames=2)
    text, code, row = first_of(dataset, backend)
    batch = first_of(numbers(data), backend)
    assert type(row["count"]) is type(batch)
    assert (tuple(row["count"].shape), int(row["count"])) == ((), -2)
    strings = [text, code, row["name"]]
    if backend == "tensorflow":
        assert [(each.dtype, each.shape) for each in strings] == [(tf.string, [])] * 3
        strings = [each.numpy() for each in strings]
    assert [type(each) for each in strings] == [bytes] * 3
    assert strings == ["ézz".encode(), b"c4", b"n2"]


def test_a_caller_inside_keras_gets_tensorflows_tensors(data, backend):
    loader = cf.Loader(numbers(data), backend)
    assert isinstance(called_from("keras.layers", "next(iter(x))", x=loader), tf.Tensor)
    other = called_from("keras_like", "next(iter(x))", x=loader)
    assert isinstance(other, tf.Tensor) == (backend == "tensorflow")


def test_keras_may_not_shard_a_shard_again(data, backend):
    loader = cf.Loader(numbers(data, num_shards=2), backend)
    with pytest.raises(ValueError, match="auto_shard_dataset=False"):
        called_from("keras.distribution", "x.shard(2, 0)", x=loader)
    with pytest.warns(cf.DataWarning, match="shard 0 of 2 already"):
        assert len(loader.shard(2, 0)) == 2


def test_keras_predicts_from_one_whole_epoch_at_a_time(data, backend, epoch):
    import keras

    model = keras.Sequential([keras.layers.Identity()])
    model.compile(run_eagerly=True)
    loader = cf.Loader(numbers(data), backend)
    assert [model.predict(loader, verbose=0).tolist() for _ in range(2)] == epoch[:2]
    assert place(loader) == (2, 0)
    with pytest.raises(ValueError, match="pad_weighted"):
        model.predict(cf.Loader(numbers(data), backend, last_batch="pad"), verbose=0)


@trains
def test_the_look_that_keras_builds_a_model_from_costs_no_epoch(data, backend, epoch):
    import keras

    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mae", run_eagerly=True)
    dataset = cf.load_hdf5(data / "numbers", ("x", "id"), batch_size=12, shuffle=True, seed=7)
    loader = cf.Loader(dataset, backend)
    next(iter(loader))  # This uses up the free look, so Keras's must be recognised as its own.
    model.fit(loader, epochs=2, shuffle=False, verbose=0)
    assert place(loader) == (2, 0)
    assert flat(ids for _, ids in loader) == epoch[2]


@pytest.mark.parametrize(
    ("module", "recognised"),
    [("lightning.pytorch.loops", True), ("pytorch_lightning.loops", True), ("training", False)],
)
def test_lightning_ends_an_epoch_by_taking_len_batches(data, backend, module, recognised):
    loader = cf.Loader(numbers(data), backend)
    iterator = called_from(module, "iter(x)", x=loader)
    for _ in range(len(loader)):
        next(iterator)
    # Lightning has no use for TensorFlow's tensors, so it is not looked for on that backend.
    assert place(loader) == ((1, 0) if recognised and backend != "tensorflow" else (0, 6))


@pytest.mark.parametrize("through_pickle", [False, True])
def test_auto_shard_turns_even_on_through_its_number(data, backend, through_pickle):
    shard = first_of_two_shards()
    count = (pickle.loads(pickle.dumps(shard)) if through_pickle else shard)["num_shards"]
    assert isinstance(count, int)

    def samples(num_shards, **options):
        return len(flat(cf.Loader(numbers(data, num_shards=num_shards), backend, **options)))

    assert (samples(count), samples(count, even=False), samples(int(count))) == (11, 12, 12)
