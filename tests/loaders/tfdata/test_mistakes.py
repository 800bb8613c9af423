"""Pipelines that lose, leak or mispair samples get one warning, and sound ones get none.

Each case is also read, and what it delivers decides whether a warning is due.
"""

import contextlib
import warnings

import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from tests.support import aged, batches, counting, write_h5

Dataset = tf.data.Dataset
COUNT = 60
SEEDED = {"shuffle": True, "seed": 1}
BLOCKS = {"shuffle": "blocks", "seed": 1, "limits": cf.Limits(cache_bytes=200)}
SHARD = {"num_shards": 2, "shard_index": 1}
bare = pytest.mark.one_backend


class Data:
    """Opens the numbers below 60 in many ways. `short` lacks the last."""

    def __init__(self, folder):
        self.folder, numbers = folder, np.arange(COUNT)
        for name, chunks in ("a", 4), ("b", 4), ("wide", 6):
            write_h5(folder / f"{name}.h5", {"n": numbers}, chunks=(chunks,), compression="gzip")
        write_h5(folder / "short.h5", {"n": numbers[:-1]})
        write_h5(folder / "frames.h5", {"data/image": counting(COUNT, 1, 1)})
        for name, compression in ("plain", None), ("gzip", "gzip"):
            path = folder / f"{name}.tfrecord"
            cf.write_tfrecord(path, ({"n": n} for n in range(COUNT)), compression=compression)
            aged(path)

    def __call__(self, name="a", **order):
        return cf.load_hdf5(self.folder / f"{name}.h5", "n", **order)

    def records(self, name, **order):
        return cf.load_tfrecord(self.folder / f"{name}.tfrecord", **order).map(lambda r: r["n"])

    def drawn(self, power, name="a"):
        source = cf.open_hdf5(self.folder / f"{name}.h5", "n")
        return source.weighted(np.arange(COUNT) ** power).dataset(seed=1)

    def frames(self, **options):
        return cf.make_dataloader(self.folder / "frames.h5", 4, **options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return Data(tmp_path_factory.mktemp("mistakes"))


@contextlib.contextmanager
def warns_once(match):
    """Expects one warning, or none if `match` is None."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", cf.DataWarning)
        yield caught
    caught[:] = [each for each in caught if each.category is cf.DataWarning]
    messages = [str(each.message) for each in caught]
    assert len(messages) == (match is not None), messages
    assert match is None or match in messages[0]


def flat(elements):
    return [int(n) for element in elements for n in np.ravel(cf.testing.to_numpy(element))]


def are_paired(pairs):
    rows = [[flat([side]) for side in pair] for pair in pairs]
    is_whole = sum(len(row[0]) for row in rows) in (COUNT // 2, COUNT)
    return is_whole and all(side == row[0] for row in rows for side in row)


def arrays():
    return Dataset.from_tensor_slices(np.arange(COUNT))


def prepared(ds, **options):
    return cf.steps.prepare(ds, **{"batch_size": None, "training": True, **options})


def halves(index):
    return {"num_shards": 2, "shard_index": index}


def noisy(ds):
    return cf.steps.augment(ds, lambda n: n + tf.random.uniform([], 0, 999, tf.int64), seed=0)


def branches(ds):
    return ds, ds.map(tf.identity)


ZIPS = [
    (lambda d: (d(shuffle=True), d("b", shuffle=True)), "each is shuffled without a seed"),
    (lambda d: (d(**SEEDED), d("b", shuffle=True, seed=2)), "another is shuffled by seed 2"),
    (lambda d: (d(**SEEDED), d("b")), "another is in stored order"),
    (lambda d: (arrays(), d(**SEEDED).map(tf.identity)), "one is in stored order"),
    (lambda d: (d(**SEEDED), d("b", **SEEDED), d("wide")), "stored order"),
    (lambda d: (d(**BLOCKS), d("wide", **BLOCKS)), "blocks"),
    (lambda d: (d(**BLOCKS), d("b", **SEEDED)), "blocks"),
    (lambda d: (d(), d("short")), "60 samples, and another 59"),
    (lambda d: (d(batch_size=8), d("short").batch(8)), "60 samples, and another 59"),
    (lambda d: (d("short").concatenate(d()), d("short")), "119 samples"),
    (lambda d: (d(batch_size=32), d("b", batch_size=40)), "32 samples in an element"),
    (lambda d: (d(**SEEDED), d.records("gzip", **SEEDED)), "as a stream"),
    (lambda d: (d(**SHARD), d.records("gzip", **SHARD)), "of a stream"),
    (lambda d: (d(**SHARD), d("b", num_shards=2)), "shard 0 of 2"),
    (lambda d: (d(**SHARD, batch_size=5), d("b", batch_size=5).shard(2, 1)), "shard 1 of 2"),
    (lambda d: (d().filter(lambda n: n > 0), d("b")), "filtered"),
    (lambda d: (d().shuffle(9, seed=1), d("b").shuffle(8, seed=1)), "buffer of 8"),
    (lambda d: branches(d().shuffle(9, seed=1)), "anew for each branch"),
    (lambda d: (prepared(d(), seed=1), prepared(d("b"), seed=2)), "by prepare"),
    (lambda d: (d(**SEEDED).cache(), d("b", **SEEDED)), "and cached"),
    (lambda d: (d(shuffle="lazy", seed=1), d("b", **SEEDED)), "lazy"),
    (lambda d: (d.drawn(1), d.drawn(2)), "with weights"),
    (lambda d: (d.drawn(1), d.drawn(1, "b")), None),
    (lambda d: branches(d.records("gzip", **SEEDED)), "without a Loader"),
    (lambda d: branches(d(**SEEDED)), "without a Loader"),
    (lambda d: branches(prepared(d(), seed=1)), "without a Loader"),
    (lambda d: (d(), d("wide"), arrays(), d.records("gzip")), None),
    (lambda d: (d(**SEEDED), d("wide", **SEEDED), d.records("plain", **SEEDED)), None),
    (lambda d: (d(**BLOCKS, **SHARD), d("b", **BLOCKS, **SHARD)), None),
    (lambda d: (d(**SEEDED, batch_size=8), d("b", **SEEDED).batch(8)), None),
    (lambda d: (d(**SEEDED, batch_size=8).unbatch(), d("b", **SEEDED).repeat()), None),
    (lambda d: (d(**SHARD), arrays().shard(2, 1)), None),
    (lambda d: (d.records("gzip", **SEEDED), d.records("gzip", **SEEDED)), None),
    (lambda d: (d().shuffle(60, seed=1), arrays().shuffle(999, seed=1)), None),
    (lambda d: (prepared(d(), seed=1), prepared(d("b"), seed=1)), None),
    (lambda d: branches(d()), None),
    (lambda d: branches(d().shuffle(9, reshuffle_each_iteration=False)), None),
]


@bare
@pytest.mark.parametrize(("sides", "warning"), ZIPS)
def test_a_zip_warns_if_and_only_if_it_mispairs(data, sides, warning):
    with warns_once(warning) as caught:
        zipped = Dataset.zip(sides(data))
        assert all([are_paired(zipped), are_paired(zipped)]) == (warning is None)
    assert all("cf.Source.zip((a, b))" in str(each.message) for each in caught)


@bare
def test_a_warning_points_at_the_users_line(data):
    with warns_once("stored order") as caught:
        Dataset.zip({"x": data(**SEEDED), "more": (data(),)})
    with warns_once("leak") as more:
        data(**SEEDED).skip(1)
    assert [each.filename for each in caught + more] == [__file__] * 2


@bare
def test_zips_that_mean_no_pairs(data):
    shuffled, short = data(shuffle=True), data("short", shuffle=True)
    for zipped in (
        shuffled.enumerate(),
        Dataset.zip(shuffled, Dataset.from_tensors(0).repeat(), Dataset.random()),
        Dataset.zip(shuffled, short.repeat()),
        Dataset.zip(shuffled, shuffled, name="unpaired"),
        Dataset.zip(data(), data().skip(1)),
        Dataset.zip(data(batch_size=4), Dataset.from_tensor_slices(np.arange(15))),
    ):
        assert list(zipped)


@bare
@pytest.mark.parametrize("side", [0, 1])
def test_a_look_at_one_side_puts_a_bare_zip_out_of_step(data, side):
    sides = data(**SEEDED), data("b", **SEEDED)
    zipped = Dataset.zip(sides)
    next(iter(sides[side]))
    with warns_once("its own epoch"):
        assert not are_paired(zipped)


def test_a_loader_keeps_branches_in_step(data):
    shuffled = data(shuffle=True, batch_size=20)
    loader = cf.Loader(Dataset.zip(branches(shuffled)))
    for _ in range(2):
        assert are_paired(loader)
        assert sorted(flat(shuffled)) == list(range(COUNT))


def test_a_loader_adds_no_second_warning_and_finds_what_had_none(data):
    with warns_once("stored order"):
        cf.Loader(Dataset.zip(data(**SEEDED), data()).batch(2)).map(tf.add)
    with warns_once("each is shuffled"):
        Dataset.zip(data.frames(), data.frames())
    zipped = Dataset.zip(arrays().shuffle(9), arrays())
    with warns_once("stored order"):
        cf.Loader(zipped)


def by_position(ds):
    numbered = ds.enumerate()
    rest = numbered.filter(lambda place, _: place >= 5).map(lambda _, n: n)
    return ds.take(5), rest


def take_and_skip(ds):
    return ds.take(5), ds.skip(5)


@bare
@pytest.mark.parametrize(
    ("split", "leaks"),
    [
        (lambda d: take_and_skip(d(**SEEDED)), True),
        (lambda d: take_and_skip(d.frames(wrap_in_keras=False, augmentation=tf.identity)), True),
        (lambda d: take_and_skip(d.records("gzip", **SEEDED).batch(4)), True),
        (lambda d: take_and_skip(d().shuffle(60, seed=0).prefetch(1)), True),
        (lambda d: take_and_skip(prepared(arrays(), seed=0)), True),
        (lambda d: by_position(d(**SEEDED)), True),
        (lambda d: [part.shuffle(9) for part in take_and_skip(d())], False),
        (lambda d: take_and_skip(d().shuffle(60, reshuffle_each_iteration=False)), False),
        (lambda d: take_and_skip(cf.steps.cache(d(shuffle=True), freeze=True)), False),
        (lambda d: by_position(d()), False),
    ],
)
def test_a_split_warns_if_and_only_if_it_leaks(data, split, leaks):
    with warns_once("source.split([0.9, 0.1])" if leaks else None):
        held_out, rest = split(data)
        assert bool(set(flat(held_out)) & set(flat(rest))) == leaks


def test_a_default_make_dataloader_may_be_taken_from_but_not_split(data):
    loader = data.frames()
    held_out = flat(loader.take(5))
    with warns_once("leak"):
        assert set(held_out) & set(flat(loader.skip(5)))


@bare
def test_skipping_into_an_endless_pipeline_is_no_split(data):
    data(**SEEDED).repeat().skip(70).take(3)
    with warns_once("leak"):
        take_and_skip(data(**SEEDED).repeat())


@bare
@pytest.mark.parametrize(
    ("shard", "warning"),
    [
        (lambda d, i: d(**halves(i)).map(tf.identity).shard(2, i), "already"),
        (lambda d, i: prepared(d(**halves(i)), cache=True, **halves(i)), "already"),
        (lambda d, i: prepared(arrays(), **halves(i)).shard(2, i), "already"),
        (lambda d, i: d(shuffle=True, batch_size=2).shard(2, i), "without a seed"),
        (lambda d, i: d().shuffle(60, reshuffle_each_iteration=False).shard(2, i), "without a"),
        (lambda d, i: prepared(d()).shard(2, i), "without a seed"),
        (lambda d, i: d(**SEEDED).shard(2, i), None),
        (lambda d, i: d().shard(2, i).shuffle(9), None),
        (lambda d, i: d(shuffle=True, **halves(i)).shard(1, 0), None),
    ],
)
def test_shards_warn_if_and_only_if_they_miss_samples(data, shard, warning):
    seen = set()
    for index in range(2):
        with warns_once(warning):
            seen.update(flat(shard(data, index)))
    assert (len(seen) == COUNT) == (warning is None)


@bare
@pytest.mark.parametrize(
    ("build", "warning"),
    [
        (lambda d: d(**SEEDED).cache().batch(4), "follows a shuffle"),
        (lambda d: d().shuffle(9).map(tf.identity).cache(), "follows a shuffle"),
        (lambda d: noisy(d()).cache(), "follows a random step"),
        (lambda d: noisy(d(**SEEDED)).cache(), "follows a random step"),
        (lambda d: d().map(lambda _: tf.random.uniform([], 0, 99)).cache(), "a random step"),
        (lambda d: noisy(d().cache()), None),
        (lambda d: d(**SEEDED).cache().shuffle(60), None),
        (lambda d: prepared(d(**SEEDED), cache=True), None),
    ],
)
def test_a_cache_warns_if_and_only_if_it_freezes(data, build, warning):
    with warns_once(warning):
        ds = build(data)
        assert (flat(ds) == flat(ds)) == (warning is not None)


def test_a_loaders_frozen_order_warns_when_it_is_read(data):
    with warns_once("follows a shuffle"):
        cached = data.frames().cache()
        assert flat(cached) == flat(cached)


@bare
@pytest.mark.parametrize(
    ("build", "warning"),
    [
        (lambda d: d(**SEEDED), "shuffled by seed 1"),
        (lambda d: d(**SHARD), "shard 1 of 2"),
        (lambda d: arrays().shard(2, 0), "shard 0 of 2"),
        (lambda d: d(batch_size=5).shuffle(9, seed=0).unbatch(), "shuffled"),
        (lambda d: cf.steps.cache(d(**SEEDED), freeze=True), "shuffled"),
        (lambda d: d(batch_size=7).unbatch().skip(3), None),
        (lambda d: d.records("gzip", **SHARD), None),
    ],
)
def test_windows_warn_if_and_only_if_they_join_strangers(data, build, warning):
    with warns_once(warning):
        found = np.array(list(cf.steps.windows(build(data), 4).as_numpy_iterator()))
    assert (np.diff(found) == 1).all() == (warning is None)


def test_epochs_that_dropping_empties_get_a_warning(data):
    for build in (
        lambda: prepared(data(), batch_size=61, drop_remainder=True),
        lambda: list(data().batch(61, drop_remainder=True).map(tf.negative)),
        lambda: cf.Loader(arrays().batch(61, drop_remainder=True).repeat()),
        lambda: cf.Loader(arrays().batch(61), last_batch="drop"),
        lambda: cf.Loader(data(batch_size=61, drop_remainder=True)),
        lambda: cf.Loader(data(batch_size=61), last_batch="drop"),
        lambda: cf.Batches(range(60), "numpy", batch_size=61, drop_remainder=True),
    ):
        with warns_once("60 samples do not fill a batch of 61"):
            build()
    assert len(batches(prepared(data(), batch_size=61, drop_remainder=True, repeat=2))) == 1


@bare
@pytest.mark.parametrize(
    "call",
    [
        lambda d: d().map(lambda n: n.numpy()),
        lambda d: cf.steps.map_fields(Dataset.zip((arrays(),)), {0: lambda n: np.sqrt(n)}),
        lambda d: prepared(arrays(), preprocess=lambda n: n.astype("float32")),
        lambda d: prepared(arrays(), augment=lambda n: np.sqrt(n)),
        lambda d: d.frames(augmentation=lambda n: n.numpy()),
    ],
)
def test_numpy_code_in_a_traced_function_is_sent_to_source_map(data, call):
    with pytest.raises(TypeError, match=r"source\.map\(function\)"):
        call(data)


def test_a_loaders_map_does_that_too_and_leaves_other_errors_alone():
    loader = cf.Loader(arrays())
    with pytest.raises(TypeError, match=r"source\.map\(function\)"):
        loader.map(lambda n: n.numpy())
    with pytest.raises(ValueError, match="rank"):
        loader.map(lambda n: tf.ensure_shape(n, [2]))


@bare
def test_a_dataset_with_checks_works_in_a_graph(data):
    dataset = data(**SEEDED)

    @tf.function
    def total(given):
        found = tf.constant(0, tf.int64)
        for n, m in Dataset.zip(dataset.shard(1, 0), given.skip(0)):
            found += n + m
        return found

    assert total(data()) == 2 * sum(range(COUNT))


def test_tensorflows_own_windows_warn_if_they_overlap():
    shuffled = cf.as_source(list(range(9))).dataset(shuffle=True, seed=0)
    shuffled.window(3)
    with pytest.warns(cf.DataWarning, match="not neighbours"):
        shuffled.window(3, 1)


@bare
@pytest.mark.parametrize(
    ("choose", "has_gaps"),
    [
        (lambda s: s.split([0.9, 0.1])[0], True),
        (lambda s: s.split([0.5, 0.5])[0].map(lambda n: n).subset(slice(9)), True),
        (lambda s: cf.Source.concatenate([s, s.subset([5, 1, 2, 3])]), True),
        (lambda s: s.split([0.9, 0.1], by="time")[0], False),
        (lambda s: s.split([0.6, 0.4], by="file", seed=1)[0], False),
        (lambda s: s.subset(np.arange(0, 60, 2)), False),
    ],
)
def test_windows_over_a_subset_warn_if_it_has_gaps(tmp_path, choose, has_gaps):
    for number, values in enumerate(np.arange(60).reshape(5, 12)):
        write_h5(tmp_path / f"{number}.h5", {"n": values})
    dataset = choose(cf.open_hdf5(tmp_path, "n")).dataset()
    warned = pytest.warns(cf.DataWarning, match="with gaps")
    with warned if has_gaps else contextlib.nullcontext():
        windows = np.array(list(cf.steps.windows(dataset, 3).as_numpy_iterator()))
    in_one_file = windows[np.ptp(windows // 12, axis=1) == 0]
    assert np.diff(in_one_file, 2).any() == has_gaps


@pytest.mark.one_backend("torch")
def test_torch_code_in_a_traced_function_is_sent_to_source_map(data):
    torch = pytest.importorskip("torch")
    for function in torch.as_tensor, torch.tensor, torch.from_numpy, torch.sqrt:
        with pytest.raises(TypeError, match=r"source\.map\(function\)"):
            data().map(lambda n: function(n))  # noqa: B023
