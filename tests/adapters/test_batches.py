"""`Batches` has a `Loader`'s epochs, state, devices and DataLoader support, without TensorFlow."""

import collections
import copy
import itertools
import os
import pickle
import signal
import threading
import weakref

import numpy as np
import optree
import pytest

import crossfeed as cf
from crossfeed.loaders.arrays.reading.reader import ArrayReader
from tests.adapters.common import epochs_of, flat, pass_threads
from tests.sources import COUNT, SOURCES, write_files
from tests.support import KERAS_BACKEND, eventually, every_backend, needs, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
ORDER = {"batch_size": 4, "shuffle": True, "seed": 7}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("batches"))


@pytest.fixture(scope="module")
def source(folder):
    return SOURCES["numbers"](folder)


@pytest.fixture(scope="module")
def orders(source):
    return epochs_of(source.dataset(**ORDER), 6)


@every_backend
@pytest.mark.parametrize("prefetch", [0, 2])
def test_epochs_and_the_free_first_look(source, orders, backend, prefetch):
    batches = cf.Batches(source, backend, prefetch=prefetch, **ORDER)
    first = next(iter(batches))
    assert type(first).__module__.startswith(backend)
    assert [flat(batches), flat(batches)] == orders[:2]
    assert (len(batches), batches.stats.batches, batches.backend) == (6, 6, backend)
    twin = copy.deepcopy(batches)
    batches.set_epoch(4)
    iter(batches)  # Never used, so it takes no epoch.
    assert [flat(batches), flat(batches), flat(twin)] == [*orders[4:6], orders[2]]


def test_an_unseeded_state_carries_its_seed_into_a_loader_and_back(source):
    order = {**ORDER, "seed": None}
    for saving, loading in itertools.permutations(
        [cf.Batches(source, KERAS_BACKEND, **order), cf.Loader(source.dataset(**order), "numpy")]
    ):
        iterator = iter(saving)
        flat(itertools.islice(iterator, 4))
        loading.load_state_dict(saving.state_dict())
        assert [flat(loading), flat(loading)] == [flat(iterator), flat(saving)]


@pytest.mark.parametrize(
    "options", [{}, {"last_batch": "drop"}, {"last_batch": "pad", "even": True}]
)
def test_resuming_reads_nothing_that_was_delivered(source, monkeypatch, options):
    def build():
        return cf.Batches(source, "numpy", **ORDER, num_shards=2, **options)

    with build() as stopped:
        iterator = iter(stopped)
        next(iterator), next(iterator)
        state = stopped.state_dict()
    read, original = [], ArrayReader.read
    monkeypatch.setattr(ArrayReader, "read", lambda s, ids: read.extend(ids) or original(s, ids))
    resumed = build()
    resumed.load_state_dict(state)
    assert len(list(resumed)) == 1
    assert len(read) == 4


def test_an_endless_pass_resumes_far_on_at_once(source):
    batches = cf.Batches(source, "numpy", batch_size=5, repeat=None)
    batches.load_state_dict({**batches.state_dict(), "batches": 10**12})
    assert flat(itertools.islice(batches, 6)) == [(5 * 10**12 + n) % COUNT for n in range(30)]
    with pytest.raises(TypeError, match="infinite"):
        len(batches)
    assert repr(batches) == "<Batches backend='numpy' length=infinite spec=int64[None]>"


def test_a_shard_with_no_samples_ends_even_if_repeated(source):
    assert list(cf.Batches(source, "numpy", num_shards=30, shard_index=29, repeat=None)) == []


@every_backend
def test_every_way_out_ends_the_threads(source, backend):
    batches = cf.Batches(source, backend, batch_size=4, repeat=None)
    for _ in batches:
        assert pass_threads()
        break
    eventually(lambda: not pass_threads())
    with batches:
        live = iter(batches)
        next(live)
    assert not pass_threads()
    assert list(live) == []
    reference = weakref.ref(batches)
    del batches, live
    assert reference() is None


def test_ctrl_c_interrupts_the_wait_for_a_batch(source, monkeypatch):
    release = threading.Event()

    def stuck(reader, ids):
        os.kill(os.getpid(), signal.SIGINT)
        release.wait(30)

    monkeypatch.setattr(ArrayReader, "read", stuck)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            next(iter(cf.Batches(source, "numpy")))
    finally:
        signal.signal(signal.SIGINT, previous)
        release.set()
    eventually(lambda: not pass_threads())


def test_damage_is_raised_as_it_is_and_ends_the_pass(folder):
    iterator = iter(cf.Batches(cf.open_hdf5(folder / "damaged.h5", "n"), KERAS_BACKEND))
    with pytest.raises(cf.DataError, match=r"damaged\.h5' is damaged"):
        next(iterator)
    assert list(iterator) == []
    eventually(lambda: not pass_threads())


def test_held_batches_are_never_reused(folder):
    source = SOURCES["pairs"](folder).rescale((0, 255))
    held = list(cf.Batches(source, "numpy", batch_size=COUNT, repeat=400, shuffle=True))
    whole = source.read(slice(None)).x
    assert all(np.array_equal(batch.x, whole[batch.y]) for batch in held)


def test_nothing_imports_tensorflow_or_keras_and_live_passes_let_python_exit(folder):
    backend = "numpy" if KERAS_BACKEND == "tensorflow" else KERAS_BACKEND
    code = """
        import json, pathlib, sys, warnings, crossfeed as cf
        from tests.sources import HDF5
        warnings.simplefilter("ignore", cf.DataWarning)
        live = []
        for name, opened in HDF5.items():
            source = opened(pathlib.Path(sys.argv[1]))
            options = {"batch_size": 4, "shuffle": True, "last_batch": "pad"}
            options |= {"channels_first": name == "padded images", "even": name != "damaged"}
            batches = cf.Batches(source, sys.argv[2], **options, num_shards=2)
            assert len(list(batches)) in (1, 2, 3)
            batches.load_state_dict(json.loads(json.dumps(batches.state_dict())))
            live.append(iter(cf.Batches(source, sys.argv[2], repeat=None, **cf.auto_shard())))
            next(live[-1])
        print([name for name in ("tensorflow", "keras") if name in sys.modules])
    """
    result = run_python(code, folder, backend)
    assert (result.stdout, result.stderr) == ("[]\n", "")


def test_auto_shard_turns_even_on(source):
    import tensorflow as tf

    shards = (cf.auto_shard(tf.distribute.InputContext(2, index, 2)) for index in range(2))
    assert [len(flat(cf.Batches(source, "numpy", **ORDER, **shard))) for shard in shards] == [
        11,
        11,
    ]


@needs("jax")
def test_a_sharding_places_and_pads(folder):
    import jax

    mesh = jax.sharding.Mesh(jax.devices(), "data")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    options = {"batch_size": 6, "device": (sharding, sharding), "last_batch": "pad"}
    found = list(cf.Batches(cf.open_hdf5(folder / "h5", ("pixels", "n")), "jax", **options))
    assert {leaf.sharding for leaf in jax.tree.leaves(found)} == {sharding}
    assert [n for (_, ns), mask in found for n in ns[mask].tolist()] == list(range(COUNT))
    assert {len(mask) for _, mask in found} == {8}


@needs("torch")
@pytest.mark.parametrize("method", [None, "fork", "spawn"])
def test_torchs_data_loader(source, orders, method):
    from torch.utils.data import DataLoader

    workers = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": True}
    data = DataLoader(cf.Batches(source, "torch", **ORDER), None, **(workers if method else {}))
    assert (len(data), [flat(data), flat(data)]) == (6, orders[:2])


@needs("lightning")
@pytest.mark.filterwarnings("ignore")
def test_lightning(source, orders):
    import lightning
    import torch

    seen = []

    class Recorder(lightning.LightningModule):
        def training_step(self, batch):
            seen.append(batch)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    batches = cf.Batches(source, "torch", **ORDER)
    lightning.Trainer(max_epochs=3, barebones=True, accelerator="cpu").fit(Recorder(), batches)
    assert flat(seen) == flat(orders[:3])
    assert (batches.state_dict()["epoch"], batches.state_dict()["batches"]) == (3, 0)


def test_a_fingerprint_has_a_version_and_no_private_name(folder):
    batches = cf.Batches(SOURCES["windows"](folder).rescale((0, 255)), "numpy")
    state = batches.state_dict()
    assert state["pipeline"]["version"] == "2"
    assert state["pipeline"]["arguments"] == (
        "hdf5(key=(Field(path='pixels',frames=3),Field(path='n',frames=3)),shift=2)"
        ".rescale(from=(0.0,255.0),to=(0.0,1.0),outside='error',leaves=(0))"
    )
    with pytest.raises(ValueError, match="newer crossfeed"):
        batches.load_state_dict({**state, "pipeline": {**state["pipeline"], "version": "3"}})


@pytest.mark.parametrize(
    ("backend", "options", "error", "message"),
    [
        ("pytorch", {}, ValueError, "Unknown backend"),
        ("numpy", {"repeat": 0}, ValueError, "repeat must be at least 1"),
        ("numpy", {"batch_size": 0}, ValueError, "batch_size"),
        ("numpy", {"device": "cpu"}, ValueError, "device applies"),
        ("numpy", {"last_batch": "pad"}, ValueError, "needs a batched"),
        ("numpy", {"channels_first": True}, ValueError, "found no images"),
        ("numpy", {"num_shards": 30, "even": True}, ValueError, "would get no batch"),
        ("numpy", {"even": "yes"}, TypeError, "even must be"),
    ],
)
def test_bad_arguments(source, backend, options, error, message):
    with pytest.raises(error, match=message):
        cf.Batches(source, backend, **options)


def test_what_is_no_source_and_what_does_not_pickle(source):
    with pytest.raises(TypeError, match="use Loader"):
        cf.Batches(source.dataset(), "numpy")
    with pytest.raises(TypeError, match="Use Batches"):
        cf.Loader(source, "numpy")
    with pytest.raises(TypeError, match="Build it in the process"):
        pickle.dumps(cf.Batches(source, "numpy"))


@pytest.mark.filterwarnings("ignore:Skipped sample")
def test_repeating_only_damaged_samples_is_an_error(folder):
    damaged = cf.open_hdf5(
        folder / "damaged.h5", "n", skip_frames=2, max_frames=2, skip_damaged=True
    )
    assert list(cf.Batches(damaged, "numpy", repeat=3)) == []
    with pytest.raises(cf.DataError, match="Every sample is damaged"):
        next(iter(cf.Batches(damaged, "numpy", repeat=None)))


def test_a_tree_of_options_is_paired_by_key(folder):
    source = cf.open_hdf5(folder / "h5", {"mask": "pixels", "image": "pixels"})
    which = collections.OrderedDict(mask=False, image=True)
    ordered = source.dataset().map(lambda both: collections.OrderedDict(both))
    for loader in [
        cf.Batches(source, "numpy", channels_first=which),
        cf.Loader(ordered, "numpy", channels_first=dict(which)),
    ]:
        sample = next(iter(loader))
        assert (sample["image"].shape, sample["mask"].shape) == ((4, 2, 3), (2, 3, 4))


@pytest.mark.parametrize("name", [name for name in SOURCES if "ragged" in name])
def test_ragged_tensors_know_the_sizes_that_never_vary(folder, name):
    source = SOURCES[name](folder)
    ours = next(iter(cf.Batches(source, "tensorflow", batch_size=3)))
    theirs = next(iter(source.dataset(batch_size=3)))
    shapes = [[leaf.shape for leaf in optree.tree_leaves(batch)] for batch in (ours, theirs)]
    assert shapes[0] == shapes[1]
