"""`inspect` counts a master and its parts as the loader does."""

import h5py
import pytest

import crossfeed as cf
from tests.support import counting, write_h5

pytestmark = pytest.mark.one_backend


def write_set(folder, kind, master, own=(), parts_own=()):
    """Two parts with three rows of `x` each, under a master that takes `kind` of them."""
    for n in range(2):
        write_h5(folder / f"part{n}.h5", dict.fromkeys(["x", *parts_own], counting(3, 4)))
    with h5py.File(write_h5(folder / master, dict.fromkeys(own, counting(6))), "a") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink("part0.h5", "x")
            return
        taken = 3 if kind == "virtual" else 2
        layout = h5py.VirtualLayout((2 * taken, 4), "float32")
        for n in range(2):
            source = h5py.VirtualSource(f"part{n}.h5", "x", (3, 4))
            layout[n * taken : (n + 1) * taken] = source[:taken]
        file.create_virtual_dataset("x", layout)


@pytest.mark.parametrize("kind", ["virtual", "some rows", "link"])
@pytest.mark.parametrize("master", ["all.h5", "z.h5"])
@pytest.mark.parametrize(("own", "parts_own"), [("", ""), ("y", ""), ("", "t"), ("y", "t")])
def test_each_sample_counts_once(run, tmp_path, kind, master, own, parts_own):
    write_set(tmp_path / "d", kind, master, own, parts_own)
    for options in ([], ["--key=?"] if not (own or parts_own) else ["--key=x"]):
        report = run("inspect", "d", "--json", *options).json
        (samples,) = (key["samples"] for key in report["keys"] if key["key"] in "x?")
        assert samples == len(cf.open_hdf5("d", "x")) == 6
        assert not [line for line in report["differences"] if "has no x" in line]


def test_the_call_needs_no_filter_and_the_note_names_the_parts(run, tmp_path):
    write_set(tmp_path / "d", "virtual", "all.h5", own="y")
    report = run("inspect", "d", "--json").json
    assert 'load_hdf5("d", ("x", "y"), batch_size=32, shuffle=True, seed=0)' in report["call"]
    assert "other files: d/part0.h5, d/part1.h5." in " ".join(report["notes"])
    assert report["differences"] == []


def test_listed_files_all_count(run, tmp_path):
    write_set(tmp_path, "virtual", "all.h5")
    (key,) = run("inspect", "all.h5", "part0.h5", "--json").json["keys"]
    assert key["samples"] == 9
