"""Length, order and shards, for each way of reading."""

import gc
import threading

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.tfdata import lineage
from tests.loaders.tfrecord.records import ID, example, ids, write_ids, write_records
from tests.support import batches, eventually, joined, run_python

WAYS = {
    "plain": ("", {}),
    "compressed": ("GZIP", {}),
    "unscanned": ("", {"scan": False, "features": ID}),
    "graph": ("ZLIB", {"graph_only": True}),
    "unscanned graph": ("GZIP", {"graph_only": True, "scan": False, "features": ID}),
}
every_way = pytest.mark.parametrize("way", WAYS)


def loading(folder, counts, way):
    compression, options = WAYS[way]
    write_ids(folder, counts, compression)
    return lambda **more: cf.load_tfrecord(folder, **options, **more)


@every_way
def test_files_are_read_in_order(tmp_path, way):
    load = loading(tmp_path, [3, 0, 1500, 2], way)
    dataset = load(batch_size=700)
    assert [len(batch["id"]) for batch in batches(dataset)] == [700, 700, 105]
    assert ids(dataset) == list(range(1505))
    assert dataset.cardinality() == (tf.data.UNKNOWN_CARDINALITY if WAYS[way][1] else 3)
    whole = load(batch_size=700, drop_remainder=True)
    assert whole.element_spec["id"].shape == [700]
    assert ids(whole) == list(range(1400))


@every_way
@settings(max_examples=settings().max_examples // 25)
@given(
    counts=st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any),
    num_shards=st.sampled_from([3, 2, 4]),
    shuffle=st.sampled_from([True, False, "blocks"]),
    seed=st.sampled_from([5, None]),
    batch_size=st.sampled_from([2, None]),
)
def test_shards_are_disjoint_and_even(tmp_path_factory, way, counts, num_shards, **options):
    load = loading(tmp_path_factory.mktemp("shards"), counts, way)
    shards = []
    for index in range(num_shards):
        loader = cf.Loader(load(num_shards=num_shards, shard_index=index, **options), "numpy")
        loader.set_epoch(3)
        shards.append(ids(loader))
        if not WAYS[way][1]:
            assert len(loader) == -(-len(shards[-1]) // (options["batch_size"] or 1))
    assert sorted(each for shard in shards for each in shard) == list(range(sum(counts)))
    assert np.ptp([*map(len, shards)]) <= 1


@pytest.mark.parametrize("way", ["plain", "compressed", "graph"])
def test_only_the_seed_and_epoch_decide_the_order(tmp_path, way):
    load = loading(tmp_path, [300, 20, 400], way)

    def epochs(seed, threads):
        limits = cf.Limits(threads=threads)
        dataset = load(batch_size=50, shuffle=True, seed=seed, shuffle_buffer=40, limits=limits)
        loader = cf.Loader(dataset, "numpy")
        return ids(loader), ids(loader)

    first, second = epochs(1, 1)
    assert sorted(first) == sorted(second) == list(range(720))
    assert first != second
    assert epochs(2, 1)[0] != first
    tf.random.set_seed(99)
    try:
        assert epochs(1, 4) == (first, second)
    finally:
        tf.random.set_seed(None)


def test_plain_files_are_shuffled_as_a_whole(tmp_path):
    load = loading(tmp_path, [1000, 1000], "plain")
    order = ids(load(batch_size=500, shuffle=True, seed=0, shuffle_buffer=2))
    assert abs(np.corrcoef(np.array(order) % 1000, range(2000))[0, 1]) < 0.1


@pytest.mark.parametrize("way", ["compressed", "graph"])
def test_compressed_files_are_interleaved(tmp_path, way):
    load = loading(tmp_path, [1200] * 3, way)
    order = ids(load(batch_size=500, shuffle=True, seed=0, shuffle_buffer=10))
    assert {each // 1200 for each in order[:1000]} == {0, 1, 2}


def test_the_buffer_keeps_to_its_bytes(tmp_path):
    records = [example(id=[number], filler=[bytes(1000)]) for number in range(200)]
    path = write_records(tmp_path / "a", records, "GZIP")
    order = ids(cf.load_tfrecord(path, shuffle=True, seed=0, limits=cf.Limits(cache_bytes=10_000)))
    assert max(record - place for place, record in enumerate(order)) in range(1, 11)


@pytest.mark.one_backend
@pytest.mark.parametrize("way", ["plain", "compressed"])
def test_live_iterators_are_independent(tmp_path, way):
    dataset = loading(tmp_path, [1500, 1500], way)(batch_size=500, shuffle=True)
    pairs = [(one["id"], other["id"]) for one, other in zip(dataset, dataset, strict=True)]
    for side in zip(*pairs, strict=True):
        assert sorted(np.concatenate(side)) == list(range(3000))


@pytest.mark.one_backend
def test_an_abandoned_pass_ends_its_threads(tmp_path):
    def inflating():
        return [each for each in threading.enumerate() if each.name == "crossfeed-prefetch"]

    iterator = iter(loading(tmp_path, [3000], "compressed")(batch_size=2))
    next(iterator)
    assert inflating()
    del iterator
    gc.collect()
    eventually(lambda: not inflating())


def test_a_stream_ends_after_an_ignored_error(tmp_path):
    path = write_ids(tmp_path, [3], "GZIP") / "0.tfrecord"
    dataset = cf.load_tfrecord(path, features=ID, scan=False)
    path.unlink()
    assert list(dataset.ignore_errors()) == []


def test_scattered_records_of_any_size(tmp_path):
    noise = np.random.default_rng(0).bytes
    for size in (3000, 9000):
        records = [noise(size + number % 7) for number in range(1500)]
        paths = [write_records(tmp_path / f"{size}-{n}", records[n::2]) for n in range(2)]
        options = {"features": "raw", "batch_size": 100, "num_shards": 5, "shard_index": 3}
        found = joined(cf.load_tfrecord(paths, **options)).tolist()
        assert found == (records[::2] + records[1::2])[3::5]


def test_a_live_iterator_lets_the_process_exit(tmp_path):
    code = """
        import sys, crossfeed as cf
        dataset = cf.load_tfrecord(sys.argv[1], batch_size=2, shuffle=True, shuffle_buffer=9)
        bare, wrapped = iter(dataset.prefetch(9999)), iter(cf.Loader(dataset, "numpy"))
        print(len(next(bare)["id"]), len(next(wrapped)["id"]))
    """
    assert run_python(code, write_ids(tmp_path, [9000], "GZIP")).stdout.split() == ["2", "2"]


def test_graph_only_runs_on_a_data_service(tmp_path):
    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    worker = service.WorkerServer(service.WorkerConfig(dispatcher.target.split("://")[1]))
    assert dispatcher.target.startswith("grpc://localhost:")
    dataset = loading(tmp_path, [5, 6], "graph")(batch_size=2, shuffle=True)
    try:
        served = ids(dataset.apply(service.distribute("parallel_epochs", dispatcher.target)))
    finally:
        worker.stop()
        dispatcher.stop()
    assert sorted(served) == list(range(11))


@pytest.mark.one_backend
@pytest.mark.parametrize("way", ["graph", "unscanned graph"])
def test_graph_only_calls_no_python(tmp_path, way):
    def operations(dataset):
        variant = tf.data.experimental.to_variant(dataset)
        text = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1).numpy()
        graph = tf.compat.v1.GraphDef.FromString(text)
        return {node.op for function in graph.library.function for node in function.node_def}

    found = operations(loading(tmp_path, [5, 5], way)(batch_size=2, shuffle=True))
    assert "ParseExampleV2" in found
    assert not any("PyFunc" in name for name in found)
    usual = operations(cf.load_tfrecord(tmp_path))
    assert any("PyFunc" in name for name in usual)
    assert "GeneratorDataset" not in usual  # It slows every large allocation of the process.


@pytest.mark.one_backend
def test_the_identity_covers_what_decides_the_elements(tmp_path):
    write_ids(tmp_path, [2, 0, 1])

    def identity(**options):
        plan = lineage.plan_of(cf.load_tfrecord(tmp_path, **options))
        return repr(
            ([file.name for file in plan.fingerprint.files], plan.order, plan.fingerprint.calls)
        )

    def ragged(partition):
        return {"id": tf.io.RaggedFeature(tf.int64, partitions=[partition("id")])}

    differing = [
        {},
        {"features": "raw"},
        {"features": ID},
        {"features": ID, "scan": False},
        {"features": {"id": tf.io.FixedLenFeature([], tf.int64, tf.constant(1, tf.int64))}},
        {"features": ragged(tf.io.RaggedFeature.RowLengths)},
        {"features": ragged(tf.io.RaggedFeature.RowLimits)},
        {"graph_only": True},
        {"skip_damaged": True},
        {"shuffle": True},
        {"shuffle": True, "shuffle_buffer": 5},
        {"shuffle": True, "limits": cf.Limits(cache_bytes=5)},
    ]
    found = [identity(**options) for options in differing]
    assert len(set(found)) == len(differing)
    assert identity(shuffle_buffer=5, limits=cf.Limits(threads=1, cache_bytes=5)) == found[0]
    assert all(f"{number}.tfrecord" in found[0] for number in range(3))
