"""Pipelines on a real tf.data service."""

import contextlib
import itertools
import os
import signal
import socket

import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from crossfeed.loaders.images.tfds_builders import tfds_offline
from crossfeed.loaders.tfdata import annotations, lineage
from tests.adapters.integrations.service_cluster import running_cluster, worker_name
from tests.loaders.images.common import noise, write_folder
from tests.loaders.images.test_tfds import stored
from tests.loaders.tfrecord.records import ID, ids, samples, write_ids
from tests.support import assert_same, batches, joined, needs, write_h5

COUNT = 600
EVERY_ID = list(range(COUNT))
NOWHERE = "grpc://127.0.0.1:1"  # For loaders that are refused before they connect.


@pytest.fixture(scope="module")
def living_cluster(tmp_path_factory):
    """Gives the running one, or a new one after a test has killed workers."""
    with contextlib.ExitStack() as stack:
        started = []

        def current():
            if not started or not all(each.is_running() for each in started[-1].workers.values()):
                folder = tmp_path_factory.mktemp("cluster")
                started.append(stack.enter_context(running_cluster(folder)))
            return started[-1]

        yield current


@pytest.fixture
def cluster(living_cluster):
    return living_cluster()


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "one.tfrecord"
    cf.write_tfrecord(path, ({"id": n, "tokens": [n] * (1 + n % 7)} for n in EVERY_ID))
    return path


@pytest.fixture
def served(cluster):
    return lambda dataset, **options: cf.Loader(
        dataset, "numpy", service=cluster.address, **options
    )


def signed(dataset, meeting, stuck=""):
    """Single samples, read in small batches so that a waiting worker holds few of them."""
    return dataset.map(
        lambda batch: {
            **batch,
            "worker": tf.fill(tf.shape(batch["id"]), worker_name(meeting, stuck)),
        }
    ).unbatch()


def test_workers_share_one_file_and_draw_apart(tmp_path, records, served):
    def draw(value, seed):
        return tf.random.stateless_uniform([], seed, 0, 2**62, tf.int64)

    order = {"batch_size": 2, "shuffle": True, "seed": 0, "shuffle_buffer": 20}
    dataset = signed(cf.load_tfrecord(records, features=["id"], **order), tmp_path)
    dataset = dataset.map(lambda sample: {**sample, "draw": sample["id"]})
    loader = served(cf.steps.augment(dataset, draw, fields=["draw"], seed=0).batch(8))
    passes = [joined(loader), joined(loader), joined(loader.repeat(2))]
    assert [sorted(each["id"]) for each in passes] == [EVERY_ID, EVERY_ID, sorted(EVERY_ID * 2)]
    assert set(passes[0]["worker"]) == {b"a", b"b"}
    assert len({draw for each in passes for draw in each["draw"]}) == 4 * COUNT
    # Timing alone would reorder a little. A new shuffle leaves the halves with little in common.
    assert len(set(passes[0]["id"][:300]) & set(passes[1]["id"][:300])) < 230
    assert lineage.annotation(loader.dataset, annotations.Unrepeatable)


def test_the_epoch_reaches_the_workers(tmp_path, served):
    """One part goes to one worker, so that the order is the shuffle's alone."""
    dataset = cf.load_tfrecord(write_ids(tmp_path, [50]), features=ID, scan=False)
    loader = served(cf.steps.prepare(dataset.shuffle(9, seed=1), batch_size=10, training=True))
    first, second = ids(loader), ids(loader)
    loader.set_epoch(1)
    assert first != second == ids(loader)
    assert sorted(first) == list(range(50))


@pytest.mark.parametrize(
    ("compression", "options"),
    [("", {}), ("GZIP", {"graph_only": True}), ("ZLIB", {"scan": False, "features": ID})],
)
def test_shards_are_disjoint(tmp_path, served, compression, options):
    write_ids(tmp_path, [3, 0, 450, 147], compression)
    options = {**options, "batch_size": 32, "shuffle": True, "seed": 3, "num_shards": 2}
    shards = [served(cf.load_tfrecord(tmp_path, shard_index=n, **options)) for n in range(2)]
    for shard in shards:
        shard.set_epoch(5)
    assert sorted(ids(shards[0]) + ids(shards[1])) == EVERY_ID


def test_no_records(tmp_path, served):
    assert ids(served(cf.load_tfrecord(write_ids(tmp_path, [0]), features=ID))) == []


@pytest.mark.parametrize(
    "batched",
    [
        lambda ds: cf.steps.batch_by_length(ds, 16, boundaries=[3], report="lengths"),
        lambda ds: cf.steps.batch_by_budget(ds, 100, report="lengths"),
        lambda ds: cf.steps.prepare(ds, batch_size=16, training=True, seed=0, report="lengths"),
        lambda ds: cf.steps.prepare(ds, batch_size=16, training=False, report="lengths"),
    ],
    ids=["by_length", "by_budget", "training", "evaluation"],
)
def test_batching_steps_lose_nothing(records, served, batched):
    dataset = cf.steps.map_fields(cf.load_tfrecord(records), {"tokens": tf.negative})
    found = [
        (number, tokens[:length].tolist())
        for batch, lengths in batches(served(batched(dataset)))
        for number, tokens, length in zip(
            batch["id"], batch["tokens"], lengths["tokens"], strict=True
        )
    ]
    assert sorted(found) == [(n, [-n] * (1 + n % 7)) for n in EVERY_ID]


def test_mixing_and_padding(records, served):
    pairs = cf.load_tfrecord(records, features=["id"], batch_size=16).map(
        lambda batch: (tf.cast(batch["id"], tf.float32)[:, None], batch["id"])
    )
    loader = served(cf.steps.mix(pairs, mixup_alpha=1, num_classes=COUNT), last_batch="pad")
    (values, labels), mask = joined(loader)
    assert (mask.sum(), len(mask) % 16) == (COUNT, 0)
    assert (labels[mask].max(axis=1) < 1).mean() > 0.9
    np.testing.assert_allclose(labels @ np.arange(COUNT), values[:, 0], atol=1e-2)


def test_plain_tensorflow_with_a_table_and_a_variable(tmp_path, served):
    files = sorted(map(str, write_ids(tmp_path, [5, 6, 7]).iterdir()))
    table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(np.arange(18), np.arange(18) * 2), -1
    )
    added = tf.Variable(0, dtype=tf.int64)
    dataset = tf.data.TFRecordDataset(files).map(
        lambda record: (table[tf.io.parse_single_example(record, ID)["id"]] + added, None)
    )
    loader = served(dataset)
    assert sorted(value for value, _ in loader) == list(range(0, 36, 2))
    added.assign(1)
    assert sorted(value for value, _ in loader) == list(range(1, 36, 2))


@needs("tensorflow_datasets")
def test_tfds(tmp_path, served):
    examples = [{"id": n, "image": noise(3, 2, 3, seed=n), "tokens": [n] * n} for n in range(30)]
    with tfds_offline() as tfds:
        features = {"id": np.int64, "image": tfds.features.Image(shape=(3, 2, 3))}
        features["tokens"] = tfds.features.Sequence(np.int32)
        folder, other = (
            stored(tfds, tmp_path / kind, "things", features, {"train": examples}, file_format=kind)
            for kind in ("tfrecord", "array_record")
        )
    dataset = cf.load_tfds(folder, "train[3:20]+train[-2:]", batch_size=4, shuffle=True)
    expected = [{**e, "image": e["image"].tolist()} for e in (*examples[3:20], *examples[-2:])]
    assert sorted(samples(served(dataset)), key=lambda sample: sample["id"]) == expected
    with pytest.raises(ValueError, match="file_format='tfrecord'"):
        served(cf.load_tfds(other))


def test_images(tmp_path, served):
    write_folder(tmp_path)
    with pytest.raises(ValueError, match=r"limits=cf.Limits\(cache_bytes=0\)"):
        served(cf.load_images(tmp_path).train)
    limits = cf.Limits(cache_bytes=0)
    data = cf.load_images(tmp_path, preprocess="standard", batch_size=5, limits=limits)

    def in_order(images, labels):
        order = np.lexsort(images.reshape(len(images), -1).T)
        return images[order], labels[order]

    assert_same(in_order(*joined(served(data.train))), in_order(*data.arrays()))


REFUSED = {
    "calls Python": lambda ds: ds.map(lambda x: tf.numpy_function(abs, [x], tf.int64)),
    "a generator": lambda ds: tf.data.Dataset.from_generator(list, tf.int64),
    "draws from a seed": lambda ds: ds.map(lambda x: tf.random.uniform([], seed=1)),
    "steps.windows": lambda ds: cf.steps.windows(ds, 3),
    "has a window": lambda ds: ds.window(2).flat_map(lambda window: window),
    "has a cache": cf.steps.cache,
    "has a repeat": lambda ds: cf.steps.prepare(ds, batch_size=2, training=True, repeat=None),
    "has a take": lambda ds: cf.steps.prepare(ds, batch_size=2, training=True, take=5),
    "has a skip": lambda ds: ds.skip(1),
    "has a shard": lambda ds: ds.shard(2, 0),
    "zip or enumerate": lambda ds: ds.enumerate(),
    "has a zip": lambda ds: tf.data.Dataset.zip(ds, ds),
    "concatenates": lambda ds: ds.concatenate(ds),
    "several datasets": lambda ds: tf.data.Dataset.sample_from_datasets([ds, ds]),
    "nested datasets": lambda ds: ds.window(2),
}


@pytest.fixture(scope="module")
def numbers(records):
    return cf.load_tfrecord(records, features=["id"]).map(lambda sample: sample["id"])


@pytest.mark.parametrize("words", REFUSED)
def test_what_would_be_wrong_is_refused(numbers, words):
    dataset = REFUSED[words](numbers)
    with pytest.raises(ValueError, match=words):
        cf.Loader(dataset, "numpy", service=NOWHERE)


def test_python_readers_are_refused(tmp_path, records, numbers):
    path = write_h5(tmp_path / "a.h5", {"x": [1, 2]})
    for dataset, words in (
        (cf.load_hdf5(path, "x").repeat(), "HDF5.*num_shards.*crossfeed convert"),
        (cf.load_tfrecord(records, skip_damaged=True), "skip_damaged=False"),
        (cf.steps.cache(numbers, tmp_path / "cache", fill=True), "has a cache"),
    ):
        with pytest.raises(ValueError, match=words):
            cf.Loader(dataset, "numpy", service=NOWHERE)


def test_bad_arguments(numbers):
    for address in ("", "127.0.0.1", "http://127.0.0.1:5050", "127.0.0.1:99999"):
        with pytest.raises(ValueError, match="such as 'grpc://"):
            cf.Loader(numbers, "numpy", service=address)
    with pytest.raises(TypeError, match="such as 'grpc://"):
        cf.Loader(numbers, "numpy", service=5050)
    with pytest.raises(ValueError, match="patience"):
        cf.Service(NOWHERE, patience=float("nan"))
    with pytest.raises(ValueError, match="pad_weighted"):
        cf.Loader(numbers.batch(2), "numpy", service=NOWHERE, last_batch="pad_weighted")


def test_no_dispatcher(numbers):
    with socket.socket() as held:  # Bound, so that nothing else can be listening there.
        held.bind(("127.0.0.1", 0))
        service = cf.Service(f"127.0.0.1:{held.getsockname()[1]}", patience=0.1)
        with pytest.raises(ConnectionError, match="No dispatcher answers"):
            batches(cf.Loader(numbers, "numpy", service=service))


def test_workers_that_die(tmp_path, records, cluster):
    dataset = signed(cf.load_tfrecord(records, features=["id"], batch_size=2), tmp_path, stuck="b")
    loader = cf.Loader(dataset, "numpy", service=cf.Service(cluster.address, patience=5))
    iterator = iter(loader)
    seen = list(itertools.islice(iterator, 50))
    os.kill(cluster.workers[b"b"].pid, signal.SIGKILL)
    with pytest.warns(cf.DataWarning, match="This pass is incomplete"):
        seen += iterator
    found = [int(sample["id"]) for sample in seen]
    assert len(found) == len(set(found)) < COUNT
    assert COUNT - 1 in found, "The other worker reads all that was not handed out yet."
    assert sorted(ids(loader)) == EVERY_ID

    iterator = iter(loader)
    next(iterator)
    os.kill(cluster.workers[b"a"].pid, signal.SIGKILL)
    with pytest.raises(TimeoutError, match="No worker"):
        list(itertools.islice(iterator, COUNT))
