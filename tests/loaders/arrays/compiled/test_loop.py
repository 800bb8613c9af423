"""The C extension on its own, against NumPy and the codecs of the NumPy path."""

import ctypes
import gzip
import os
import platform
import re
import subprocess
import sys
import tomllib
import zlib

import google_crc32c
import h5py
import hdf5plugin
import imagecodecs
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.storage import codecs
from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.core.conversion import Cast, RangeCheck, Rescale, UnfitValueError
from tests.support import ROOT

pytestmark = pytest.mark.one_backend
many = settings(max_examples=5 * settings().max_examples)
SEEDS = st.integers(0, 2**32)
FLOAT = np.dtype(np.float32)
BYTES = loop.kernel_for(np.dtype("u1"))
REAL = [order + name for order in "<>" for name in loop._TYPES[1:]]
FILTERS = {
    "gzip": {"compression": "gzip"},
    "lzf": {"compression": "lzf"},
    "zstd": dict(hdf5plugin.Zstd()),
    "lz4": dict(hdf5plugin.LZ4(nbytes=500)),
    "blosc": dict(hdf5plugin.Blosc("zstd", 5, hdf5plugin.Blosc.BITSHUFFLE)),
    "blosc with lz4": dict(hdf5plugin.Blosc("lz4")),
    "gzip of Zarr": {"codec": codecs.GZIP},
    "lz4 of Zarr": {"codec": codecs.LZ4_BLOCK},
    "none": {},
}


def numbers(values):
    return None if values is None else np.array(values, np.int64)


def copy(sources, starts, strides, out, kernel=BYTES, which=None, rows=None, parts=None, **more):
    which = np.zeros(len(starts), np.int64) if which is None else numbers(which)
    places = map(numbers, (rows, parts, more.get("chunks")))
    boxes = which, numbers(starts), tuple(strides)
    opened, encoding = more.get("opened", {}), more.get("encoding")
    return loop.extension.copy(sources, opened, *boxes, out, kernel, *places, encoding)


@pytest.fixture(params=["baseline", "AVX2"])
def instruction_set(request):
    before = loop.extension.instruction_set()
    if loop.extension.instruction_set(request.param) != request.param:
        pytest.skip(f"this CPU has no {request.param}")
    yield
    loop.extension.instruction_set(before)


def test_it_is_built_and_finds_every_codec():
    assert loop.is_on
    assert "without" not in loop.description() or sys.platform != "linux"


BOUNDS = st.sampled_from(
    [-np.inf, -1e30, -60, -1, -1e-60, -0.0, 0, 0.1, 0.99999999, 1, 200.5, 255, 2**24, 2**53, np.inf]
)
RANGES = st.lists(BOUNDS, min_size=2, max_size=2, unique=True).map(lambda r: tuple(map(float, r)))
CONVERSIONS = st.one_of(
    st.just(Cast(FLOAT)),
    *[
        st.builds(
            Rescale,
            st.just(FLOAT),
            RANGES.map(sorted).map(tuple),
            st.booleans(),
            st.sampled_from([None, RangeCheck("range", "", "")]),
            st.none() | RANGES.filter(lambda pair: np.isfinite(pair).all()),
        ).filter(lambda each: each.target is None or np.isfinite(each.source).all())
    ]
    * 9,
)


def awkward_values(dtype, bounds, count, generator):
    """Any bits at all; or values within the bounds, with one that lies close to a bound."""
    values = generator.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    if generator.random() < 0.4:
        return values
    info = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    low, high = np.clip(bounds, float(info.min) / 2, float(info.max) / 2)
    values[:] = low + (high / 2 - low / 2) * generator.random(count) * 2
    near = generator.choice([low, high]) * generator.choice([1, 1 + 1e-12, 1 + 1e-7])
    if dtype.kind == "f":
        specials = [near, near, -0.0, np.nan, np.inf, -1e-60, 1e-42, 3.4028235677973366e38]
        values[generator.integers(count)] = generator.choice(specials)
    else:
        near = int(near) + int(generator.integers(-1, 2))
        values[generator.integers(count)] = max(near, info.min)
    return values


@settings(max_examples=25 * settings().max_examples)
@given(st.sampled_from(REAL), CONVERSIONS, st.sampled_from([1, 7, 64, 1100]), SEEDS)
def test_conversions_equal_numpys_bit_for_bit(instruction_set, name, conversion, count, seed):
    generator, dtype = np.random.default_rng(seed), np.dtype(name)
    expected, step = np.empty(count, FLOAT), int(generator.integers(1, 3))
    with np.errstate(all="ignore"):
        values = awkward_values(dtype, getattr(conversion, "source", (0, 1)), count, generator)
        try:
            conversion(values.astype(dtype.newbyteorder("=")), expected)
        except UnfitValueError:
            expected = None
    unaligned = b"\0" + values.repeat(step).tobytes()
    out = np.zeros((count, int(generator.integers(1, 3))), FLOAT)[:, 0]
    assume(kernel := loop.kernel_for(dtype, conversion))
    fits = copy([unaligned], [1], [step * dtype.itemsize], out, kernel)
    assert fits == (expected is not None)
    assert not fits or out.tobytes() == expected.tobytes()


@pytest.mark.parametrize("skipped", [0, 4, 16])
def test_large_outputs_at_any_alignment(instruction_set, noise, skipped):
    values, conversion = noise[0][: 2**20 + 5], Rescale(FLOAT, (0, 255), target=(-1, 1))
    out = BufferPool(0).empty((len(values) + skipped,), FLOAT)[skipped:]
    assert copy([noise[1]], [0], [1], out, loop.kernel_for(values.dtype, conversion))
    assert out.tobytes() == (values / np.float32(255) * 2 - 1).tobytes()


@pytest.mark.parametrize("stored", ["u1", "i1", "<u2", ">i2", ">u4", "<i4"])
def test_integers_are_widened(instruction_set, noise, stored):
    values = noise[0][:8800].view(stored)
    for wide in filter(lambda each: np.can_cast(stored, each), map(np.dtype, ["i4", "i8", "u8"])):
        for step, spacing in [(1, 1), (2, 1), (1, 2), (2, 2)]:
            out = np.zeros((len(values) // step, spacing), wide)[:, 0]
            kernel = loop.kernel_for(values.dtype, Cast(wide))
            assert copy([values], [0], [step * values.itemsize], out, kernel)
            np.testing.assert_array_equal(out, values[::step])


def test_every_half_float(instruction_set):
    halves, out = np.arange(2**16, dtype="u2").view("f2"), np.empty(2**16, FLOAT)
    assert copy([halves], [0], [2], out, loop.kernel_for(halves.dtype, Cast(FLOAT)))
    assert out.tobytes() == halves.astype(FLOAT).tobytes()


@pytest.mark.parametrize(
    ("stored", "conversion"),
    [
        ("?", Cast(FLOAT)),
        ("c8", Cast(FLOAT)),
        (">c8", None),
        ("O", None),
        ("i1", Cast(np.dtype("u4"))),
        ("u4", Cast(np.dtype("i4"))),
        ("u1", Rescale(np.dtype("u1"), (0, 9), clip=True)),
        ("f8", Rescale(FLOAT, (0, 1e300), target=(0, 1))),
    ],
)
def test_what_is_left_to_numpy(stored, conversion):
    assert loop.kernel_for(np.dtype(stored), conversion) is None


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    content = np.random.default_rng(0).integers(0, 256, 16_000_000, np.uint8)
    path = tmp_path_factory.mktemp("noise") / "é.bin"
    content.tofile(path)
    return content, str(path)


@many
@given(
    st.sampled_from(["u1", ">i2", "<f4", ">u8", "S3", "V20"]),
    st.lists(st.sampled_from([1, 2, 3, 17, 40]), max_size=3),
    st.sampled_from([0, 1, 3, 600, 9000]),
    st.sampled_from(["memory", "path", "descriptor"]),
    st.booleans(),
    SEEDS,
)
def test_boxes_equal_numpys_strided_views(noise, name, shape, spacing, source, in_parts, seed):
    (content, path), generator, dtype = noise, np.random.default_rng(seed), np.dtype(name)
    count, strides, step = int(generator.integers(1, 40)), [], dtype.itemsize
    for size in reversed(shape):
        gap = generator.choice([0, 0, 0, step, 9000 * (np.prod(shape) < 700)])
        strides.insert(0, int(step + gap * (step < 1000)))
        step = strides[0] * size
    starts = np.arange(count) * spacing * dtype.itemsize % 400_000
    if generator.random() < 0.5:
        starts = generator.integers(0, 400_000, count)
    rows, order = generator.permutation(count + 1)[:count], generator.permutation(len(shape) + 1)
    whole = np.zeros(np.array([count + 1, *shape])[order], dtype.newbyteorder("="))
    out, expected = (each.transpose(np.argsort(order)) for each in (whole, whole.copy()))
    corners = generator.integers(0, shape, (count, len(shape))) * in_parts
    counts = generator.integers(0, shape - corners + 1) if in_parts else shape - corners
    counts = counts.astype(np.int64)
    for start, row, corner, sizes in zip(starts, rows, corners, counts, strict=True):
        part = row, *map(slice, corner, corner + sizes), ...
        expected[part] = np.ndarray(sizes, dtype, content, start, strides)

    with open(path, "rb") as file:
        assert copy(
            [content if source == "memory" else path] * 2,
            starts,
            strides,
            out,
            loop.kernel_for(dtype),
            which=generator.integers(0, 2, count) * (generator.random() < 0.3),
            rows=rows,
            parts=np.hstack([corners, counts]) if in_parts else None,
            opened={path: file.fileno()} if source == "descriptor" else {},
        )
    assert out.tobytes() == expected.tobytes()


EXTREMES = st.sampled_from([-(2**63), -1, 0, 1, 2, 3, 4, 5, 60, 64, 2**31, 2**62, 2**63 - 1])


@many
@given(st.lists(EXTREMES, min_size=9, max_size=9), st.sets(st.integers(0, 8), max_size=2))
def test_no_box_reaches_outside_its_source_or_the_output(extremes, changed):
    given = [extremes[n] if n in changed else x for n, x in enumerate([0, 3, 8, 1, 1, 0, 1, 2, 3])]
    which, start, down, across, row, top, left, height, width = given
    guarded, source = np.zeros((4, 6, 6), np.uint8), np.arange(1, 65, dtype=np.uint8)
    out, part = guarded[1:3, 1:5, 1:5], given[5:]
    in_output = min(part) >= 0 and top + height <= 4 and left + width <= 4
    last = start + (height - 1) * down + (width - 1) * across
    in_source = not height * width or (0 <= row < 2 and start >= 0 and last < 64)
    expected = np.zeros_like(guarded)
    if which == 0 and min(down, across) >= 0 and in_output and in_source:
        assert copy([source], [start], (down, across), out, rows=[row], parts=[part])
        for y, x in np.ndindex(height, width):
            expected[1 + row, 1 + top + y, 1 + left + x] = source[start + y * down + x * across]
    else:
        with pytest.raises(ValueError, match=r"outside|negative"):
            copy([source], [start], (down, across), out, which=[which], rows=[row], parts=[part])
    assert guarded.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "wrong",
    [
        {"out": np.zeros((1, 4), "u2")},
        {"out": np.broadcast_to(np.uint8(0), (1, 4))},
        {"out": (ctypes.c_uint8 * 4)()},
        {"strides": (1, 1, 1)},
        {"rows": [0, 0]},
        {"parts": [0]},
        {"kernel": (99, *BYTES[1:])},
        {"kernel": (0, 3, True, *BYTES[3:]), "out": np.zeros((1, 4), "S3")},
        {"kernel": (11, 1, *BYTES[2:]), "out": np.zeros((1, 4), "f4")},
        {"sources": [np.zeros(16, "u1")[::2]]},
        {"chunks": [[0, 4, 0]]},
        {"chunks": [[0, 4, 0]], "encoding": (b"", 4, b"")},
        {"sources": [__file__], "chunks": [[0, 3, 0]], "encoding": (b"", 3, b"")},
        {"sources": [__file__], "chunks": [[0, 4, 0]], "encoding": (b"\x63", 4, b"")},
        {"sources": [__file__], "chunks": [[0, 0, 0]], "encoding": (b"", 4, b"ab")},
    ],
)
def test_arguments_that_do_not_fit_each_other_are_refused(wrong):
    sound = {"sources": [bytes(64)], "starts": [0], "strides": (1,), "out": np.zeros((1, 4), "u1")}
    assert copy(**sound)
    with pytest.raises(ValueError):  # noqa: PT011
        copy(**sound | wrong)


def test_it_gives_up_on_what_it_cannot_read_and_leaves_no_file_open(noise, tmp_path):
    content, path = noise
    out, before = np.zeros(4, np.uint8), os.listdir("/dev/fd")
    assert copy([path], [len(content) - 4], (1,), out)
    assert not copy([path], [len(content) - 3], (1,), out)
    assert not copy([str(tmp_path)], [0], (1,), out)
    assert not copy([str(tmp_path / "missing")], [0], (1,), out)
    for chunk in ([-1, 4, 0], [2**63 - 1, 4, 0], [0, 2**40, 0], [0, 5, 0], [0, 0, 0]):
        assert not copy([path], [0], (1,), out, chunks=[chunk], encoding=(b"", 4, b""))
    assert os.listdir("/dev/fd") == before


def zarr_chunk(values, codec, shuffle, fletcher32):
    """Encodes as Zarr does, with its own checksum in place of HDF5's."""
    data = values.view("u1").reshape(len(values), -1).T.tobytes() if shuffle else values.tobytes()
    if codec == codecs.GZIP:
        data = gzip.compress(data, mtime=0)
    else:
        data = len(data).to_bytes(4, "little") + imagecodecs.lz4_encode(data)
    data += google_crc32c.value(data).to_bytes(4, "little") * fletcher32
    return (codecs.SHUFFLE,) * shuffle + (codec,) + (codecs.CRC32C,) * fletcher32, 0, data


def stored_chunk(values, options):
    """Returns the filters, the mask and the bytes that HDF5 or Zarr stores."""
    if "codec" in options:
        return zarr_chunk(values, **options)
    with h5py.File("unsaved", "w", driver="core", backing_store=False) as file:
        dataset = file.create_dataset("x", data=values, chunks=values.shape, **options).id
        creation = dataset.get_create_plist()
        codes = tuple(creation.get_filter(n)[0] for n in range(creation.get_nfilters()))
        file.flush()
        return codes, *dataset.read_direct_chunk((0,))


@many
@given(
    st.sampled_from(list(FILTERS)),
    st.sampled_from(["u1", "u2", "S3", "f4", "i8"]),
    st.fixed_dictionaries({"shuffle": st.booleans(), "fletcher32": st.booleans()}),
    st.sampled_from(["none", "flip", "cut", "mask"]),
    SEEDS,
)
def test_chunks_decode_as_on_the_numpy_path_or_not_at_all(
    instruction_set, tmp_path, name, dtype, options, harm, seed
):
    generator = np.random.default_rng(seed)
    values = generator.integers(0, generator.choice([4, 256]), generator.integers(1, 700))
    values, options = values.astype(dtype), options | FILTERS[name]
    codes, mask, stored = stored_chunk(values, options)
    stored, place = bytearray(stored), generator.integers(min(len(stored), 16 << seed % 8))
    if harm == "flip":
        stored[place] ^= 1 << generator.integers(8)
    stored, mask = stored[: place + 1] if harm == "cut" else stored, mask ^ (harm == "mask")
    (tmp_path / "chunk").write_bytes(stored)

    out, encoding = np.zeros_like(values), (loop.filters_for(codes), values.nbytes, b"")
    box = [0], [values.itemsize], out, loop.kernel_for(values.dtype)
    size = -1 if seed % 2 else len(stored)
    done = copy([str(tmp_path / "chunk")], *box, chunks=[[0, size, mask]], encoding=encoding)
    if harm == "none":
        assert done
        assert out.tobytes() == values.tobytes()
    elif done:  # Not every codec has a checksum.
        plain = memoryview(bytearray(out.nbytes))
        codecs.decode(memoryview(stored), codes, mask, values.itemsize, plain)
        assert out.tobytes() == bytes(plain)


def test_a_listed_checksum_and_a_chunk_without_a_file(tmp_path):
    (tmp_path / "chunk").write_bytes(b"abcd")
    out, encoding = np.zeros(4, "u1"), (loop.filters_for((codecs.LISTED_CRC32,)), 4, b"-")

    def read(source, size, checksum=0):
        chunks = [[0, size, np.int64(checksum) << 32]]
        return copy([source], [0], [1], out, chunks=chunks, encoding=encoding) and out.tobytes()

    assert read(str(tmp_path / "chunk"), -1, zlib.crc32(b"abcd")) == b"abcd"
    assert not read(str(tmp_path / "chunk"), -1, zlib.crc32(b"abce"))
    assert not read(str(tmp_path / "none"), -1)
    assert read(b"", 0) == b"----"
    for size in (-1, 4):
        with pytest.raises(ValueError, match="outside"):
            read(b"abcd", size)


def test_a_library_without_the_symbols_links_nothing():
    code = """if True:
        import numpy._core._multiarray_umath as other
        from crossfeed.loaders.arrays.compiled.loop import extension
        print(extension.link(2, other.__file__), extension.link(2, "/none"), extension.link(99, ""))
    """
    found = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert found.split() == ["False"] * 3


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it reads GCC's report on x86"
)
def test_the_marked_loops_are_vectorised(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (module,) = project["tool"]["setuptools"]["ext-modules"]
    source = ROOT / "loaders/arrays/compiled/convert.c"
    command = "gcc", *module["extra-compile-args"], "-fopt-info-vec-optimized", "-c", source
    environment = {"PATH": os.environ["PATH"]}
    report = subprocess.check_output(
        command, cwd=tmp_path, env=environment, stderr=subprocess.STDOUT, text=True
    )
    lines = enumerate(source.read_text().splitlines(), 1)
    marked = {str(number) for number, line in lines if "/* vector */" in line}
    assert len(marked) > 10
    assert marked <= set(
        re.findall(r":(\d+):\d+: optimized: loop vectorized using 32 byte", report)
    )
