"""Keys, patterns, windows, per-file values, and samples of several shapes."""

import collections
import shutil
import warnings

import h5py
import hdf5plugin
import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from tests.support import assert_same, batches, counting, joined, load_all, write_h5

LENGTHS = {"demo_2": 5, "demo_10": 4, "demo_1": 7}
NATURAL = ["demo_1", "demo_2", "demo_10"]


def states(name):
    return counting(LENGTHS[name], 2, start=100 * int(name[5:]))


@pytest.fixture
def episodes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs["robot"] = "arm"
        file["gain"] = [1.5, 2.5]
        for name, length in LENGTHS.items():
            group = file.create_group(f"data/{name}")
            group["states"], group["actions"] = states(name), -states(name)[:, 0]
            group.attrs["length"] = length
    return tmp_path / "a.h5"


def test_elements_are_structured_like_the_key(tmp_path):
    x, y = counting(9, 2), counting(9, dtype="i4")
    write_h5(tmp_path / "a.h5", {"x": x, "g/y": y})
    Pair = collections.namedtuple("Pair", "image label")
    found = load_all(tmp_path, {"z": Pair("x", "/g/y"), "a": ["g/y", "x"]})
    assert_same(found, {"z": Pair(x, y), "a": (y, x)})
    spec = cf.load_hdf5(tmp_path, ("x", "g/y"), batch_size=2).element_spec
    assert spec == (tf.TensorSpec([None, 2], tf.float32), tf.TensorSpec([None], tf.int32))


def test_patterns_pair_groups_in_natural_order(episodes):
    expected = np.concatenate([states(name) for name in NATURAL])
    found = load_all(episodes, {"s": "data/*/states", "a": "data/*/actions"})
    assert_same(found, {"s": expected, "a": -expected[:, 0]})


def test_windows_differ_by_key_and_stay_in_their_group(episodes):
    key = cf.Field("data/*/states", frames=2), cf.Field("data/*/actions", frames=2, offset=2)
    windows = [states(name)[i : i + 4] for name in NATURAL for i in range(LENGTHS[name] - 3)]
    expected = np.stack(windows)
    assert_same(load_all(episodes, key, shift=1), (expected[:, :2], -expected[:, 2:, 0]))


def test_short_groups_are_an_error_unless_skipped(episodes):
    with pytest.raises(cf.DataError, match=r"demo_10/states.*short='skip'"):
        cf.load_hdf5(episodes, "data/*/states", frames=5)
    with pytest.warns(cf.DataWarning, match="Skipped 1 too-short"):
        found = load_all(episodes, "data/*/states", frames=5, short="skip")
    assert_same(found, np.stack([states("demo_1")[:5], states("demo_2")]))


def test_a_frame_offset_and_limit(episodes):
    found = load_all(episodes, "data/*/states", skip_frames=2, max_frames=3)
    assert_same(found, np.concatenate([states(name)[2:5] for name in NATURAL]))


def test_a_group_that_lacks_a_key(episodes):
    with h5py.File(episodes, "a") as file:
        del file["data/demo_2/actions"]
    with pytest.raises(cf.DataError, match=r"no match for 'data/\*/actions' with 'demo_2'"):
        cf.load_hdf5(episodes, ("data/*/states", "data/*/actions"))


def test_a_group_that_lacks_a_key_with_more_wildcards(tmp_path):
    write_h5(tmp_path / "a.h5", {"a/cam0": [1], "a/cam1": [2], "a/y": [3], "b/y": [4]})
    with pytest.raises(cf.DataError, match=r"no match for '\*/cam\*' with 'b'"):
        cf.load_hdf5(tmp_path, ("*/cam*", "*/y"))
    assert_same(load_all(tmp_path, ("a/cam*", "a/y")), (np.array([1, 2]), np.array([3, 3])))


@pytest.mark.parametrize(
    "per_group", [cf.Field("data/*/states", axis=None), cf.Attribute("data/*", "length")]
)
def test_shared_frames_are_never_repeated_for_each_group(episodes, per_group):
    with pytest.raises(cf.DataError, match=r"'gain' in .* once for each match of 'data/\*"):
        cf.load_hdf5(episodes, (per_group, "gain"), shapes="pad")


def test_requests_that_would_be_half_met_are_refused(episodes):
    with pytest.raises(cf.DataError, match="for each level"):
        cf.load_hdf5(episodes, "data/**/states")
    with pytest.raises(ValueError, match=r"max_frames.*select"):
        cf.load_hdf5(episodes, "gain", axis=None, max_frames=1)


def test_an_origin_leads_to_the_first_fields_values(tmp_path):
    write_h5(tmp_path / "target.h5", {"inner": counting(5)})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["a"] = h5py.ExternalLink("target.h5", "inner"), counting(5)
    key = {"x": cf.Field("x", offset=2), "a": "a", "from": cf.Origin()}
    found = load_all(tmp_path / "a.h5", key, shift=1)
    assert found["from"]["frame"].tolist() == found["x"].tolist() == [2, 3, 4]
    assert set(found["from"]["file"]) == {bytes(tmp_path / "target.h5")}
    assert set(found["from"]["dataset"]) == {b"inner"}


def test_values_attributes_and_origins_come_with_each_sample(episodes):
    key = {
        "s": "data/*/states",
        "gain": cf.Field("gain", axis=None),
        "robot": cf.Attribute("/", "robot"),
        "length": cf.Attribute("data/*", "length"),
        "from": cf.Origin(),
    }
    samples = batches(cf.load_hdf5(episodes, key, shuffle=True))
    assert len(samples) == sum(LENGTHS.values())
    for sample in samples:
        name = sample["from"]["dataset"].split(b"/")[1].decode()
        assert_same(sample["s"], states(name)[sample["from"]["frame"]])
        assert sample["from"]["file"] == bytes(episodes)
        assert (sample["robot"], sample["length"]) == (b"arm", LENGTHS[name])
        assert sample["gain"].tolist() == [1.5, 2.5]


def test_whole_datasets_padded_or_ragged(episodes):
    field, expected = cf.Field("data/*/states", axis=None, pad_value=-1), map(states, NATURAL)
    with pytest.raises(cf.DataError, match=r"differ in shape.*shapes='pad'"):
        cf.load_hdf5(episodes, field)
    (ragged,) = cf.load_hdf5(episodes, field, shapes="ragged", batch_size=3)
    (padded,) = cf.load_hdf5(episodes, field, shapes="pad", batch_size=3)
    assert padded.shape == (3, 7, 2)
    for row, values in enumerate(expected):
        assert ragged.to_list()[row] == values.tolist()
        assert_same(padded[row, : len(values)].numpy(), values)
        assert (padded[row, len(values) :].numpy() == -1).all()


def test_a_filter_on_files(tmp_path):
    for number in range(4):
        write_h5(tmp_path / f"{number}.h5", {"x": [number], "keep": number % 2})
    assert load_all(tmp_path, "x", file_filter=lambda file: file["keep"][()]).tolist() == [1, 3]
    with pytest.raises(cf.DataError, match="rejected all 4"):
        cf.load_hdf5(tmp_path, "x", file_filter=lambda file: False)
    with pytest.raises(KeyError, match=r"file_filter for .*0\.h5"):
        cf.load_hdf5(tmp_path, "x", file_filter=lambda file: file.attrs["split"])


@pytest.mark.parametrize("track", ["", "tracks/track_0/"])
def test_files_as_later_zea_releases_write_them(tmp_path, track):
    values = counting(4, 6, 5, dtype="u1")
    blosc = hdf5plugin.Blosc(cname="zstd")
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.attrs["zea_version"], file[f"{track}scan/center_frequency"] = "0.1.8", 5e6
        file.create_dataset(f"{track}data/image/values", data=values, chunks=(1, 6, 5), **blosc)
    found = load_all(tmp_path, ("data/image/values", "scan/center_frequency"))
    assert_same(found, (values, np.full(4, 5e6)))
    assert_same(joined(cf.make_dataloader(tmp_path, 3, shuffle=False)), values[..., None])


def test_no_track_of_a_zea_file_is_passed_over(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.attrs["zea_version"] = "0.1.8"
        file["tracks/track_0/data/raw_data"], file["tracks/track_1/data/raw_data"] = [1], [2]
    with pytest.raises(cf.DataError, match=r"has 2 tracks.*'tracks/\*/'"):
        cf.load_hdf5(tmp_path, "data/raw_data")
    assert load_all(tmp_path, "tracks/*/data/raw_data").tolist() == [1, 2]


@pytest.fixture
def deep_chunks(tmp_path):
    """64 chunks of 16 frames and 64 kB each. Every value of a frame is its number."""
    values = np.broadcast_to(np.arange(1024, dtype="f4")[:, None], (1024, 1024))
    return write_h5(tmp_path / "a.h5", {"x": values}, chunks=(16, 1024), compression="gzip")


@pytest.mark.usefixtures("either_path")
def test_blocks_decode_each_chunk_about_once_with_a_small_cache(tmp_path, decoded):
    """256 chunks of 128 kB, and a cache for an eighth of them."""
    values = np.broadcast_to(np.arange(4096, dtype="f4")[:, None], (4096, 2048))
    path = write_h5(tmp_path / "a.h5", {"x": values}, chunks=(16, 2048), compression="lzf")
    limits = cf.Limits(cache_bytes=2**22, threads=1)
    order = load_all(path, "x", batch_size=32, shuffle="blocks", seed=0, limits=limits)[:, 0]
    assert sorted(order) == list(range(4096))
    assert len(decoded) <= 256 * 1.1
    assert np.mean(np.diff(order // 16) != 0) > 0.5


@pytest.mark.usefixtures("either_path")
def test_a_uniform_shuffle_decodes_each_chunk_once_if_the_cache_holds_them(deep_chunks, decoded):
    load_all(deep_chunks, "x", shuffle=True)
    assert len(decoded) == 64


def test_one_warning_when_reads_far_exceed_the_samples(deep_chunks):
    limits = cf.Limits(cache_bytes=2**19)
    second = shutil.copy(deep_chunks, deep_chunks.with_name("b.h5"))
    with pytest.warns(cf.DataWarning, match=r"chunks of \(16, 1024\).*shuffle='blocks'") as caught:
        load_all([deep_chunks, second], "x", shuffle=True, limits=limits)
    assert len(caught) == 1
    with pytest.warns(cf.DataWarning, match="Rewrite the file"):
        cf.load_hdf5(deep_chunks, "x", select={1: slice(8)})
    with warnings.catch_warnings(action="error"):
        cf.load_hdf5(deep_chunks, "x", limits=limits)
