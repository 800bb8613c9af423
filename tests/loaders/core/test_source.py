"""A source gives what h5py reads, to any thread or process."""

import multiprocessing
import operator
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import optree
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crossfeed as cf
from tests.sources import COUNT, SOURCES, SPLIT, Pair, image, row, write_files
from tests.support import assert_same, batches, counting, needs, write_h5

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
no_adapter = pytest.mark.one_backend("torch")  # Some need torch or Grain.
SOUND = [name for name in SOURCES if name != "damaged"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("sources"))


@pytest.fixture(scope="module")
def stored(folder):
    with h5py.File(folder / "h5/0.h5") as first, h5py.File(folder / "h5/1.h5") as second:
        return Pair(*(np.concatenate([first[key], second[key]]) for key in ("pixels", "n")))


@no_adapter
@given(st.lists(st.integers(-COUNT, COUNT - 1), max_size=30))
def test_indexing_and_reading_equal_numpys(folder, stored, indices):
    source = SOURCES["pairs"](folder)
    samples = [Pair(stored.x[index], stored.y[index]) for index in indices]
    assert len(source) == COUNT
    assert_same([source[np.int8(index)] for index in indices], samples)
    assert_same(source.__getitems__(indices), samples)
    assert_same(source.read(indices), Pair(stored.x[indices], stored.y[indices]))


@no_adapter
def test_slices_ranges_and_loops(folder):
    source = SOURCES["numbers"](folder)
    assert list(source) == list(range(COUNT))
    assert type(source[0]) is np.int64
    assert source.read(slice(None, -4, -1)).tolist() == [22, 21, 20]
    assert source.read(range(1, 6, 2)).tolist() == [1, 3, 5]
    assert source.read(np.array([3, 3], np.uint64)).tolist() == [3, 3]


@no_adapter
@pytest.mark.parametrize("index", [COUNT, -COUNT - 1, 2**63, 2**64 + 1, -(2**70)])
def test_an_index_past_the_end(folder, index):
    source = SOURCES["numbers"](folder)
    for read in (source.__getitem__, lambda index: source.read([index])):
        with pytest.raises(IndexError, match=f"no sample {index} in a source of 23"):
            read(index)


@no_adapter
def test_what_is_no_index(folder):
    source = SOURCES["numbers"](folder)
    for index in (1.0, True, np.True_, "n", slice(2), [0], np.arange(2), None):
        with pytest.raises(TypeError, match="must be an integer"):
            source[index]
    for indices in (3, [1.0], [True, False], [[0]], ["n"], None):
        with pytest.raises(TypeError, match="list of integers"):
            source.read(indices)


@no_adapter
def test_strings_rows_and_images(folder):
    strings = SOURCES["strings"](folder)[SPLIT + 1]
    assert (strings["text"].decode(), strings["compound"]["name"]) == ("éé", b"ab")
    assert strings["at"] == {"dataset": b"text", "file": bytes(folder / "h5/1.h5"), "frame": 1}
    _, (rows, grid, _) = SOURCES["ragged"](folder)[5]
    assert_same(rows, row(5))
    assert_same(grid.rows(), [[row(5), row(6)], [row(7), row(8)]])
    images, _ = SOURCES["padded images"](folder).read([0, 2])
    assert_same(images, np.stack([np.pad(image(0), [(0, 2), (0, 0), (0, 0)]), image(2)]))
    record = SOURCES["ragged records"](folder)[-1]
    assert_same([record["image"], record["row"], record["name"]], [image(22), row(22), b"no. 22"])


@pytest.mark.parametrize("name", SOUND)
def test_samples_batches_and_spec_agree_with_the_dataset(folder, name):
    source = SOURCES[name](folder)
    samples = batches(source.dataset().prefetch(1))
    assert_same(list(source), samples)
    assert_same(
        [source.read(range(len(source)))], batches(source.dataset(batch_size=99).prefetch(1))
    )
    tree = optree.tree_structure(source.spec)
    assert optree.tree_structure(source.read([])) == optree.tree_structure(source.read([0]))
    for spec, leaf in zip(
        optree.tree_leaves(source.spec), tree.flatten_up_to(source[3]), strict=True
    ):
        if isinstance(leaf, np.ndarray | np.generic):
            assert leaf.dtype == spec.dtype
            assert all(a in (None, b) for a, b in zip(spec.shape, leaf.shape, strict=True))
        else:
            assert spec.dtype == object or spec.ragged_rank or spec.sparse


@no_adapter
def test_the_repr_says_what_and_where(folder):
    assert repr(SOURCES["pairs"](folder).rescale((0, 255))) == (
        "<Source hdf5.rescale: 23 samples of Pair(x=float32[2, 3, 4], y=int64[]) from 2 files>"
    )
    assert repr(SOURCES["raw records"](folder)).endswith(f"bytes[] from '{folder}/a.tfrecord'>")


@no_adapter
def test_a_damaged_sample_is_skipped_in_a_batch_but_never_replaced(folder):
    source = SOURCES["damaged"](folder)
    with pytest.warns(cf.DataWarning, match="Skipped sample 2"):
        assert source.read([1, 2, 4])[0].tolist() == [1, 4]
    with pytest.warns(cf.DataWarning), pytest.raises(cf.DataError, match="Sample 3 is damaged"):
        source[3]


@no_adapter
@pytest.mark.parametrize("name", ["pairs", "ragged", "ragged records"])
def test_threads_share_a_source(folder, name):
    source, indices = SOURCES[name](folder), list(range(COUNT)) * 8
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(source.__getitem__, indices))
    assert_same(found, list(SOURCES[name](folder)) * 8)


@no_adapter
@pytest.mark.parametrize("name", ["pairs", "ragged", "rescaled", "rescaled records"])
def test_writing_to_a_sample_changes_no_other(folder, name):
    source = SOURCES[name](folder)
    before = pickle.loads(pickle.dumps(list(source)))
    for leaf in optree.tree_leaves(list(source)):
        if isinstance(leaf, np.ndarray):
            leaf[...] = 99
    assert_same(list(source), before)


@no_adapter
@pytest.mark.parametrize("name", SOUND)
def test_a_source_pickles_as_its_recipe(folder, name):
    source = SOURCES[name](folder)
    pickled = pickle.dumps(source)
    assert len(pickled) < 2000
    assert_same(list(pickle.loads(pickle.dumps(pickle.loads(pickled)))), list(source))


@no_adapter
def test_a_pickle_keeps_to_the_files_that_were_chosen(tmp_path, monkeypatch):
    for name, values in {"a": [1, 2], "b": [3, 4], "c": [5]}.items():
        write_h5(tmp_path / "d" / f"{name}.h5", {"x": values})
    monkeypatch.chdir(tmp_path)
    with pytest.warns(cf.DataWarning, match="too-short"):
        source = cf.open_hdf5(
            iter(["d"]), "x", frames=2, short="skip", file_filter=lambda file: file["x"][0] != 3
        )
    pickled = pickle.dumps(source)
    monkeypatch.chdir("/")
    write_h5(tmp_path / "d/0.h5", {"x": [7, 8]})
    assert_same(list(pickle.loads(pickled)), [np.array([1, 2])])
    write_h5(tmp_path / "d/a.h5", {"x": [1, 2, 3, 4]})
    with pytest.raises(cf.DataError, match="changed since this source was opened"):
        pickle.loads(pickled)


@no_adapter
@needs("torch")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_torchs_data_loader(folder, stored, method):
    import torch

    records = cf.open_tfrecord(folder / "a.tfrecord", features=["n", "pixels"])
    both = torch.utils.data.StackDataset(SOURCES["pairs"](folder).rescale((0, 255)), records)
    both[0]  # The parent has threads, locks and TensorFlow's runtime by now.
    options = {"num_workers": 2 if method == "fork" else 1, "multiprocessing_context": method}
    ((pair, record),) = torch.utils.data.DataLoader(both, COUNT, timeout=200, **options)
    assert_same(cf.testing.to_numpy(pair), Pair(stored.x / np.float32(255), stored.y))
    assert_same(record["pixels"].numpy(), np.stack([image(3 * n) for n in range(COUNT)]))


def test_a_forked_child_reads_while_its_parent_does(folder):
    context = multiprocessing.get_context("fork")
    results, sources = (
        context.SimpleQueue(),
        [SOURCES[name](folder) for name in ("pairs", "ragged")],
    )
    live = [iter(cf.Batches(source, "numpy", repeat=None, prefetch=10**4)) for source in sources]
    [next(each) for each in live]

    def child():
        results.put([list(cf.Batches(source, "numpy")) for source in sources])
        os._exit(0)

    process = context.Process(target=child, daemon=True)
    process.start()
    for each in live:
        each.close()
    assert_same(results.get(), [list(cf.Batches(source, "numpy")) for source in sources])
    process.join()


@no_adapter
@needs("grain")
def test_grain(folder, stored):
    import grain

    dataset = grain.MapDataset.source(SOURCES["pairs"](folder)).shuffle(seed=0).batch(COUNT)
    (batch,) = dataset.to_iter_dataset(grain.ReadOptions(num_threads=4))
    assert sorted(batch.y) == list(range(COUNT))
    assert_same(batch.x, stored.x[batch.y])


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", "float32", "float64"])
@pytest.mark.parametrize("outside", ["clip", "keep"])
def test_rescale_equals_numpy_and_the_step(tmp_path, dtype, outside):
    values = counting(6, 40, dtype=dtype)
    source = cf.open_hdf5(write_h5(tmp_path / "a.h5", {"x": values}), ("x", "x"))
    scaled, kept = source.rescale((10, 200), (-1, 2), outside=outside).read(slice(None))
    wanted = values.astype("float32").clip(*((10, 200) if outside == "clip" else (0, 255)))
    assert_same((scaled, kept), ((wanted - 10) / 190 * 3 + -1, values))
    ((of_step, _),) = batches(
        cf.steps.rescale(source.dataset(batch_size=6), (10, 200), (-1, 2), outside=outside)
    )
    np.testing.assert_allclose(scaled, of_step, atol=1e-6)


@no_adapter
def test_rescale_leaves_the_padding_and_its_source_alone(folder):
    source = SOURCES["padded"](folder)
    scaled, plain = (each.read([0, SPLIT])[0] for each in (source.rescale((0, 400)), source))
    assert_same(scaled, np.where(plain == -1, -1, plain / 400))


@no_adapter
@pytest.mark.filterwarnings("ignore:Skipped sample")
@pytest.mark.parametrize(
    ("name", "field", "message"),
    [
        ("pairs", "y", r"Frame 6 of 'n' in '.*1\.h5' holds 16, outside from_range=\(0.0, 15.0\)"),
        ("ragged", (1, 0), r"Frame 5 of 'rows' in '.*1\.h5' holds 16, .*outside='clip'"),
        ("damaged", 1, r"Frame 16 of 'n' in '.*damaged\.h5' holds 16"),
        ("ragged records", "n", r"a\.tfrecord', record 16 at offset \d+: the feature 'n' holds 16"),
        ("ragged records", "row", r"record 15 at offset \d+: the feature 'row' holds 16"),
        ("sparse records", "row", r"record 15 at offset \d+: the feature 'row' holds 16"),
    ],
)
def test_a_value_out_of_range_is_located(folder, name, field, message):
    source = SOURCES[name](folder).rescale((0, 15), fields=[field])
    for read in (source.read, source.__getitems__):
        with pytest.raises(cf.DataError, match=message):
            read(range(COUNT))


@no_adapter
@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([(0, 1)], {}, "Choose arrays of real numbers with fields="),
        ([(0, 1)], {"fields": "text"}, "Field 'text' is bytes"),
        ([(0, 1)], {"fields": "image"}, "no field 'image'"),
        ([(1, 1)], {"fields": [("at", "frame")]}, "from low to high"),
        ([(0, np.inf)], {"fields": [("at", "frame")]}, "finite"),
        ([(0, 1)], {"fields": [("at", "frame")], "outside": "wrap"}, "outside must be"),
    ],
)
def test_bad_arguments_of_rescale(folder, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        SOURCES["strings"](folder).rescale(*arguments, **options)


@pytest.mark.parametrize("name", ["numbers", "dense records"])
def test_a_rescaled_source_has_its_own_states_and_caches(folder, tmp_path, name):
    plain, fields = SOURCES[name](folder), None if name == "numbers" else "n"
    sources = [plain, *(plain.rescale((0, top), fields=fields) for top in (30, 40))]
    for source in sources:
        cf.steps.cache(source.dataset(), tmp_path, fill=True)
        if source is not sources[-1]:
            with pytest.raises(ValueError, match="the loader's arguments"):
                cf.Batches(sources[-1], "numpy").load_state_dict(
                    cf.Batches(source, "numpy").state_dict()
                )
    assert len(cf.steps.list_caches(tmp_path)) == 3


@no_adapter
def test_compressed_records_are_no_source(tmp_path):
    cf.write_tfrecord(tmp_path / "a.tfrecord", [{"n": 1}], compression="gzip")
    with pytest.raises(cf.DataError, match=r"a\.tfrecord'\. Stream them with load_tfrecord"):
        cf.open_tfrecord(tmp_path)


@no_adapter
def test_a_pickle_refuses_samples_that_have_moved_between_files(tmp_path):
    def write(first, second):
        return [write_h5(tmp_path / f"{n}.h5", {"x": x}) for n, x in enumerate((first, second))]

    pickled = pickle.dumps(cf.open_hdf5(write([1, 2, 3], [4]), "x").rescale((0, 10)))
    write([7], [8, 9, 10])
    with pytest.raises(cf.DataError, match="changed since"):
        pickle.loads(pickled)


@no_adapter
def test_records_reach_a_forked_pool_though_their_source_is_gone(folder):
    SOURCES["dense records"](folder)[0]  # TensorFlow's runtime is running before the fork.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        task = pool.apply_async(operator.getitem, (SOURCES["rescaled records"](folder), 5))
        assert_same(task.get(60)["image"], image(5) / np.float32(255))


@no_adapter
def test_a_kept_array_holds_no_more_memory_than_it_needs(tmp_path):
    def held_bytes(array):
        while isinstance(array.base, np.ndarray):
            array = array.base
        return array.nbytes

    source = cf.open_hdf5(write_h5(tmp_path / "a.h5", {"x": np.zeros((600, 2**12))}), "x")
    source.read(slice(None))
    assert held_bytes(source.read([0])) == 2**15
    assert set(map(held_bytes, source.__getitems__(range(100)))) == {2**15}


@no_adapter
@pytest.mark.parametrize("function", ["open_hdf5", "load_hdf5"])
def test_a_warning_points_at_the_users_line(tmp_path, function):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=[1]).attrs["scale_factor"] = 2.0
    with pytest.warns(cf.DataWarning, match="convention") as caught:
        getattr(cf, function)(tmp_path, "x")
    assert caught[0].filename == __file__
