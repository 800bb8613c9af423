"""One rank's state goes on with other numbers of shards and other batch sizes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.core.ordering.order import (
    Blocks,
    EngineShards,
    Order,
    PassKey,
    Resharding,
    Start,
)
from crossfeed.loaders.core.ordering.resuming import resumed_ids
from tests.adapters.common import flat
from tests.adapters.iteration.common import hdf5, records, rest_of, state_after, stored, take
from tests.support import batches


@given(
    total=st.integers(1, 90),
    shuffle=st.sampled_from([False, True, "blocks", "lazy"]),
    stages=st.lists(st.tuples(st.integers(1, 5), st.integers(0, 12)), max_size=3),
    last=st.integers(1, 5),
)
def test_every_sample_comes_once_over_any_stages(total, shuffle, stages, last):
    key, blocks = PassKey(1, 2, 3, 0), Blocks(np.arange(0, total, 7), 2)
    seen, reshardings = [], ()
    for count, done in [*stages, (last, total)]:
        for index in range(count):
            order = Order(shuffle=shuffle, seed=1, num_shards=count, shard_index=index)
            seen += resumed_ids(order, total, key, blocks, Start(reshardings=reshardings), 0)[
                :done
            ].tolist()
        reshardings += (Resharding(count, done),)
    assert sorted(seen) == list(range(total))


@settings(max_examples=6)
@given(
    load=st.sampled_from([hdf5, records]),
    stages=st.lists(st.tuples(*[st.integers(1, 3)] * 3), min_size=3, max_size=3),
)
def test_two_changes_in_one_epoch(tmp_path_factory, load, stages):
    folder, seen, state = tmp_path_factory.mktemp("elastic"), [], None
    for number, (count, batch_size, steps) in enumerate(stages):
        order = {"num_shards": count, "batch_size": batch_size}
        ranks = [cf.Loader(load(folder, 61, shard_index=i, **order), "numpy") for i in range(count)]
        for rank in ranks:
            rank.load_state_dict(state) if state else rank.set_epoch(5)
            seen += flat(take(iter(rank), steps if number < 2 else 99))
        state = stored(ranks[-1].state_dict())
    assert sorted(seen) == list(range(61))
    fresh = cf.Loader(load(folder, 61, shard_index=count - 1, **order), "numpy")
    fresh.set_epoch(5)
    batches(fresh)
    assert flat(ranks[-1]) == flat(fresh)


def test_evened_ranks_stay_even_after_a_change(tmp_path):
    def ranks(count, batch_size):
        order = {"num_shards": count, "batch_size": batch_size}
        shards = [hdf5(tmp_path, 103, shard_index=index, **order) for index in range(count)]
        return [cf.Loader(shard, "numpy", even=True) for shard in shards]

    before = ranks(4, 5)
    seen = [n for rank in before for n in flat(take(iter(rank), 2))]
    rests = [rest_of(rank, before[0].state_dict()) for rank in ranks(2, 4)]
    assert [list(map(len, rest)) for rest in rests] == [[4] * 7 + [3]] * 2
    seen += [n for rest in rests for n in flat(rest)]
    assert len(seen) == len(set(seen)) == 102


def engine_ranks(folder, count, **options):
    shards = (hdf5(folder, 24, num_shards=EngineShards(count), shard_index=i) for i in range(count))
    return [cf.Loader(shard, "numpy", **options) for shard in shards]


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_a_single_process_needs_no_evening_but_is_the_same_pipeline(tmp_path, before, after):
    ranks = engine_ranks(tmp_path, before)
    seen = [n for rank in ranks for n in flat(take(iter(rank), 2))]
    for rank in engine_ranks(tmp_path, after):
        seen += flat(rest_of(rank, ranks[0].state_dict()))
    assert sorted(seen) == list(range(24))


def test_dropping_ranks_become_one_between_epochs(tmp_path):
    rank, alone = (engine_ranks(tmp_path, count, last_batch="drop")[0] for count in (2, 1))
    batches(rank)
    rest = rest_of(alone, rank.state_dict())
    batches(alone)
    assert flat(rest) == flat(alone)


def test_a_shuffle_buffer_is_the_same_on_shards_of_any_length(tmp_path):
    def shard(count, index):
        ds = hdf5(tmp_path, batch_size=None, shuffle=False, num_shards=count, shard_index=index)
        return cf.Loader(cf.steps.prepare(ds, batch_size=3, training=True, seed=0), "numpy")

    larger = shard(2, 0)
    assert flat(rest_of(shard(2, 1), state_after(larger, 2))) == flat(batches(shard(2, 1))[2:])
    batches(larger)
    assert len(flat(rest_of(shard(3, 0), larger.state_dict()))) == 8


def test_a_replaying_rank_takes_another_ranks_state(tmp_path):
    def shard(index):
        return records(tmp_path, compression="gzip", num_shards=2, shard_index=index)

    state = state_after(cf.Loader(shard(0), "numpy"), 2)
    assert flat(rest_of(shard(1), state)) == flat(batches(shard(1))[2:])


@pytest.mark.parametrize(
    "load",
    [
        lambda f, **order: hdf5(f, seed=None, **order),
        lambda f, **order: records(f, compression="gzip", **order),
        lambda f, **order: hdf5(f, **order).repeat(2),
        lambda f, **order: hdf5(f, **order).enumerate(),
    ],
)
def test_other_pipelines_change_only_between_epochs(tmp_path, load):
    loader = cf.Loader(load(tmp_path, num_shards=2), "numpy")
    with pytest.raises(ValueError, match=r"num_shards: 2 in the state, and 3 here.*can seek"):
        rest_of(load(tmp_path, num_shards=3), state_after(loader, 2))
    batches(loader)
    assert len(rest_of(load(tmp_path, num_shards=3), loader.state_dict())) in (3, 6)
