"""What `open_npy` makes of headers, archives, folders and damage."""

import gzip
import os
import pickle
import zipfile

import numpy as np
import pytest

import crossfeed as cf
from crossfeed.loaders.npy import checksums
from tests.loaders.files.servers import Web, serving
from tests.support import SAMPLES, aged, assert_same, counting, needs, needs_samples

pytestmark = pytest.mark.one_backend
X, Y = counting(6, 4, dtype="int16"), counting(6, dtype="int64")
TOKENS = cf.RawArray("uint16", ())


def save(folder, arrays):
    for name, values in arrays.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, values)
    return folder


def everything(*arguments, **options):
    source = cf.open_npy(*arguments, **options)
    assert_same(pickle.loads(pickle.dumps(source)).read([-1]), source.read([-1]))
    return source.read(slice(None))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_versions_and_long_headers(tmp_path, version):
    values = X.ravel().repeat(5).view([(f"member{n}", "i2") for n in range(60)])
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, values, version)
    assert_same(everything(tmp_path), {name: values[name] for name in values.dtype.names})


def test_a_header_from_python_2(tmp_path):
    header = b"{'descr': '<i2', 'fortran_order': False, 'shape': (6L, 4L), }\n"
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\1\0" + bytes([len(header), 0]) + header + X.data)
    assert_same(everything(tmp_path), X)


def test_every_truncation_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", X)
    np.savez(tmp_path / "a.npz", x=X)
    for path in tmp_path.iterdir():
        for size in reversed(range(path.stat().st_size)):
            os.truncate(path, size)
            with pytest.raises(cf.DataError, match=path.name):
                cf.open_npy(path)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_no_changed_byte_of_an_archive_changes_a_value(tmp_path, write):
    write(path := tmp_path / "a.npz", x=X)
    sound, refused = path.read_bytes(), 0
    for place, byte in enumerate(sound):
        with path.open("r+b") as file:
            file.write(sound[:place] + bytes([byte ^ 0x15]))
        try:
            assert_same(cf.open_npy(path, "x").read(slice(None)), X)
        except cf.DataError:
            refused += 1
    assert refused > len(sound) / 2


def reverse_stored_values(path):
    path.write_bytes(path.read_bytes().replace(X.tobytes(), X[::-1].tobytes()))


def test_a_stored_member_is_checked_once_and_again_after_a_change(tmp_path, monkeypatch):
    np.savez(path := tmp_path / "a.npz", x=X, y=Y)
    aged(path)
    opened, real = [], zipfile.ZipFile.open
    monkeypatch.setattr(
        zipfile.ZipFile, "open", lambda file, info: opened.append(info.filename) or real(file, info)
    )
    assert_same(everything(path, "x"), X)
    assert_same(everything(path, ("x", "y")), (X, Y))
    assert opened == ["x.npy", "y.npy"]
    reverse_stored_values(path)
    os.utime(path, (1, 1))
    for _ in range(2):
        with pytest.raises(cf.DataError, match="CRC"):
            cf.open_npy(path, "x")


@needs("aiohttp")
def test_a_remote_stored_member_is_checked_or_warned_of(tmp_path, monkeypatch):
    with serving(Web, tmp_path / "site") as server:
        np.savez(server.folder / "a.npz", x=X)
        reverse_stored_values(server.folder / "a.npz")
        with pytest.raises(cf.DataError, match="CRC"):
            cf.open_npy(url := f"{server.url}/a.npz")
        monkeypatch.setattr(checksums, "_MAX_REMOTE_BYTES", X.nbytes - 1)
        with pytest.warns(cf.DataWarning, match="are not checked.*download=True"):
            cf.open_npy(url)
        with pytest.raises(cf.DataError, match="CRC"):
            cf.open_npy(url, remote=cf.Remote(download=True))


def test_appended_arrays_and_pickles_are_refused(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, X)
        np.save(file, X)
    with pytest.raises(cf.DataError, match=r"176 bytes after its array.*np\.save again"):
        cf.open_npy(tmp_path / "a.npy", skip_damaged=True)
    np.savez(tmp_path / "b.npz", x=X, notes=np.array([{}, None]))
    with pytest.raises(cf.DataError, match=r"'notes' in .* pickled"):
        cf.open_npy(tmp_path / "b.npz", "notes")
    assert_same(everything(tmp_path / "b.npz", "x"), X)


def test_keys_of_archives(tmp_path):
    np.savez(tmp_path / "one.npz", X)
    assert_same(everything(tmp_path / "one.npz"), X)
    members = {"run/2/x": X, "run/10/x": X + 1, "run/2/y": Y, "run/10/y": Y, "rate": 0.5}
    np.savez_compressed(path := tmp_path / "many.npz", **members)
    with pytest.raises(cf.DataError, match="has 5 arrays: 'run/2/x'"):
        cf.open_npy(path)
    expected = np.concatenate([X, X + 1]), np.tile(Y, 2), np.full(12, 0.5)
    assert_same(everything(path, ("run/*/x", "run/*/y", "rate")), expected)


def test_only_members_are_joined_that_have_one_name(tmp_path):
    np.savez(tmp_path / "1.npz", inputs=X)
    np.savez(tmp_path / "2.npz", targets=X)
    with pytest.raises(cf.DataError, match=r"'inputs' in .* 'targets' in "):
        cf.open_npy(tmp_path)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_archives_from_other_programs(tmp_path, method):
    save(tmp_path, {"x": X})
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        archive.write(tmp_path / "x.npy", "data/x.npy")
        archive.writestr("__MACOSX/data/._x.npy", "")
        archive.writestr("README", "")
    assert_same(everything(tmp_path / "a.zip"), X)
    assert_same(everything(tmp_path / "a.zip", "data/x"), X)


def test_a_compressed_member_must_fit_the_cache_unless_it_is_one_sample(tmp_path):
    np.savez_compressed(path := tmp_path / "a.npz", x=X)
    with pytest.raises(cf.DataError, match=r"np\.savez.*cache_bytes=96"):
        cf.open_npy(path, limits=cf.Limits(cache_bytes=95))
    assert_same(everything(path, limits=cf.Limits(cache_bytes=96)), X)
    assert_same(everything(path, axis=None, limits=cf.Limits(cache_bytes=0)), X[None])
    with pytest.raises(cf.DataError, match="item_bytes"):
        cf.open_npy(path, axis=None, select={0: 0}, limits=cf.Limits(item_bytes=40))


def test_a_folder_is_joined_in_natural_order_whatever_the_storage(tmp_path):
    save(tmp_path, {"10": np.asfortranarray(X + 2), "9": (X + 1).astype(">i4"), "0": X[:0]})
    np.savez_compressed(tmp_path / "1.npz", X)
    assert_same(everything(tmp_path), np.concatenate([X, X + 1, X + 2], dtype="i4"))
    origin = cf.open_npy(tmp_path, ("/", cf.Origin()))[7][1]
    assert (origin["file"], origin["frame"]) == (bytes(tmp_path / "9.npy"), 1)


def test_keys_name_the_files_of_each_folder(tmp_path):
    save(tmp_path, {"a/x": X, "a/y": Y, "a/unused": [1], "b/x": X[:2], "b/y": Y[:2]})
    np.savez(tmp_path / "c.npz", x=X, y=Y)
    expected = tuple(np.concatenate([each, each[:2], each]) for each in (X, Y))
    assert_same(everything(tmp_path, ("x", "y")), expected)
    assert_same(everything([tmp_path / "a/y.npy", tmp_path / "a/x.npy"], ("x", "y")), (X, Y))
    (tmp_path / "b/y.npy").unlink()
    with pytest.raises(cf.DataError, match="b/' has no dataset 'y'"):
        cf.open_npy(tmp_path, ("x", "y"))
    with pytest.raises(cf.DataError, match=r"no 'y' beside .*b/x\.npy"):
        cf.open_npy(tmp_path, "y")


def test_wildcards_pair_files(tmp_path):
    names = ["2", "10", "11"]
    save(tmp_path, {f"images/{name}": X + int(name) for name in names} | {"mean": Y})
    save(tmp_path, {f"masks/{name}_seg": Y + int(name) for name in names})
    key = "images/*", "masks/*_seg", "mean"
    expected = [np.stack([each + int(name) for name in names]) for each in (X, Y)]
    assert_same(everything(tmp_path, key, axis=None), (*expected, np.stack([Y] * 3)))
    paths = cf.open_npy(tmp_path, key[::-1], axis=None).paths
    assert list(paths) == [f"{tmp_path}/masks/{name}_seg.npy" for name in names]
    os.truncate(tmp_path / "masks/10_seg.npy", 130)
    with pytest.warns(cf.DataWarning, match="Skipped 1 damaged"):
        left = everything(tmp_path, key, axis=None, skip_damaged="files")
    assert_same(left[0], expected[0][[0, 2]])
    (tmp_path / "masks/10_seg.npy").unlink()
    with pytest.raises(cf.DataError, match=r"no match for 'masks/\*_seg' with '10'"):
        cf.open_npy(tmp_path, key, axis=None)


@pytest.mark.parametrize(
    "names", [("X_train", "y_train"), ("images/1", "labels/1"), ("trainImages", "trainMasks")]
)
def test_inputs_and_targets_are_not_joined_by_mistake(tmp_path, names):
    save(tmp_path, dict.fromkeys(names[:1], X) | {names[1]: X + 1})
    with pytest.raises(cf.DataError, match="named like inputs and their targets") as raised:
        cf.open_npy(tmp_path)
    assert str(names) in str(raised.value)
    assert_same(everything(tmp_path, names), (X, X + 1))
    listed = tuple(tmp_path / f"{name}.npy" for name in names)
    with pytest.raises(cf.DataError, match=r"pass the key '\*'"):
        cf.open_npy(listed)
    assert len(cf.open_npy(listed, "*")) == 12


@pytest.mark.parametrize(
    "names", ["u v", "train val", "t2m_1 u10_1", "lr/1 hr/1", "a b d", "pressure velocity"]
)
def test_files_of_unlike_names_are_joined_with_a_warning(tmp_path, names):
    save(tmp_path, dict.fromkeys(names.split(), X))
    with pytest.warns(cf.DataWarning, match="differ in more than a number"):
        size = len(cf.open_npy(tmp_path))
    assert size == len(cf.open_npy(tmp_path, "*")) == len(X) * len(names.split())
    assert size == len(cf.open_npy(list(tmp_path.rglob("*.npy"))))


@pytest.mark.parametrize(
    "names", ["a b c", "part_a part_b", "2020-01-31 2021-2-1", "run1/u run2/u", "ab12cdef 9f00e3aa"]
)
def test_parts_are_joined_without_a_warning(tmp_path, names):
    assert len(cf.open_npy(save(tmp_path, dict.fromkeys(names.split(), X)))) in (12, 18)


def test_whole_files_may_have_any_names_but_for_several_series(tmp_path):
    assert len(cf.open_npy(save(tmp_path, {"lr_1": X, "hr_1": X}), axis=None)) == 2
    with pytest.warns(cf.DataWarning, match="hr_1.*lr_1"):
        cf.open_npy(save(tmp_path, {"lr_2": X, "hr_2": X}), axis=None)


def test_archives_that_may_differ_in_meaning(tmp_path):
    np.savez(save(tmp_path, {"x": X}) / "x.npz", X)
    with pytest.warns(cf.DataWarning, match="x.npz"):
        cf.open_npy(tmp_path)
    np.savez(tmp_path / "y.npz", X)
    with pytest.raises(cf.DataError, match="open them apart"):
        cf.open_npy(tmp_path / "*.npz")
    with pytest.raises(TypeError, match="a dict of its files as key"):
        cf.open_npy({"x": tmp_path / "x.npy"})


def test_an_archive_of_nothing(tmp_path):
    np.savez(tmp_path / "a.npz")
    with pytest.raises(cf.DataError, match="holds no arrays"):
        cf.open_npy(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause", "raw"),
    [
        ("a.npy", pickle.dumps(X), "a pickle", None),
        ("a.npy.gz", gzip.compress(b""), "compressed", None),
        ("a.bin.gz", gzip.compress(b""), "compressed", TOKENS),
        ("a.bin", b"version https://git-lfs.github.com/spec/v1", "a Git LFS pointer", TOKENS),
        ("a.bin", b"<!DOCTYPE html>\n", "a web page", TOKENS),
    ],
    ids=range(5),
)
def test_other_formats_are_named(tmp_path, name, content, cause, raw):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(cf.DataError, match=f"is {cause}"):
        cf.open_npy(tmp_path / name, raw=raw)


def test_tokens_may_begin_as_gzip_does(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"\x1f\x8b\x08\0")
    assert everything(tmp_path, raw=TOKENS).tolist() == [0x8B1F, 8]


def test_groups_and_joined_series(tmp_path):
    save(tmp_path, {"1/a": Y, "1/b": Y + 10, "2/a": Y + 6, "2/b": Y + 16})
    assert_same(everything(tmp_path, "*", groups=["b"]), np.arange(10, 22))
    windows = everything(tmp_path, "*", frames=4, join=True)
    assert_same(windows, np.r_[0:12, 10:22].reshape(6, 4))
    assert_same(everything(tmp_path / "*/a.npy", frames=4, join=True), windows[:3])
    days = np.arange(12).astype("M8[D]")
    save(tmp_path, {"1/time": days[6:], "2/time": days[:6].astype("M8[s]")})
    assert_same(everything(tmp_path, "a", frames=12, join="time")[0], np.r_[6:12, 0:6])
    np.savez(tmp_path / "all.npz", a=Y, b=Y + 10, train=["b"])
    assert_same(everything(tmp_path / "all.npz", "?", groups="train"), Y + 10)


def test_times_are_compared_by_their_units(tmp_path):
    save(tmp_path, {"1": np.array([1, "NaT"], "M8[D]"), "2": np.array([48], "M8[h]")})
    with pytest.warns(cf.DataWarning, match="counts time in other units"):
        cf.open_npy(tmp_path)
    assert_same(everything(tmp_path, conventions=True), np.array([1, np.nan, 2]))
    with pytest.warns(cf.DataWarning, match="stand for missing"):
        cf.open_npy(tmp_path / "1.npy").read([1])


@pytest.mark.parametrize("key", [None, "x"])
def test_changes_are_noticed(tmp_path, key):
    values = np.asfortranarray(counting(5000, 40))  # It is read through the cache.
    source = cf.open_npy(save(tmp_path, {"x": values}), key)
    assert source[0][0] == 0
    np.load(tmp_path / "x.npy", "r+")[0, 0] = 9
    os.utime(tmp_path / "x.npy", (0, 0))
    assert source[0][0] == 9
    save(tmp_path, {"x": values[:3]})
    with pytest.raises(cf.DataError, match="has changed"):
        source[0]


def test_headerless_files(tmp_path):
    X.tofile(path := tmp_path / "a.bin")
    assert_same(everything(tmp_path, raw=cf.RawArray("int16", (4,))), X)
    with pytest.raises(cf.DataError, match="8 bytes left over after 4 frames"):
        cf.open_npy(path, raw=cf.RawArray("int16", (5,)))
    with pytest.raises(cf.DataError, match="pass raw=RawArray"):
        cf.open_npy(path)
    with pytest.raises(cf.DataError, match="Leave out raw"):
        cf.open_npy(save(tmp_path, {"b": X}) / "b.npy", raw=TOKENS)
    with pytest.raises(ValueError, match="without None"):
        cf.open_npy(path, raw=cf.RawArray("int16", (None, 4)))
    with pytest.raises(TypeError, match="RawArray"):
        cf.open_npy(path, raw="uint16")


@needs("aiohttp")
def test_urls(tmp_path):
    with serving(Web, tmp_path / "site") as server:
        save(server.folder, {"pair/x 1": np.asfortranarray(X), "pair/y": Y})
        np.savez(server.folder / "stored.npz", x=X)
        np.savez_compressed(server.folder / "compressed.npz", x=X)
        for name in ("pair/x%201.npy", "stored.npz", "compressed.npz"):
            assert_same(everything(f"{server.url}/{name}"), X)
        assert_same(everything(f"{server.url}/pair/", ("x 1", "y")), (X, Y))
        download = cf.Remote(download=True)
        assert_same(everything(f"{server.url}/pair/", ("x 1", "y"), remote=download), (X, Y))


@needs_samples
def test_public_samples():
    folder = SAMPLES / "numpy"
    assert_same(everything(folder / "features.npy"), np.load(folder / "features.npy"))
    for name, values in np.load(folder / "fortran.npz").items():
        assert_same(everything(folder / "fortran.npz", name), values)
    with pytest.raises(cf.DataError, match="pickled"):
        cf.open_npy(folder / "pickled_objects.npy")
