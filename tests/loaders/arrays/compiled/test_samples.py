"""The compiled path and the NumPy path give the same samples, and the same errors."""

import contextlib
import gc
import os

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.compiled import loop, slabs
from crossfeed.loaders.arrays.storage import codecs
from crossfeed.loaders.arrays.storage.gather import Gatherer
from crossfeed.loaders.core.conversion import Rescale
from tests.support import assert_same, counting, run_python, write_h5

pytestmark = pytest.mark.one_backend
VALUES = counting(40, 20, 3, 5, dtype="int16")
CHUNKED = {"chunks": (1, 3, 5), "compression": "gzip", "shuffle": True, "fletcher32": True}
LAYOUTS = {"contiguous": {}, "chunks": CHUNKED, "tiles": {**CHUNKED, "chunks": (4, 1, 5)}}
every_layout = pytest.mark.parametrize("storage", LAYOUTS.values(), ids=LAYOUTS)


@contextlib.contextmanager
def only(path):
    """Takes the other path away, since the NumPy path would hide it if the loop gave up."""
    with pytest.MonkeyPatch.context() as patch:
        if path == "numpy":
            patch.setattr(loop, "is_on", False)
            patch.setattr(loop, "extension", None)
        else:
            patch.delattr(Gatherer, "read")
            patch.delattr(codecs, "decode")
            patch.setattr(slabs, "_FEW_CHUNKS", 0)
        yield patch


def write(folder, storage, count=1):
    return [write_h5(folder / f"{n}.h5", {"x": VALUES[n]}, **storage) for n in range(count)]


@st.composite
def cases(draw):
    shape = draw(st.lists(st.integers(1, 7), min_size=1, max_size=4))
    axis, *others = draw(st.permutations(range(len(shape))))
    iterate = others[: draw(st.integers(0, 2))]
    select, rank = {}, 0
    for other in others[len(iterate) :]:
        start = draw(st.integers(0, shape[other] - 1))
        select[other] = draw(st.sampled_from([slice(None), start, slice(start, None, 2)]))
        rank += select[other] != start
    field = {"axis": axis, "iterate": iterate, "select": select}
    if draw(st.booleans()):
        field |= {"frames": draw(st.integers(1, 3)), "stride": draw(st.integers(1, 3))}
        field |= {"offset": draw(st.integers(0, 1)), "stack_axis": draw(st.integers(0, rank))}
    files = []
    for _ in range(draw(st.integers(1, 3))):
        shape[axis] = draw(st.integers(8, 13))
        chunks = st.tuples(*[st.sampled_from([1, min(2, n), min(3, n), n]) for n in shape])
        storage = {"chunks": draw(chunks), "fillvalue": 9} if draw(st.booleans()) else {}
        filters = st.sampled_from([{}, {"compression": "lzf", "shuffle": True, "fletcher32": True}])
        dtype = draw(st.sampled_from(["i2", "i2", "i2", ">i2", "u1", "f4"]))
        files.append((tuple(shape), dtype, storage and storage | draw(filters)))
    return files, field


@pytest.mark.filterwarnings("ignore::crossfeed.DataWarning")
@settings(max_examples=6 * settings().max_examples)
@given(cases(), st.sampled_from([0, 3000, 2**30]), st.sampled_from([2**16, 2500]), st.booleans())
def test_any_layouts_and_fields(tmp_path_factory, case, cache_bytes, boxes, rescales):
    (files, options), folder = case, tmp_path_factory.mktemp("files")
    generator, field = np.random.default_rng(0), cf.Field("x", **options)
    for number, (shape, dtype, storage) in enumerate(files):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            dataset = file.create_dataset("x", shape, dtype, **storage)
            dataset[:-3] = generator.integers(0, 256, dataset[:-3].shape)  # Some stay unwritten.
            dataset[(0,) * len(shape)] = 1
    found = []
    for path in ("compiled", "numpy"):
        with only(path) as patch:
            patch.setattr(slabs, "MAX_BOXES", boxes)
            source = cf.open_hdf5(folder, field, shift=1, limits=cf.Limits(cache_bytes=cache_bytes))
            layouts = [segment.found(0) for segment in source._reader._table.segments]
            if any(layout.access == "library" for layout in layouts):
                patch.undo()
            source = source.rescale((10, 200), (-1, 1), outside="clip") if rescales else source
            shuffled = np.random.default_rng(1).integers(0, len(source), 30)
            found.append([source.read(ids) for ids in (slice(200), shuffled, [-1], [])])
    assert_same(*found)


@every_layout
def test_rescaling_takes_no_pass_of_its_own(tmp_path, storage):
    source = cf.open_hdf5(write(tmp_path, storage, 2), ("x", cf.Field("x", dtype="float32")))
    with only("compiled") as patch:
        patch.delattr(Rescale, "__call__")
        found = source.rescale((0, 600), fields=[0, 1]).read([21, 0])
    assert_same(found, (VALUES[[1, 0], [1, 0]] / np.float32(600),) * 2)
    assert_same(source[21][0], VALUES[1, 1])


def test_each_files_own_convention_applies(tmp_path):
    paths = write(tmp_path, CHUNKED, 3)
    for path, scale in zip(paths, [2, 2, 3], strict=True):
        with h5py.File(path, "r+") as file:
            file["x"].attrs["scale_factor"] = np.float32(scale)
    with only("compiled"):
        found = cf.open_hdf5(paths, "x", conventions=True).read([59, 0, 20])
    assert_same(found, VALUES[[2, 0, 1], [19, 0, 0]] * np.float32([3, 2, 2])[:, None, None])


@every_layout
def test_files_beyond_the_budget_are_opened_for_the_call_alone(tmp_path, storage):
    source = cf.open_hdf5(write(tmp_path, storage, 40), "x", limits=cf.Limits(open_files=3))
    ids, before = np.random.default_rng(0).permutation(800), len(os.listdir("/dev/fd"))
    with only("compiled"):
        assert_same(source.read(ids), VALUES.reshape(800, 3, 5)[ids])
    assert len(os.listdir("/dev/fd")) <= before + 3


def flip_a_chunk(path):
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(1).byte_offset
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"\xff\x00\xff", offset + 5)


@pytest.mark.parametrize(
    ("layout", "harm", "message"),
    [
        *((name, os.remove, "no longer be found") for name in LAYOUTS),
        *((name, lambda path: os.truncate(path, 2100), "has changed") for name in LAYOUTS),
        *((name, lambda path: None, "Frame 6 of .* holds 101, outside") for name in LAYOUTS),
        ("chunks", flip_a_chunk, r"chunk at \(1, 0, 0\).*damaged"),
        ("tiles", flip_a_chunk, r"chunk at \(0, 1, 0\).*damaged"),
    ],
)
def test_faults_have_the_same_message(tmp_path, layout, harm, message):
    messages = []
    for context in (contextlib.nullcontext(), only("numpy")):
        with context:
            (path,) = write(tmp_path, LAYOUTS[layout])
            source = cf.open_hdf5(path, "x").rescale((0, 100))
            harm(path)
            with pytest.raises(cf.DataError, match=message) as caught:
                source.read(slice(None))
            messages.append(str(caught.value))
    assert messages[0] == messages[1]


@every_layout
def test_a_failing_read_is_named(tmp_path, storage):
    (path,) = write(tmp_path, storage)
    source = cf.open_hdf5(path, "x")
    source[0]
    folder = os.open(tmp_path, os.O_RDONLY)
    os.dup2(folder, source._reader.resources.open_files.get(str(path)))
    os.close(folder)
    with pytest.raises(cf.DataError, match=r"0\.h5' cannot be read: Is a directory"):
        source[19]


@every_layout
def test_unchanged_files_cost_no_call_from_python(tmp_path, storage, monkeypatch):
    source = cf.open_hdf5(write(tmp_path / "é", storage, 2), "x")
    with monkeypatch.context() as patch:
        patch.delattr(os, "stat")
        found = source.read([20, 1])
    assert_same(found, VALUES[[1, 0], [0, 1]])


def test_a_missing_codec_costs_only_speed(tmp_path):
    code = """
        import sys, crossfeed as cf
        from crossfeed.loaders.arrays.compiled import loop
        loop._FILTERS[1] = "lzf"  # That library has none of libdeflate's functions.
        print(cf.open_hdf5(sys.argv[1], "x")[1][0], loop.description())
    """
    printed = run_python(code, *write(tmp_path, CHUNKED)).stdout
    assert printed.startswith("[15 16 17 18 19] Read path: compiled")
    assert "without" in printed


def test_huge_declared_shapes_and_steps(tmp_path):
    for number in range(6):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset("x", (2**62,), "u1", chunks=(2,))[:2] = number
            file["y"] = VALUES[number]
    assert cf.open_hdf5(tmp_path, "x", max_frames=2).read(slice(None, None, 2)).tolist() == [
        *range(6)
    ]
    source = cf.open_hdf5(tmp_path, "y", frames=1, stride=2**60, select={1: slice(1, None, 2**62)})
    assert_same(source.read([5]), VALUES[5:6, :1, 1:2])


def test_a_convention_blames_the_file_at_fault(tmp_path):
    for name, value in [("a", 1), ("b", 2**60)]:
        with h5py.File(tmp_path / f"{name}.nc", "w") as file:
            file.create_dataset("x", data=[value]).attrs["_FillValue"] = -1
    with pytest.raises(cf.DataError, match=r"b\.nc' holds integers"):
        cf.open_hdf5(tmp_path, "x", conventions=True).read([0, 1])


def test_a_dataset_that_groups_share_has_one_table(tmp_path):
    groups = {f"{number}/x": VALUES[number] for number in range(5)}
    path = write_h5(tmp_path / "a.h5", {"shared": VALUES[9], **groups}, **CHUNKED)
    limits = cf.Limits(cache_bytes=0)
    source = cf.open_hdf5(path, ("*/x", cf.Field("shared", axis=None)), limits=limits)
    with only("compiled"):
        assert_same(source[99], (VALUES[4, 19], VALUES[9]))
    table = source._reader._table.segments[0].found(1).table
    assert np.asarray(table.base).nbytes <= 2 * table.nbytes


def test_files_of_different_shapes_all_stay_open(tmp_path):
    paths = [write_h5(tmp_path / f"{n}.h5", {"x": VALUES[0, :, :n]}) for n in (1, 2, 3)]
    source = cf.open_hdf5(paths, "x", shapes="pad")
    source._reader.resources.open_files.clear()
    gc.collect()  # Sources of earlier tests may still hold the whole process's budget.
    before = len(os.listdir("/dev/fd"))
    source.read([0, 20, 40])
    assert len(os.listdir("/dev/fd")) == before + 3
