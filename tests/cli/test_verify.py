import h5py
import numpy as np
import pytest

from crossfeed.cli.arrays import reading
from tests.cli.common import damage_chunk, flip_byte, write_examples
from tests.support import aged, counting, write_h5

pytestmark = pytest.mark.one_backend


def listed(result):
    """The files that the report names as headings."""
    return [line for line in result.out.splitlines()[1:-1] if line and not line.startswith(" ")]


@pytest.mark.parametrize(
    "storage",
    [{"compression": "gzip"}, {"fletcher32": True}, {"compression": "gzip", "scaleoffset": 0}],
    ids=["gzip", "fletcher32", "through h5py"],
)
def test_every_damaged_hdf5_file_is_listed(run, tmp_path, monkeypatch, storage):
    monkeypatch.setattr(reading, "PIECE_BYTES", 100)
    datasets = {"x": counting(9, 50, dtype="int32"), "deep/y": counting(9, 50, dtype="int32")}
    paths = [write_h5(tmp_path / f"{n}.h5", datasets, chunks=(2, 30), **storage) for n in range(5)]
    assert run("verify", ".").out.endswith("10 datasets read\nNo damage found.\n")
    damage_chunk(paths[1], "x", 0)
    damage_chunk(paths[2], "deep/y", 9)  # The last, which is partial on both axes.
    paths[4].write_bytes(paths[4].read_bytes()[:-100])
    result = run("verify", ".", status=1)
    assert listed(result) == ["1.h5", "2.h5", "4.h5"]
    assert result.out.endswith("3 of 5 files.\n")
    assert listed(run("verify", ".", "--key", "x", status=1)) == ["1.h5", "4.h5"]


def test_it_says_when_no_checksum_could_have_shown_damage(run, tmp_path):
    write_h5(tmp_path / "a.h5", {"x": [1, 2], "text": ["a"], "scalar": 1, "none": h5py.Empty("f")})
    assert "No checksum covers them" in run("verify", "a.h5").out


def test_missing_parts_are_damage_though_h5py_fills_them(run, tmp_path):
    source = write_h5(tmp_path / "part.bin", {"x": counting(4)})
    layout = h5py.VirtualLayout((4,), "float32")
    layout[:] = h5py.VirtualSource("part.bin", "x", (4,))
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["x"] = h5py.ExternalLink("part.bin", "x")
    run("verify", ".")
    source.unlink()
    assert listed(run("verify", ".", status=1)) == ["link.h5", "virtual.h5"]


def test_of_a_huge_dataset_only_the_written_part_is_read(run, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        huge = file.create_dataset("x", (10**12, 1000), "f4", chunks=(1, 1000), compression="gzip")
        huge[10**11] = np.arange(1000)
        file.create_dataset("unwritten", (10**12,), "f4")
    run("verify", "a.h5")
    damage_chunk(tmp_path / "a.h5", "x", 0)
    assert "(100000000000, 0)" in run("verify", "a.h5", status=1).out


def test_every_damaged_tfrecord_is_listed_whatever_the_index_says(run, tmp_path):
    examples = [{"n": [n], "text": [b"x" * 50]} for n in range(10)]
    paths = [aged(write_examples(tmp_path / f"{n}.tfrecord", examples)) for n in range(3)]
    packed = write_examples(tmp_path / "3.tfrecord.gz", examples, "GZIP")
    run("inspect", ".")
    assert "40 sound records" in run("verify", ".").out
    frame = paths[1].stat().st_size // 10
    flip_byte(paths[1], 3 * frame + 20)
    flip_byte(paths[1], 5 * frame + 20)
    packed.write_bytes(packed.read_bytes()[:-12])
    result = run("verify", ".", status=1)
    assert listed(result) == ["1.tfrecord", "3.tfrecord.gz"]
    assert "Lost: 2 records. Still readable: 8 records." in result.out
    assert f"Record 5 at offset {5 * frame}: its data does not match its checksum." in result.out


def test_no_file_is_passed_over_in_silence(run, tmp_path):
    write_h5(tmp_path / "a.h5", {"x": [1]})
    other = write_h5(tmp_path / "b.loom", {"x": [2]})
    assert "2 datasets read\nNo damage found." in run("verify", ".").out
    assert "b.loom" in run("inspect", ".").err
    other.rename(tmp_path / "b.h5.gz")
    report = run("verify", ".", status=1).out
    assert "b.h5.gz" in report
    assert "No damage found" not in report


@pytest.mark.one_backend
def test_verify_fails_for_a_missing_shard(run, tmp_path):
    write_h5(tmp_path / "src/a-00000-of-00002.h5", {"x": [0]})
    assert "a-00001-of-00002.h5" in run("verify", "src", status=1).out
