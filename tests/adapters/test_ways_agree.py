"""A plan gives the same bytes and states through `Batches`, a `Loader`'s threads and tf.data."""

import itertools
import json

import numpy as np
import optree
import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.adapters.iteration.cursor import Cursor
from crossfeed.loaders.core import plan
from tests.sources import SOURCES, write_files
from tests.support import KERAS_BACKEND, assert_same, counting, write_h5

pytestmark = pytest.mark.filterwarnings("ignore:Skipped sample", "ignore:Every epoch will be empty")
EXAMPLES = settings().max_examples // 20
# Each backend's session tries other examples.
own_examples = seed(KERAS_BACKEND)

WAYS = {
    "batches": lambda source, backend, order, options: cf.Batches(
        source, backend, **order, **options
    ),
    "threads": lambda source, backend, order, options: cf.Loader(
        source.dataset(**order), backend, **options
    ),
    "tf.data": lambda source, backend, order, options: cf.Loader(
        source.dataset(**order).prefetch(1), backend, **options
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("ways"))


@st.composite
def orders(draw):
    shards = draw(st.sampled_from([3, 1, 2]))
    return {
        "batch_size": draw(st.sampled_from([4, 7, 2, 3, None, 1, 30])),
        "drop_remainder": draw(st.booleans()),
        "shuffle": draw(st.sampled_from([True, False, "blocks"])),
        "seed": draw(st.integers(0, 9)),
        "num_shards": shards,
        "shard_index": draw(st.integers(0, shards - 1)),
    }


BACKENDS = st.sampled_from([KERAS_BACKEND, "numpy"])
OPTIONS = st.fixed_dictionaries(
    {
        "last_batch": st.sampled_from(["keep", "pad", "drop", "pad_weighted"]),
        "channels_first": st.sampled_from([False, False, True]),
        "even": st.sampled_from([True, False]),
        "prefetch": st.sampled_from([2, 0]),
    }
)


def exactly(batch):
    """Everything that a user could tell two batches apart by, the order of keys included."""

    def of_leaf(leaf):
        array = np.asarray(leaf, object if isinstance(leaf, bytes) else None)
        content = array.tolist() if array.dtype == object else array.tobytes()
        return f"{array.dtype}{array.shape}{content}"

    kinds = optree.tree_map(lambda leaf: type(leaf).__name__, batch)
    return repr((kinds, optree.tree_map(of_leaf, cf.testing.to_numpy(batch))))


def some(batches, count=None):
    return list(map(exactly, itertools.islice(batches, count)))


def built(make):
    try:
        return make()
    except ValueError as error:
        return str(error).partition(" in ")[0]  # What follows quotes each way's own spec.


def length_of(loader):
    try:
        return len(loader)
    except TypeError:
        return None


def assert_agree(makers, stop, most=None):
    """Two epochs, the states on the way, and each way going on from another's state."""
    loaders = list(map(built, makers))
    if refusals := [each for each in loaders if isinstance(each, str)]:
        assert refusals == refusals[:1] * len(loaders)
        return
    seen = []
    for loader in loaders:
        loader.set_epoch(3)
        first, iterator = some(loader, most), iter(loader)
        head = some(iterator, stop)
        state = json.dumps(loader.state_dict(), sort_keys=True)
        seen.append((length_of(loader), first, head, state, some(iterator, most)))
        assert length_of(loader) in (None, len(first))
    assert seen == seen[:1] * len(loaders)
    _, _, head, state, rest = seen[0]
    if len(head) == stop > 0:
        for loader in loaders:
            loader.load_state_dict(json.loads(state))
            assert some(loader, most) == rest


@pytest.mark.parametrize("name", SOURCES)
@own_examples
@settings(max_examples=EXAMPLES)
@given(orders(), OPTIONS, st.integers(0, 4), st.sampled_from([4096, 8]), BACKENDS)
def test_any_layout_order_and_options(folder, name, order, options, stop, group, backend):
    # A graph cannot tell batches of one sample from elements that it has not counted.
    assume(order["batch_size"] not in (1, None) or options["last_batch"] == "keep")
    source = SOURCES[name](folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_GROUP_SAMPLES", group)
        assert_agree(
            [lambda way=way: way(source, backend, order, options) for way in WAYS.values()], stop
        )


@own_examples
@settings(max_examples=3 * EXAMPLES)
@given(orders(), OPTIONS, st.sampled_from([2, 3, None]), st.integers(0, 9))
def test_repeats_come_before_batching(folder, order, options, repeat, stop):
    size, drop = order["batch_size"], order["drop_remainder"]
    assume(size not in (1, None))
    source = SOURCES["pairs"](folder)

    def chained():
        samples = source.dataset(**{**order, "batch_size": None, "drop_remainder": False})
        return cf.Loader(samples.repeat(repeat).batch(size, drop), "numpy", **options)

    direct = lambda: cf.Batches(source, "numpy", repeat=repeat, **order, **options)  # noqa: E731
    assert_agree([direct, chained], stop, most=None if repeat else 12)


@own_examples
@settings(max_examples=2 * EXAMPLES)
@given(orders(), orders(), st.booleans(), st.integers(1, 2))
def test_all_go_on_alike_with_other_shards_and_batches(folder, before, after, even, stop):
    source, after = (
        SOURCES["padded"](folder),
        {**after, **{n: before[n] for n in ("shuffle", "seed")}},
    )
    assume(not (before["drop_remainder"] or after["drop_remainder"]) or not even)
    stopped = cf.Batches(source, "numpy", **before, even=even)
    iterator = iter(stopped)
    assume(len(some(iterator, stop)) == stop)
    seen = []
    for way in WAYS.values():
        loader = way(source, "numpy", after, {"even": even})
        loader.load_state_dict(stopped.state_dict())
        seen.append((some(loader), loader.state_dict(), some(loader)))
    assert seen == seen[:1] * len(WAYS)


@pytest.mark.parametrize(
    "options", [{}, {"last_batch": "pad", "channels_first": True, "even": True}]
)
def test_only_what_is_chained_goes_through_tf_data(folder, monkeypatch, options):
    opened, original = [], Cursor.__init__
    monkeypatch.setattr(Cursor, "__init__", lambda *given: opened.append(original(*given)))
    order = {"batch_size": 4, "num_shards": 2, "shard_index": 1}
    loader = cf.Loader(cf.load_hdf5(folder / "h5", "pixels", **order), "numpy", **options)
    frames = cf.make_dataloader(folder / "h5", 4, "pixels", image_range=(0, 255))
    assert len(some(loader)) == 3
    assert len(some(frames)) == len(some(cf.Loader(frames, "tensorflow"))) == 6
    assert not opened
    assert some(loader.map(lambda *batch: batch if options else batch[0])) == some(loader)
    assert len(opened) == 1


def test_a_repeat_of_batches_is_not_taken_for_a_repeat_of_samples(folder):
    source, order = SOURCES["numbers"](folder), {"batch_size": 4, "shuffle": True, "seed": 0}
    batches = cf.Batches(source, "numpy", repeat=2, **order)
    iterator = iter(batches)
    some(iterator, 8)
    with pytest.raises(ValueError, match="differs in what is repeated"):
        cf.Loader(source.dataset(**order).repeat(2), "numpy").load_state_dict(batches.state_dict())


@pytest.mark.parametrize("batch_size", [3, 4])
def test_tensorflow_may_compute_with_and_keep_what_threads_have_read(tmp_path, batch_size):
    import tensorflow as tf

    values = counting(60, 4099, dtype="int32")  # Only some of the batches are aligned.
    dataset = cf.load_hdf5(write_h5(tmp_path / "a.h5", {"x": values}), "x", batch_size=batch_size)
    loader = cf.Loader(dataset, "tensorflow")
    held = [batch for _ in range(8) for batch in loader]
    assert_same(tf.concat([batch + 1 for batch in held], 0).numpy(), np.tile(values + 1, (8, 1)))


@pytest.mark.parametrize("last_batch", ["keep", "drop"])
def test_a_graph_goes_on_where_the_threads_have_stopped(folder, last_batch):
    import tensorflow as tf

    dataset = SOURCES["numbers"](folder).dataset(batch_size=3, shuffle=True, seed=0)
    whole, resumed = (cf.Loader(dataset, "tensorflow", last_batch=last_batch) for _ in range(2))
    unbroken = iter(whole)
    some(unbroken, 2)
    resumed.load_state_dict(whole.state_dict())
    iterator = iter(resumed)
    taken = [next(iterator), next(iterator), tf.function(lambda it: next(it))(iterator), *iterator]
    assert some(taken) == some(unbroken)
