"""Values equal zarr-python's, however they are stored and whichever path reads them."""

import json
import warnings
import zipfile

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.storage.chunks import Chunks
from tests.loaders.zarr.stores import NO_CACHE, everything, write, write_group, zipped
from tests.support import SAMPLES, assert_same, counting, needs_samples

pytestmark = pytest.mark.one_backend


def v2(compressor, *filters, **options):
    return {"zarr_format": 2, "compressors": compressor, "filters": filters or None, **options}


def v3(*compressors, **options):
    return {"compressors": [named(*each) for each in compressors] or None, **options}


def named(name, configuration=None):
    return {"name": name, "configuration": configuration or {}}


GZIP, ZSTD = ("gzip", {"level": 1}), ("zstd", {"level": 1, "checksum": True})
BLOSC = "blosc", {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "typesize": 2, "blocksize": 0}
DIRECT = {
    "plain": v3(),
    "gzip": v3(GZIP),
    "zstd": v3(ZSTD),
    "blosc": v3(BLOSC),
    "crc32c": v3(ZSTD, ("crc32c",)),
    "crc32c first": v3(("crc32c",), GZIP),
    "numcodecs": v3(("numcodecs.shuffle", {"elementsize": 2}), ("numcodecs.zlib",)),
    "big-endian": v3(GZIP, serializer=named("bytes", {"endian": "big"})),
    "dots": v3(chunk_key_encoding=named("default", {"separator": "."})),
    "v2 plain": v2(None),
    "v2 blosc": v2(numcodecs.Blosc("zstd", 1, numcodecs.Blosc.BITSHUFFLE)),
    "v2 gzip": v2(numcodecs.GZip(), order="F"),
    "v2 lz4": v2(numcodecs.LZ4(), chunk_key_encoding={"name": "v2", "separator": "/"}),
    "v2 zstd": v2(numcodecs.Zstd(), numcodecs.Shuffle(2)),
    "v2 fletcher32": v2(numcodecs.Fletcher32(), numcodecs.Zlib()),
}
LIBRARY = {
    "bz2": v3(("numcodecs.bz2",)),
    "two compressors": v3(GZIP, ZSTD),
    "v2 delta": v2(numcodecs.Zstd(), numcodecs.Delta("<u2"), order="F"),
    "v2 other shuffle": v2(None, numcodecs.Shuffle(4)),
    "v2 checksum first": v2(numcodecs.CRC32C(location="start")),
}


@pytest.fixture
def only_the_loop(monkeypatch):
    monkeypatch.setattr(Chunks, "read", lambda *_: pytest.fail("The NumPy path read a chunk."))


@pytest.mark.parametrize("name", [*DIRECT, *LIBRARY])
def test_every_codec(tmp_path, name, monkeypatch):
    values = counting(3, 5, 6, dtype="uint16") * 301
    path = write(tmp_path / "a.zarr", values, chunks=(1, 4, 6), **(DIRECT | LIBRARY)[name])
    with monkeypatch.context() as patch:
        patch.setattr(loop, "is_on", False)
        assert_same(everything(cf.open_zarr(path)), values)
    if name in DIRECT:
        monkeypatch.delattr(Chunks, "_fetch")  # Only the compiled loop is left.
    assert_same(everything(cf.open_zarr(path)), values)


@pytest.mark.parametrize("shards", [None, (4, 6)])
@pytest.mark.parametrize("packed", [False, True])
def test_the_loop_reads_shards_zips_and_several_stores(tmp_path, only_the_loop, shards, packed):
    parts = [counting(9, 6, start=1), counting(5, 6, start=100)]
    parts[0][2] = parts[0][4:8] = 0  # These are left out.
    options = {"chunks": (1, 3), "shards": shards, "config": {}}
    paths = [write(tmp_path / f"{n}.zarr", part, **options) for n, part in enumerate(parts)]
    with pytest.warns(cf.DataWarning, match="are missing"):
        source = cf.open_zarr([zipped(path) if packed else path for path in paths])
    ids = np.random.default_rng(0).permutation(14)
    assert_same(source.read(ids), np.concatenate(parts)[ids])


@st.composite
def arrays(draw):
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    chunks = tuple(draw(st.integers(max(1, size // 3), size + 1)) for size in shape)
    dtype = np.dtype(draw(st.sampled_from(["?", "u1", "<i2", ">i4", ">f8", "<f2", ">c8"])))
    fill = draw(st.sampled_from([0, 1]))
    if draw(st.booleans()):
        compressor = draw(st.sampled_from([None, numcodecs.Zlib(), numcodecs.BZ2()]))
        options = v2(compressor, order=draw(st.sampled_from("CF")))
    else:
        options = v3(*draw(st.sampled_from([[], [ZSTD], [("numcodecs.bz2",)]])))
        order = draw(st.permutations(range(len(shape))))
        options["filters"] = [named("transpose", {"order": order})]
        options["serializer"] = named("bytes", {"endian": draw(st.sampled_from(["big", "little"]))})
        if draw(st.booleans()):
            shards = tuple(size * draw(st.integers(1, 2)) for size in chunks)
            location = draw(st.sampled_from(["start", "end"]))
            options["shards"] = {"shape": shards, "index_location": location}
    values = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 100, shape).astype(dtype)
    values[draw(st.slices(shape[0]))] = fill
    return values, {**options, "chunks": chunks, "fill_value": dtype.type(fill), "config": {}}


@given(arrays(), st.data())
@pytest.mark.filterwarnings("ignore:.*will decode about")
def test_any_array_cut_in_any_way(tmp_path_factory, array, data):
    values, options = array
    path = write(tmp_path_factory.mktemp("any") / "a.zarr", values, **options)
    packing = data.draw(st.sampled_from([None, None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    path = path if packing is None else zipped(path, packing, "a.zarr/")
    axis = data.draw(st.integers(0, values.ndim - 1))
    frames = data.draw(st.integers(1, values.shape[axis]))
    select, index = {}, [slice(None)] * values.ndim
    if values.ndim > 1:
        other = (axis + 1) % values.ndim
        selectors = [slice(None), slice(None, None, 2), slice(None, None, -1), [0, -1, 0]]
        select[other] = index[other] = data.draw(st.sampled_from(selectors))
    series = np.moveaxis(values[tuple(index)], axis, 0).astype(values.dtype.newbyteorder("="))
    expected = np.stack([series[n : n + frames] for n in range(len(series) - frames + 1)])
    cut = {"axis": axis, "frames": frames, "shift": 1, "select": select, "missing_chunks": "fill"}
    for is_on, limits in (True, None), (True, NO_CACHE), (False, NO_CACHE):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loop, "is_on", is_on)
            source = cf.open_zarr(path, limits=limits, **cut)
            assert_same(everything(source), expected)
            assert_same(source.read(slice(None, None, -1)), expected[::-1])


@pytest.mark.parametrize("options", [v3(), v2(None, order="F")])
def test_a_part_of_a_large_uncompressed_chunk(tmp_path, only_the_loop, options):
    values = counting(3, 200, 150)
    path = write(tmp_path / "a.zarr", values, **options)
    assert_same(everything(cf.open_zarr(path, select={1: slice(7, 90)})), values[:, 7:90])


def _sharding(chunks, codecs, index_codecs):
    given = {"chunk_shape": chunks, "codecs": codecs, "index_codecs": index_codecs}
    return named("sharding_indexed", given)


BYTES, BIG = named("bytes", {"endian": "little"}), named("bytes", {"endian": "big"})


@pytest.mark.parametrize(
    "codecs",
    [
        [_sharding([2, 2], [BYTES], [BIG])],
        [_sharding([2, 4], [_sharding([1, 2], [BYTES], [BYTES])], [BYTES, named("crc32c")])],
        [named("transpose", {"order": [1, 0]}), _sharding([2, 2], [BYTES], [BYTES])],
        [_sharding([2, 2], [BYTES], [BYTES]), named(*GZIP)],
    ],
)
def test_shards_as_other_writers_make_them(tmp_path, codecs):
    values = counting(7, 6, start=1)
    with warnings.catch_warnings(action="ignore"):
        options = {"chunks": (4, 4), "dtype": "f4", "codecs": codecs}
        try:
            zarr.create(values.shape, store=tmp_path / "a.zarr", **options)[...] = values
        except NotImplementedError:
            pytest.skip(f"zarr {zarr.__version__} cannot write such shards")
    with warnings.catch_warnings(action="error"):
        assert_same(everything(cf.open_zarr(tmp_path / "a.zarr")), values)


@pytest.mark.parametrize("version", [2, 3])
def test_text_dates_records_and_scalars(tmp_path, version, either_path):
    names, path = ["", "é", "a b", "😀"], tmp_path / "a.zarr"
    dates = np.array(["2020-01-01", "1969-12-31", "2020-03-01", "1970-01-01"], "M8[D]")
    records = np.array([(n, n / 2) for n in range(4)], [("a", "<i2"), ("b", "<f8")])
    options = {"chunks": (3,), "zarr_format": version}
    arrays = {"fixed": names, "bytes": [b"", b"a", b"bc", b"d"], "dates": dates, "records": records}
    write_group(path, {**arrays, "spans": dates - dates[0]}, **options)
    write(path, np.array(names, object), "varying", dtype=str, **options)
    write(path, np.array(2.5), "scalar", zarr_format=version)
    write(path, np.zeros((4, 0)), "empty", chunks=(2, 1), zarr_format=version)
    keys = [*arrays, "spans", "varying", "scalar", "empty"]
    with warnings.catch_warnings(action="error"):
        found = everything(cf.open_zarr(path, {key: key for key in keys}))
    texts = np.array([name.encode() for name in names], object)
    expected = {
        "fixed": texts,
        "varying": texts,
        "bytes": np.array(arrays["bytes"], object),
        "dates": dates.view("i8"),
        "spans": (dates - dates[0]).view("i8"),
        "records": {"a": records["a"], "b": records["b"]},
        "scalar": np.full(4, 2.5),
        "empty": np.zeros((4, 0)),
    }
    assert_same(found, expected)


def test_dates_in_other_units_are_compared(tmp_path):
    write(tmp_path / "a.zarr", np.array(["2020-01-01"], "M8[D]"))
    write(tmp_path / "b.zarr", np.array(["2020-01-02T12"], "M8[h]"))
    with pytest.warns(cf.DataWarning, match="other units"):
        cf.open_zarr(tmp_path)
    assert everything(cf.open_zarr(tmp_path, conventions=True)).tolist() == [18262, 18263.5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compressor": {"id": "unheard of"}}, "install the codec"),
        ({"filters": [{"id": "pickle"}]}, "pickles"),
        ({"dtype": "|O", "filters": [{"id": "json2"}]}, "cannot be read"),
        ({"chunks": [0]}, "Restore its metadata"),
        ({"chunks": [1, 1]}, "Restore its metadata"),
        ({"shape": "many"}, "Restore its metadata"),
        ({"shape": [2**70]}, "Restore its metadata"),
        ({"chunks": [2**40]}, "item_bytes"),
    ],
)
def test_metadata_that_cannot_be_used(tmp_path, change, message):
    document = write(tmp_path / "a.zarr", counting(3), **v2(None)) / ".zarray"
    document.write_text(json.dumps(json.loads(document.read_text()) | change))
    with pytest.raises(cf.DataError, match=rf"a\.zarr.*{message}"):
        cf.open_zarr(tmp_path / "a.zarr", missing_chunks="fill")


@needs_samples
@pytest.mark.filterwarnings("ignore:Both zarr.json")
def test_the_public_samples(either_path):
    paths = sorted((SAMPLES / "zarr").glob("*.zarr"))
    assert paths
    for path in paths:
        expected = zarr.open_array(path, mode="r")[...]
        assert_same(everything(cf.open_zarr(path, missing_chunks="fill")), expected)
