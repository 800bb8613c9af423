"""The commands on .npy and .npz files."""

import numpy as np
import pytest

from tests.cli.common import flip_byte, opened_by
from tests.support import assert_same, counting

pytestmark = pytest.mark.one_backend


def save(folder, arrays):
    for name, values in arrays.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, values)


@pytest.mark.parametrize("order", "CF")
def test_a_file_is_reported_as_numpy_shows_it(run, order):
    values = counting(5, 6, 7, dtype=">i2")
    np.save("a.npy", np.asarray(values, order=order))
    (key,) = run("inspect", "a.npy", "--json").json["keys"]
    assert (key["key"], key["samples"], key["sample_shape"]) == ("/", 5, [6, 7])
    assert_same(opened_by(run("inspect", "a.npy").out), values.astype("i2"))
    assert_same(opened_by(run("inspect", "a.npy", "--axis=2").out)[3], values[..., 3].astype("i2"))
    assert "5 samples of /: int16 (6, 7)" in run("preview", "a.npy", "-o", "a.png").out
    assert "1 dataset read\nNo damage" in run("verify", "a.npy").out


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_an_archive_pairs_its_training_arrays(run, write):
    x, y = counting(6, 8, 8, dtype="uint8"), np.arange(6)
    write("a.npz", x_train=x, y_train=y, x_test=x[:2], y_test=y[:2], notes=[{}], names=["ö"])
    out = run("inspect", "a.npz").out
    assert_same(opened_by(out), (x, y))
    assert "'notes' in" in out
    assert opened_by(run("inspect", "a.npz", "-k", "names").out).tolist() == ["ö".encode()]
    assert run("inspect", "a.npz", "--json").json["keys"][0]["dtype"] == "bytes"
    assert "labels: y_train" in run("preview", "a.npz", "-o", "a.png").out
    write("b.npz", x, x[:2])
    assert_same(opened_by(run("inspect", "b.npz").out), x)


@pytest.mark.parametrize(
    ("shapes", "keys", "samples"),
    [
        ({"part0": (3, 2), "part1": (4, 2)}, ["/"], 7),
        (dict.fromkeys("abcdefgh", (2, 3)), ["/"], 16),
        (dict.fromkeys("stuvwzpq", (2, 3)), ["*"], 16),
        ({"x": (3, 2), "y": (3,)}, ["x", "y"], 3),
        ({"train": (3, 2), "test": (5, 2)}, ["test", "train"], 3),
        ({"x0": (3, 2), "x1": (4, 2), "y0": (3,), "y1": (4,)}, ["x*", "y*"], 7),
        (
            {f"{a}/{b}": (2, 3) for a in ("images", "masks") for b in "pq"},
            ["images/*", "masks/*"],
            4,
        ),
        ({f"ep{a}/{b}": (2, 3) for a in "01" for b in "uv"}, ["ep*/u", "ep*/v"], 4),
    ],
)
def test_the_files_of_a_folder_are_joined_or_paired(run, tmp_path, shapes, keys, samples):
    save(tmp_path / "d", {name: counting(*shape) for name, shape in shapes.items()})
    assert [key["key"] for key in run("inspect", "d", "--json").json["keys"]] == keys
    found = opened_by(run("inspect", "d").out)
    assert {len(each) for each in (found if type(found) is tuple else [found])} == {samples}
    assert f"{len(shapes)} datasets read" in run("verify", "d").out


def test_a_key_names_a_file_beside_an_archive(run, tmp_path):
    save(tmp_path / "d", {"images": counting(3, 5, 5), "labels": np.arange(3)})
    np.savez("d/statistics.npz", mean=[1])
    assert_same(opened_by(run("inspect", "d").out), (counting(3, 5, 5), np.arange(3)))
    assert "labels: labels" in run("preview", "d", "-o", "a.png").out
    assert "1 dataset read" in run("verify", "d", "-k", "labels").out


def test_verify_lists_each_damaged_file(run, tmp_path):
    save(tmp_path, {f"{number}": counting(50) for number in range(2)})
    (tmp_path / "1.npy").write_bytes((tmp_path / "1.npy").read_bytes()[:-1])
    for name, write in {"2.npz": np.savez, "3.npz": np.savez_compressed}.items():
        write(name, x=counting(5000))
        flip_byte(tmp_path / name, 3000)
    out = run("verify", ".", status=1).out
    assert [line for line in out.splitlines() if line[1:4] == ".np"] == ["1.npy", "2.npz", "3.npz"]
    assert "is truncated" in out
    assert "CRC" in out
