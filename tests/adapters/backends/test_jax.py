"""JAX, on the four virtual CPU devices that conftest.py asks for."""

import numpy as np
import pytest

import crossfeed as cf
from tests.adapters.common import Dataset, flat, read_by
from tests.support import assert_same, counting, eventually

jax = pytest.importorskip("jax")
P = jax.sharding.PartitionSpec


def sharding(*axes, shape=(4, 1)):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), shape), ("data", "model"))
    return jax.sharding.NamedSharding(mesh, P(*axes))


def shard_shapes(array):
    return [shard.data.shape for shard in array.addressable_shards]


def test_batches_are_split_without_a_device_axis_and_scalars_are_replicated():
    dataset = Dataset.from_tensor_slices(counting(8, 3)).batch(8).map(lambda x: (x, 0.5, "name"))
    ((x, scalar, name),) = cf.Loader(dataset, "jax", device=sharding("data"))
    assert_same(np.asarray(x), counting(8, 3))
    assert x.sharding == sharding("data")
    assert shard_shapes(x) == [(2, 3)] * 4
    assert shard_shapes(scalar) == [()] * 4
    assert name == b"name"


def test_a_tree_of_devices_and_shardings():
    element = {"x": counting(4, 6), "rest": (counting(4), counting(2)), "anywhere": counting(1)}
    split, third = sharding("data", "model", shape=(2, 2)), jax.devices("cpu")[2]
    device = {"x": split, "rest": third, "anywhere": None}
    (batch,) = cf.Loader(Dataset.from_tensors(element), "jax", device=device)
    assert shard_shapes(batch["x"]) == [(2, 3)] * 4
    assert [leaf.devices() for leaf in batch["rest"]] == [{third}] * 2
    assert not batch["anywhere"].committed


@pytest.mark.parametrize(
    ("device", "error"),
    [
        ("cpu", TypeError),
        (P("data"), TypeError),
        ((None,) * 3, ValueError),
        ({"x": None}, ValueError),
    ],
)
def test_unfit_devices_are_refused_at_once(device, error):
    with pytest.raises(error, match="device must be"):
        cf.Loader(Dataset.from_tensors((1, 2)), "jax", device=device)


def test_the_consumers_default_device_applies():
    second = jax.devices("cpu")[1]
    with jax.default_device(second):
        assert [n.devices() for n in cf.Loader(Dataset.range(2), "jax")] == [{second}] * 2


def test_batches_are_placed_ahead_while_the_step_runs():
    def placed():
        return sum(array.shape == (13, 1, 1) for array in jax.live_arrays())

    dataset = read_by(lambda n: n, 260).batch(13).map(lambda n: n[:, None, None])
    iterator = iter(cf.Loader(dataset, "jax", prefetch=3))
    batch = next(iterator)
    eventually(lambda: placed() == 1 + 3)
    del iterator, batch
    eventually(lambda: placed() == 0)


def test_a_last_batch_that_the_mesh_does_not_divide_is_kept_whole_on_each_device():
    loader = cf.Loader(Dataset.range(11).batch(8), "jax", device=sharding("data"))
    assert [shard_shapes(batch) for batch in loader] == [[(2,)] * 4, [(3,)] * 4]
    assert flat(loader) == list(range(11))


def test_a_batch_size_that_the_mesh_does_not_divide_is_an_error():
    with pytest.raises(ValueError, match=r"6 rows.*multiple of 4, or last_batch='pad'"):
        list(cf.Loader(Dataset.range(12).batch(6), "jax", device=sharding("data")))


@pytest.mark.parametrize("batch_size", [8, 6, 200])
@pytest.mark.parametrize("per_leaf", [False, True])
def test_padded_evaluation_is_exact_and_compiles_once(batch_size, per_leaf):
    x, y = np.random.default_rng(0).integers(1, 50, (2, 103), np.int32)
    traces = []

    @jax.jit
    def errors(batch, mask):
        traces.append(None)
        return (abs(batch[0] - batch[1]) * mask).sum(), mask.sum()

    device = (sharding("data"),) * 2 if per_leaf else sharding("data")
    dataset = Dataset.from_tensor_slices((x, y)).batch(batch_size)
    elements = list(cf.Loader(dataset, "jax", device=device, last_batch="pad"))
    assert all(leaf.sharding == sharding("data") for leaf in jax.tree.leaves(elements))
    assert np.sum([errors(*e) for e in elements], 0).tolist() == [abs(x - y).sum(), 103]
    assert len(traces) == 1


@pytest.mark.parametrize(
    "values",
    [np.int64([1, 2**40 + 5]), np.int64([-(2**31) - 1]), np.uint64([2**32]), np.float64([1e300])],
)
def test_a_value_that_does_not_fit_raises_unless_x64_is_on(values):
    loader = cf.Loader(Dataset.from_tensors((0, {"id": values})), "jax")
    with pytest.raises(cf.DataError, match=rf"batch\[1\]\['id'\] is {values.dtype}.*X64"):
        list(loader)
    with jax.enable_x64(True):
        ((_, batch),) = loader
    assert_same(np.asarray(batch["id"]), values)


def test_values_that_fit_are_narrowed():
    edges = np.int64([-(2**31), 2**31 - 1]), np.uint64([2**32 - 1]), np.float64([np.inf, np.nan])
    (batch,) = cf.Loader(Dataset.from_tensors(edges), "jax")
    expected = np.int32(edges[0]), np.uint32(edges[1]), np.float32(edges[2])
    assert_same(cf.testing.to_numpy(batch), expected)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_donating_a_batch_leaves_a_cache_as_it_was():
    loader = cf.Loader(Dataset.from_tensors(counting(64, 64)).map(abs).cache(), "jax")
    add_one = jax.jit(lambda x: x + 1, donate_argnums=0)
    for _ in range(3):
        (batch,) = loader
        assert_same(np.asarray(add_one(batch)), counting(64, 64, start=1))
