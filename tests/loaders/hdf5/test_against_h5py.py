"""The direct read path and h5py give the same samples, whatever the layout and the selection."""

import contextlib
import itertools
import warnings

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.cutting.windows import Windows
from crossfeed.loaders.arrays.keys import Keys
from crossfeed.loaders.arrays.opening import open_reader
from crossfeed.loaders.arrays.storage.layouts import Lookup
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.hdf5.lookups import index_file
from crossfeed.loaders.hdf5.source import Hdf5Files
from tests.support import SAMPLES, assert_same, batches, counting, load_all, needs_samples

DIRECT_FILTERS = {
    "none": {},
    "gzip": {"compression": "gzip"},
    "shuffle+gzip": {"compression": "gzip", "shuffle": True},
    "shuffle+gzip+fletcher32": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "fletcher32": {"fletcher32": True},
    "lzf": {"compression": "lzf"},
    "blosc": dict(hdf5plugin.Blosc(cname="zstd")),
    "blosc-bits": dict(hdf5plugin.Blosc(cname="lz4", shuffle=hdf5plugin.Blosc.BITSHUFFLE)),
    "zstd": dict(hdf5plugin.Zstd()),
    "lz4": dict(hdf5plugin.LZ4(nbytes=64)),
    "shuffle+lz4": {**hdf5plugin.LZ4(), "shuffle": True},
}
LIBRARY_FILTERS = {
    "scaleoffset": {"scaleoffset": 0},
    "szip": {"compression": "szip"},
    "bitshuffle": dict(hdf5plugin.Bitshuffle()),
    "blosc2": dict(hdf5plugin.Blosc2()),
    "bzip2": dict(hdf5plugin.BZip2()),
    "fcidecomp": dict(hdf5plugin.FciDecomp()),
}
DTYPES = ["u1", "i1", "<i2", ">u2", "<i4", ">i8", "<u8", "f2", "<f4", ">f4", ">f8", "c8", "?"]


def access_of(path, key="x"):
    record = index_file(LocalFile(str(path), OpenFiles()), [Lookup("dataset", (key,))], set())
    return record[0][0].found.access


@st.composite
def cases(draw):
    shape = draw(st.lists(st.integers(1, 7), min_size=1, max_size=4))
    storage = {}
    if draw(st.integers(0, 3)):
        whole_frames = draw(st.booleans())
        chunks = [draw(st.integers(1, size)) for size in shape]
        storage = {
            "chunks": (1, *shape[1:]) if whole_frames else tuple(chunks),
            "maxshape": tuple(draw(st.sampled_from([size, None])) for size in shape),
            **draw(st.sampled_from([*DIRECT_FILTERS.values(), LIBRARY_FILTERS["bzip2"]])),
        }
    axis, *others = draw(st.just(list(range(len(shape)))) | st.permutations(range(len(shape))))
    iterate = others[: draw(st.integers(0, len(others)))] if draw(st.booleans()) else []
    select = {}
    for other in others[len(iterate) :]:
        index = st.integers(-shape[other], shape[other] - 1)
        if draw(st.booleans()):
            select[other] = draw(index | st.slices(shape[other]) | st.lists(index, max_size=4))
    frames = draw(st.none() | st.integers(1, min(3, shape[axis])))
    most_stride = (shape[axis] - 1) // max(1, (frames or 1) - 1)
    options = {
        "axis": axis,
        "iterate": iterate,
        "select": select,
        "frames": frames,
        "stride": draw(st.integers(1, max(1, min(3, most_stride)))),
        "shift": draw(st.integers(1, 3)),
        "limits": cf.Limits(cache_bytes=draw(st.sampled_from([0, 1500, 2**20]))),
    }
    file = {
        "libver": draw(st.sampled_from(["earliest", "latest"])),
        "userblock_size": draw(st.sampled_from([0, 0, 512])),
    }
    written = draw(st.just(shape[0]) | st.integers(0, shape[0]))
    return shape, draw(st.sampled_from(DTYPES)), storage, file, written, options


def expected_samples(values, axis, iterate, select, frames, stride, shift, **_):
    samples = []
    reach = ((frames or 1) - 1) * stride + 1
    for start in range(0, values.shape[axis] - reach + 1, shift):
        for inner in itertools.product(*(range(values.shape[a]) for a in iterate)):
            cells = []
            for frame in range(start, start + reach, stride):
                chosen = {axis: frame, **dict(zip(iterate, inner, strict=True)), **select}
                cell = values
                for a in sorted(chosen, reverse=True):
                    cell = cell[(slice(None),) * a + (chosen[a],)]
                cells.append(cell)
            samples.append(np.stack(cells) if frames else cells[0])
    return np.stack(samples).astype(values.dtype.newbyteorder("="))


@pytest.mark.one_backend
@pytest.mark.filterwarnings("ignore::crossfeed.DataWarning")
@pytest.mark.usefixtures("either_path")
@settings(max_examples=5 * settings().max_examples)
@given(cases(), st.booleans())
def test_any_layout_and_selection(tmp_path_factory, case, shuffle):
    shape, dtype, storage, file_options, written, options = case
    path = tmp_path_factory.getbasetemp() / "case.h5"
    values = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 99, shape).astype(dtype)
    with h5py.File(path, "w", **file_options) as file:
        fill = {} if dtype in ("c8", "?") else {"fillvalue": 7}
        file.create_dataset("x", shape, dtype, **fill, **storage)[:written] = values[:written]
    with h5py.File(path) as file:
        expected = expected_samples(file["x"][()], **options)

    # Beneath tf.data, whose tracing would take most of the time.
    field = cf.Field("x", **{k: v for k, v in options.items() if k not in ("shift", "limits")})
    windows = Windows(span=field.reach, step=options["shift"])
    reader = open_reader(Hdf5Files(path), Keys(field, {}), windows, options["limits"])
    assert reader.size == len(expected)
    ids = np.random.default_rng(0).permutation(reader.size) if shuffle else np.arange(reader.size)
    for some in np.array_split(ids, min(3, reader.size)):
        assert_same(reader.read(some), [expected[some]])


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("name", [*DIRECT_FILTERS, *LIBRARY_FILTERS])
def test_each_filter_and_which_path_reads_it(tmp_path, name):
    values = counting(10, 30, 20, dtype="u2") % 50
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {**DIRECT_FILTERS, **LIBRARY_FILTERS}[name]
        chunks = (1, 30, 20) if name == "fcidecomp" else (3, 16, 20)
        file.create_dataset("x", data=values, chunks=chunks, **options)
    assert access_of(tmp_path / "a.h5") == ("chunked" if name in DIRECT_FILTERS else "library")
    assert_same(load_all(tmp_path, "x"), values)


@pytest.mark.parametrize(
    "options",
    [hdf5plugin.Zfp(rate=8), hdf5plugin.SZ(absolute=0.1), hdf5plugin.SZ3(absolute=0.1)],
    ids=["zfp", "sz", "sz3"],
)
def test_lossy_filters_give_what_h5py_reads(tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.sin(counting(8, 32, 32)), chunks=(4, 32, 32), **options)
    with h5py.File(tmp_path / "a.h5") as file:
        expected = file["x"][()]
    assert_same(load_all(tmp_path, "x"), expected)


@pytest.mark.parametrize("chunks", [None, (2, 3)])
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_user_block_stays_on_the_direct_path(tmp_path, chunks, libver):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=1024, libver=libver) as file:
        file.create_dataset("x", data=counting(5, 4), chunks=chunks)
    assert access_of(tmp_path / "a.h5") in ("contiguous", "chunked")
    assert_same(load_all(tmp_path, "x"), counting(5, 4))


def test_a_chunk_that_skipped_its_filter(tmp_path):
    values = counting(3, 100)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", data=values, chunks=(1, 100), compression="gzip")
        dataset.id.write_direct_chunk((1, 0), (-values[1]).tobytes(), filter_mask=1)
    assert access_of(tmp_path / "a.h5") == "chunked"
    assert_same(load_all(tmp_path, "x"), values * np.float32([[1], [-1], [1]]))


def test_compact_and_twelve_bit_datasets(tmp_path):
    values = counting(4, 6, dtype="i2", start=-9)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=values, dcpl=compact)
        twelve = h5py.h5t.STD_I16LE.copy()
        twelve.set_precision(12)
        twelve.set_offset(3)
        nbit = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        nbit.set_chunk((2, 6))
        nbit.set_filter(h5py.h5z.FILTER_NBIT)
        for name, creation in ((b"offset", None), (b"nbit", nbit)):
            space = h5py.h5s.create_simple(values.shape)
            h5py.Dataset(h5py.h5d.create(file.id, name, twelve, space, creation))[...] = values
    assert_same(load_all(tmp_path, ("compact", "offset", "nbit")), (values,) * 3)


@pytest.mark.parametrize("options", [{"axis": 2}, {"axis": 0, "select": {1: [299, 0], 2: 5}}])
def test_large_contiguous_data_cut_across_its_grain(tmp_path, options):
    values = counting(40, 300, 50)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = values
    defaults = {"iterate": (), "select": {}, "frames": None, "stride": 1, "shift": 1}
    assert_same(load_all(tmp_path, "x", **options), expected_samples(values, **defaults | options))


def numeric_datasets(path):
    found = {}

    def add(name, info):
        if info.type == h5py.h5o.TYPE_DATASET:
            found[name.decode()] = None

    with h5py.File(path) as file:
        h5py.h5o.visit(file.id, add, info=True)
        for name in list(found):
            with contextlib.suppress(KeyError, OSError, TypeError, ValueError):
                found[name] = np.asarray(file[name][()])
    return {
        name: values
        for name, values in found.items()
        if values is None or (values.size and is_numeric(values.dtype))
    }


def is_numeric(dtype):
    if dtype.names:
        return all(is_numeric(dtype[name].base) for name in dtype.names)
    return dtype.kind in "biufc"


def as_tree(values):
    if values.dtype.names:
        return {name: as_tree(values[name]) for name in values.dtype.names}
    return values.astype(values.dtype.newbyteorder("="))


def too_wide(dtype):
    members = [dtype[name].base for name in dtype.names] if dtype.names else None
    return any(map(too_wide, members)) if members else dtype.char in "gG"


@needs_samples
@pytest.mark.parametrize("path", sorted(SAMPLES.glob("hdf5/*/*")), ids=lambda path: path.name)
def test_public_samples(path):
    by_length = {}
    for name, values in numeric_datasets(path).items():
        if values is None or too_wide(values.dtype):
            with pytest.raises(cf.DataError, match=name):
                batches(cf.load_hdf5(path, name, conventions=False))
        else:
            values = values if values.ndim else values[None]
            by_length.setdefault(len(values), {})[name] = values
    for length, expected in by_length.items():
        with warnings.catch_warnings(action="ignore"):
            key = {name: name for name in expected}
            actual = load_all(path, key, batch_size=length // 3 + 1, conventions=False)
        assert_same(actual, {name: as_tree(values) for name, values in expected.items()})
