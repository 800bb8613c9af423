"""Every kind of value that HDF5 holds, and the conventions of MATLAB and netCDF."""

import io
import itertools

import h5py
import imagecodecs
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import crossfeed as cf
from tests.loaders.hdf5.common import read_all
from tests.support import assert_same, batches, counting, load_all, write_h5


def samples_of(path, key, **options):
    return batches(cf.load_hdf5(path, key, **options))


@pytest.mark.parametrize("chunks", [None, True])
def test_numbers_keep_their_type(tmp_path, chunks):
    values = {name: counting(5, 2, dtype=name) for name in ("?", "f2", "c8", "c16", "u8", "i1")}
    values["u8"] += np.uint64(2**63)
    values["enum"] = np.array([0, 2, 2, 0, 2], h5py.enum_dtype({"a": 0, "b": 2}, "i2"))
    write_h5(tmp_path / "a.h5", values, chunks=chunks)
    assert_same(load_all(tmp_path, {name: name for name in values}), values)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip", "shuffle": True}])
def test_a_compound_becomes_a_dict(tmp_path, options):
    inner = np.dtype([("u", ">i2"), ("v", "f8")], align=True)
    values = np.zeros(9, [("name", "S4"), ("box", "f4", (2, 2)), ("inner", inner)])
    values["name"], values["box"] = list("abcdefghi"), counting(9, 2, 2)
    values["inner"]["u"], values["inner"]["v"] = range(9), 0.5
    write_h5(tmp_path / "a.h5", {"x": values}, **options)
    assert_same(
        load_all(tmp_path, "x"),
        {
            "name": values["name"].astype(object),
            "box": values["box"],
            "inner": {"u": np.arange(9, dtype="i2"), "v": np.full(9, 0.5)},
        },
    )


def test_strings_are_bytes(tmp_path):
    words = ["één", "", "three\n"]
    encoded = np.array([word.encode() for word in words], object)
    write_h5(
        tmp_path / "a.h5",
        {"free": np.array(words, h5py.string_dtype()), "fixed": encoded.astype("S9"), "one": "hi"},
    )
    assert_same(
        load_all(tmp_path, ("free", "fixed", "one")),
        (encoded, encoded, np.array([b"hi"] * 3, object)),
    )


def test_opaque_bytes_keep_their_zeros(tmp_path):
    write_h5(tmp_path / "a.h5", {"x": np.array([b"a\0\0", b"\0b\0"], "V3")})
    assert load_all(tmp_path, "x").tolist() == [b"a\0\0", b"\0b\0"]


@pytest.mark.parametrize("dtype", ["i4", ">f8"])
def test_variable_length_rows(tmp_path, dtype):
    rows = [[1, 2, 3], [], [4], [5, 6]]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        flat = file.create_dataset("flat", (4,), h5py.vlen_dtype(dtype))
        nested = file.create_dataset("nested", (2, 2), h5py.vlen_dtype(dtype))
        for index, row in enumerate(rows):
            flat[index] = nested[divmod(index, 2)] = np.array(row, dtype)

    def first(key, **options):
        return next(iter(cf.load_hdf5(tmp_path, key, batch_size=4, **options)))

    assert first("flat").dtype == tf.as_dtype(np.dtype(dtype).name)
    assert first("flat").to_list() == rows
    assert first("nested").to_list() == [rows[:2], rows[2:]]
    padded = [[1, 2, 3], [-1, -1, -1], [4, -1, -1], [5, 6, -1]]
    assert first(cf.Field("flat", pad_value=-1), shapes="pad").numpy().tolist() == padded
    nested = first(cf.Field("nested", pad_value=-1), shapes="pad")
    assert nested.numpy().tolist() == [padded[:2], padded[2:]]
    assert [row.tolist() for row in samples_of(tmp_path, "flat")] == rows


def test_big_endian_rows_inside_a_compound(tmp_path):
    values = np.zeros(2, [("id", "i4"), ("row", h5py.vlen_dtype(">i4"))])
    values[0], values[1] = (1, np.array([258, 3], ">i4")), (2, np.array([4], ">i4"))
    path = write_h5(tmp_path / "a.h5", {"x": values})
    assert b"\0\0\1\2\0\0\0\3" in path.read_bytes()
    assert next(iter(cf.load_hdf5(path, "x", batch_size=2)))["row"].to_list() == [[258, 3], [4]]


def test_references_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=[file.ref], dtype=h5py.ref_dtype)
    with pytest.raises(cf.DataError, match=r"'x' in .*a\.h5' holds object references"):
        cf.load_hdf5(tmp_path, "x")


def test_files_of_different_types_are_promoted_without_loss(tmp_path):
    write_h5(tmp_path / "1.h5", {"x": np.uint8([1]), "y": np.int64([2**53 + 1])})
    write_h5(tmp_path / "2.h5", {"x": np.float32([300.7]), "y": np.float32([1])})
    assert_same(load_all(tmp_path, "x"), np.float32([1, 300.7]))
    with pytest.raises(cf.DataError, match=r"1\.h5' is int64.*2\.h5' is float32"):
        cf.load_hdf5(tmp_path, "y")


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (np.int64([1, 2**40]), "int32"),
        (np.int8([1, -1]), "uint8"),
        (np.uint64([1, 2**63]), "int64"),
        (np.float32([1, 1.5]), "int32"),
        (np.float32([1, np.nan]), "uint8"),
        (np.float64([1, 2**63]), "int64"),
        (np.float64([1, 1e40]), "float32"),
        (np.int32([1, 70000]), "float16"),
        (np.complex64([1, 1j]), "float32"),
        (np.uint8([1, 2]), "bool"),
    ],
)
def test_a_chosen_dtype_never_cuts_a_value(tmp_path, stored, dtype):
    write_h5(tmp_path / "a.h5", {"x": stored})
    assert_same(read_all(tmp_path, "x", dtype=dtype, max_frames=1), np.ones(1, dtype))
    with pytest.raises(cf.DataError, match=rf"Frame 1 of 'x' in .* does not fit {dtype}"):
        read_all(tmp_path, "x", dtype=dtype)


def encoded(pixels, kind):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind)
    return stream.getvalue()


def write_images(path, images):
    with h5py.File(path, "w") as file:
        rows = file.create_dataset("rows", (len(images),), h5py.vlen_dtype("u1"))
        padded = file.create_dataset("padded", (len(images), max(map(len, images))), "u1")
        for index, image in enumerate(images):
            rows[index] = padded[index, : len(image)] = np.frombuffer(image, "u1")
            file[f"opaque/{index}"] = np.void(image)
            file[f"arrays/{index}"] = np.frombuffer(image, "u1")
    return path


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_encoded_images_however_they_are_stored(tmp_path, kind):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 8, 6, 3), "u1")
    images = [encoded(each, kind) for each in pixels]
    path = write_images(tmp_path / "a.h5", images)
    expected = np.stack([imagecodecs.imread(image) for image in images])
    for key, axis in (("rows", 0), ("padded", 0), ("opaque/*", None), ("arrays/*", None)):
        assert_same(load_all(path, key, axis=axis, decode=True), expected)
    assert [bytes(row) for row in samples_of(path, "rows")] == images


def test_images_of_several_kinds_and_sizes(tmp_path):
    grey, colour = counting(2, 3, dtype="u1"), counting(4, 2, 3, dtype="u1")
    path = write_images(tmp_path / "a.h5", [encoded(grey, "PNG"), encoded(colour, "PNG")])
    with pytest.raises(cf.DataError, match=r"Frame 1 .*channels=3"):
        load_all(path, "rows", decode=True)
    found = samples_of(path, "rows", decode=True, channels=3, shapes="ragged")
    assert_same(found, [np.stack([grey] * 3, -1), colour])


def test_sixteen_bit_png_is_not_cut(tmp_path):
    pixels = counting(4, 4, 3, dtype="u2", start=60000)
    path = write_images(tmp_path / "a.h5", [imagecodecs.png_encode(pixels)])
    assert_same(load_all(path, "rows", decode=True), pixels[None])


def test_an_undecodable_image_is_named(tmp_path):
    good = encoded(counting(40, 40, dtype="u1"), "JPEG")
    path = write_images(tmp_path / "a.h5", [good, good[:-200], good])
    with pytest.raises(cf.DataError, match=r"Frame 1 of 'rows' in .*a\.h5' cannot be decoded"):
        load_all(path, "rows", decode=True)


def test_an_undecodable_first_image_can_be_skipped(tmp_path):
    pixels = counting(4, 4, 1, dtype="u1")
    path = write_images(tmp_path / "a.h5", [b"junk", encoded(pixels[..., 0], "PNG")])
    with pytest.warns(cf.DataWarning, match="Skipped sample 0"):
        assert_same(load_all(path, "rows", decode=True, skip_damaged="samples"), pixels[None])


def write_matlab(path):
    matrix = counting(4, 3, 2, dtype="f8")
    pairs = np.zeros((2, 3, 4), [("real", "f8"), ("imag", "f8")])
    pairs["real"], pairs["imag"] = matrix.T, -matrix.T
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values, kind in (
            ("real", matrix.T, "double"),
            ("complex", pairs, "double"),
            ("mask", np.uint8(matrix.T > 5), "logical"),
        ):
            file.create_dataset(name, data=values).attrs["MATLAB_class"] = np.bytes_(kind)
    return matrix


def test_matlab(tmp_path):
    matrix = write_matlab(tmp_path / "a.mat")
    found = load_all(tmp_path, ("real", "complex", "mask"), conventions=True)
    assert_same(found, (matrix, matrix - 1j * matrix, matrix > 5))
    assert_same(load_all(tmp_path, "real", conventions=True, select={1: 2}), matrix[:, 2])
    assert_same(load_all(tmp_path, "real", conventions=False), matrix.T)


def test_one_warning_points_to_the_convention(tmp_path):
    matrix = write_matlab(tmp_path / "a.mat")
    write_matlab(tmp_path / "b.mat")
    with pytest.warns(cf.DataWarning, match="MATLAB.*conventions=True") as caught:
        found = load_all(tmp_path, ("real", "mask"))
    assert len(caught) == 1
    assert_same(found[0], np.concatenate([matrix.T] * 2))


def test_netcdf_packing_may_differ_by_file(tmp_path):
    for name, scale in (("1.nc", 0.5), ("2.nc", 2)):
        with h5py.File(tmp_path / name, "w") as file:
            dataset = file.create_dataset("t", data=np.int16([4, -999, 6]), compression="gzip")
            dataset.attrs["scale_factor"] = np.float32([scale])
            dataset.attrs["add_offset"] = np.float32([100])
            dataset.attrs["_FillValue"] = np.int16([-999])
    expected = np.float32([102, np.nan, 103, 108, np.nan, 112])
    assert_same(load_all(tmp_path, "t", conventions=True), expected)
    with pytest.warns(cf.DataWarning, match="netCDF"):
        assert_same(load_all(tmp_path, "t"), np.int16([4, -999, 6] * 2))


def test_netcdf_gaps_never_cost_an_integer_its_value(tmp_path):
    gap = np.iinfo("i8").min + 2
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("t", data=np.int64([5, gap, 2**53 + 1])).attrs["_FillValue"] = gap
    assert_same(load_all(tmp_path, "t", conventions=True, max_frames=2), np.float64([5, np.nan]))
    with pytest.raises(cf.DataError, match=r"'t' in .*a\.nc' holds integers that float64"):
        load_all(tmp_path, "t", conventions=True)


def test_the_order_of_files_does_not_decide_their_common_type(tmp_path):
    values = [np.uint32([2**32 - 1]), np.int8([-1]), np.float32([1.5])]
    paths = [write_h5(tmp_path / f"{n}.h5", {"x": each}) for n, each in enumerate(values)]
    for order in itertools.permutations(range(3)):
        expected = np.float64([values[n][0] for n in order])
        assert_same(read_all([paths[n] for n in order], "x"), expected)


@pytest.mark.parametrize("factor", ["0.5", [1.0, 10.0]])
def test_a_netcdf_factor_that_is_not_one_number(tmp_path, factor):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("x", data=np.int16([[2, 4]])).attrs["scale_factor"] = factor
    with pytest.raises(cf.DataError, match=r"scale_factor of 'x' .* not a single number"):
        cf.load_hdf5(tmp_path, "x", conventions=True)


def test_netcdf_unsigned_gaps_in_either_spelling(tmp_path):
    markers = {"_Unsigned": "true", "_FillValue": np.int8(-2), "missing_value": np.int16(255)}
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("x", data=np.int8([-1, -2, -3])).attrs.update(markers)
    assert_same(load_all(tmp_path, "x", conventions=True), np.float32([np.nan, np.nan, 253]))
