"""Values that lie elsewhere: links, external storage and virtual datasets."""

import zlib

import h5py
import numpy as np
import pytest

import crossfeed as cf
from tests.loaders.hdf5.common import read_all
from tests.support import aged, assert_same, batches, counting, load_all, run_python, write_h5

VALUES = counting(6, 4)


def write_virtual(folder, parts=3):
    layout = h5py.VirtualLayout((2 * parts + 1, 4), "f4")
    for part in range(parts):
        write_h5(folder / f"part{part}.dat", {"d": counting(2, 4, start=8 * part)})
        layout[2 * part : 2 * part + 2] = h5py.VirtualSource(f"part{part}.dat", "d", (2, 4))
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    return aged(folder / "all.h5")


def write_links(folder):
    write_h5(folder / "target.dat", {"g/d": VALUES}, compression="gzip")
    with h5py.File(folder / "a.h5", "w") as file:
        file["own"] = -VALUES
        file["soft"] = h5py.SoftLink("/own")
        file["far"] = h5py.ExternalLink("target.dat", "g/d")
        file["group"] = h5py.ExternalLink("target.dat", "g")
        file["dangling"] = h5py.SoftLink("/nothing")
    return aged(folder / "a.h5")


def test_soft_and_external_links(tmp_path):
    path = write_links(tmp_path)
    assert_same(load_all(path, ("soft", "far", "group/d")), (-VALUES, VALUES, VALUES))
    with pytest.raises(cf.DataError, match=r"'dangling' .* is a link to b?'/nothing'"):
        cf.load_hdf5(path, "dangling")


def test_the_target_of_a_link_is_watched_too(tmp_path):
    path = write_links(tmp_path)
    dataset = cf.load_hdf5(path, "far")
    write_h5(tmp_path / "target.dat", {"pad": np.ones(99), "g/d": 2 * VALUES})
    with pytest.raises(cf.DataError, match=r"target\.dat' has changed"):
        batches(dataset)
    assert_same(load_all(path, "far"), 2 * VALUES)
    (tmp_path / "target.dat").unlink()
    with pytest.raises(cf.DataError, match=r"target\.dat.*cannot be opened"):
        cf.load_hdf5(path, "far")


def test_an_attribute_behind_a_link_is_never_stale(tmp_path):
    write_h5(tmp_path / "v1.dat", {"d": VALUES})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["own"] = VALUES
        file["far"] = h5py.ExternalLink("v1.dat", "/")
    aged(tmp_path / "a.h5")
    for gain in (1, 2):
        with h5py.File(tmp_path / "v1.dat", "a") as file:
            file.attrs["gain"] = gain
        _, found = load_all(tmp_path, ("own", cf.Attribute("far", "gain")))
        assert found.tolist() == [gain] * 6


def test_external_storage(tmp_path):
    (tmp_path / "1.raw").write_bytes(b"head" + VALUES[:2].tobytes())
    (tmp_path / "2.raw").write_bytes(VALUES[2:].tobytes())
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (6, 4), "f4", external=[("1.raw", 4, 32), ("2.raw", 0, 64)])
    dataset = cf.load_hdf5(tmp_path, "x", batch_size=6)
    assert_same(batches(dataset), [VALUES])
    (tmp_path / "2.raw").write_bytes(bytes(10))  # h5py would read zeros for the rest.
    for attempt in (lambda: batches(dataset), lambda: cf.load_hdf5(tmp_path, "x")):
        with pytest.raises(cf.DataError, match=r"'2\.raw', which is missing or too short"):
            attempt()


def test_a_virtual_dataset(tmp_path):
    path = write_virtual(tmp_path)
    with h5py.File(path) as file:
        expected = file["x"][()]
    assert_same(expected[:6], VALUES)
    assert_same(read_all(path, "x"), expected)
    assert_same(read_all(path, "x", axis=1), expected.T)


@pytest.mark.parametrize("fault", ["removed", "no dataset", "not hdf5", "too small"])
def test_a_lost_virtual_source_is_named(tmp_path, fault):
    path = write_virtual(tmp_path)
    dataset = cf.load_hdf5(path, "x")
    (tmp_path / "part1.dat").unlink()
    if fault == "no dataset":
        write_h5(tmp_path / "part1.dat", {"other": [1]})
    elif fault == "too small":
        write_h5(tmp_path / "part1.dat", {"d": counting(1, 4)})
    elif fault == "not hdf5":
        (tmp_path / "part1.dat").write_text("text")
    for attempt in (lambda: batches(dataset), lambda: cf.load_hdf5(path, "x")):
        with pytest.raises(cf.DataError, match=r"its source 'd' in 'part1\.dat' cannot be read"):
            attempt()


@pytest.mark.one_backend
def test_virtual_sources_when_descriptors_run_out(tmp_path):
    """h5py gives fill values for the sources that it cannot open."""
    code = """
        import contextlib, os, resource, sys, numpy as np, crossfeed as cf
        from crossfeed.loaders.arrays.opening import open_reader
        from crossfeed.loaders.hdf5.source import Hdf5Files
        from crossfeed.loaders.arrays.keys import Keys
        from crossfeed.loaders.arrays.cutting.windows import Windows

        def attempt(reader):
            try:
                (values,) = reader.read(np.arange(reader.size))
                print(values.ravel()[:320].tolist() == list(range(320)))
            except cf.DataError as error:
                print(error)

        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        for axis in (0, None):
            keys, windows = Keys("x", {"axis": axis}), Windows(span=1, step=1)
            attempt(reader := open_reader(Hdf5Files(sys.argv[1]), keys, windows, cf.Limits()))
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        while taken:
            os.close(taken.pop())
            attempt(reader)
    """
    by_frame, whole, *scarce = run_python(code, write_virtual(tmp_path, 40)).stdout.splitlines()
    assert by_frame == whole == scarce[-1] == "True"
    refusals = [line for line in scarce if line != "True"]
    assert len(refusals) > 5
    assert all("its source 'd' in 'part" in line and "ulimit -n" in line for line in refusals)


def test_virtual_sources_side_by_side(tmp_path):
    """Each frame draws on more sources than are kept open at once."""
    values, layout = counting(3, 5, 40), h5py.VirtualLayout((3, 5, 40), "f4")
    for column in range(40):
        write_h5(tmp_path / f"{column}.dat", {"d": values[..., column]})
        layout[..., column] = h5py.VirtualSource(f"{column}.dat", "d", (3, 5))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert_same(read_all(tmp_path, "x"), values)
    assert_same(read_all(tmp_path, "x", select={2: [39, 0, 20]}), values[..., [39, 0, 20]])


def test_the_chunks_of_virtual_sources_are_checked_too(tmp_path):
    source = write_h5(tmp_path / "s.dat", {"d": VALUES}, chunks=(1, 4), compression="gzip")
    with h5py.File(source, "r+") as file:
        file["d"].id.write_direct_chunk((4, 0), zlib.compress(bytes(3)))
    layout = h5py.VirtualLayout((5, 1, 4), "f4")
    layout[1:5, 0] = h5py.VirtualSource("s.dat", "d", (6, 4))[2:6]
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert_same(load_all(tmp_path, "x", skip_frames=1, max_frames=2)[:, 0], VALUES[2:4])
    assert_same(load_all(tmp_path, "x", skip_frames=4)[:, 0], VALUES[5:])
    with pytest.raises(cf.DataError, match=r"chunk at \(4, 0\) of 'd' in 's\.dat', a source of"):
        load_all(tmp_path, "x", missing_chunks="fill")
    with pytest.raises(cf.DataError, match=r"A source of 'x' .* has chunks of 16 bytes"):
        cf.load_hdf5(tmp_path, "x", select={2: 0}, skip_frames=1, limits=cf.Limits(item_bytes=15))


@pytest.mark.parametrize("fault", ["needs HDF5 filter 40123", "keeps 4 bytes in"])
def test_a_virtual_source_that_cannot_give_its_values(tmp_path, fault):
    (tmp_path / "short.raw").write_bytes(b"ab")
    with h5py.File(tmp_path / "s.dat", "w") as file:
        if "filter" in fault:
            options = {"chunks": (4,), "compression": 40123, "allow_unknown_filter": True}
            file.create_dataset("d", (4,), "u1", **options).id.write_direct_chunk((0,), b"abcd")
        else:
            file.create_dataset("d", (4,), "u1", external=[(tmp_path / "short.raw", 0, 4)])
    layout = h5py.VirtualLayout((4,), "u1")
    layout[:] = h5py.VirtualSource("s.dat", "d", (4,))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(cf.DataError, match=rf"'d' in 's\.dat', a source of 'x' .*{fault}"):
        cf.load_hdf5(tmp_path, "x")


def test_numbered_and_interleaved_virtual_sources(tmp_path):
    write_virtual(tmp_path)
    with h5py.File(tmp_path / "more.h5", "w") as file:
        space = h5py.h5s.create_simple((0, 4), (h5py.h5s.UNLIMITED, 4))
        space.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (2, 1), (2, 4))
        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation.set_virtual(space, b"part%b.dat", b"d", h5py.h5s.create_simple((2, 4)))
        h5py.h5d.create(file.id, b"numbered", h5py.h5t.NATIVE_FLOAT, space, creation)
        layout = h5py.VirtualLayout((6, 4), "f4")
        for part in range(3):
            layout[part::3] = h5py.VirtualSource(f"part{part}.dat", "d", (2, 4))
        file.create_virtual_dataset("interleaved", layout)
    found = load_all(tmp_path / "more.h5", ("numbered", "interleaved"))
    assert_same(found, (VALUES, VALUES[[0, 2, 4, 1, 3, 5]]))
