"""Patches on a grid and at random, against NumPy's padding and slicing."""

import itertools
import os
import pickle

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.cutting import foreground
from tests.loaders.arrays.cutting import common
from tests.loaders.arrays.cutting.common import assert_statistics, everything
from tests.support import KERAS_BACKEND, assert_same, batches, counting, write_h5

one_backend = pytest.mark.one_backend
WHERE = cf.Origin(position=True)


def pairs(values):
    return st.tuples(values, values)


def starts_of(length, size, stride):
    return sorted({*range(0, max(length - size, 0), stride), max(length - size, 0)})


def padded(volume, size, halo, edges):
    """Returns a volume that is padded along its last two axes, and how much came in front."""
    before, after = common.sides_of(edges)
    missing, same = (
        np.maximum(np.subtract(size, volume.shape[-2:]), 0),
        [(0, 0)] * (volume.ndim - 2),
    )
    widths = same + [(0, n) if after else (n, 0) for n in missing]
    mode = {"mode": "edge"} if (after or before) == "repeat" else {"constant_values": -7}
    volume = np.pad(np.pad(volume, widths, **mode), same + [(n, n) for n in halo], "reflect")
    return volume, missing * (not after)


@one_backend
@settings(max_examples=150)
@given(
    shapes=st.lists(pairs(st.integers(1, 8)), min_size=1, max_size=3),
    size=pairs(st.integers(1, 4)),
    stride=pairs(st.integers(1, 4)),
    halo=st.just((0, 0)) | pairs(st.integers(0, 5)),
    count=st.none() | st.integers(1, 4),
    edges=common.EDGES,
    layout=st.sampled_from(["first", "last", "stack", "selected", "frames"]),
    dtype=st.sampled_from([None, "float32"]),
    storage=common.STORAGE,
)
def test_patches_equal_numpy_slices(
    shapes, size, stride, halo, count, edges, layout, dtype, storage
):
    images = [counting(2, *shape, dtype="int16", start=500 * n) for n, shape in enumerate(shapes)]
    store, options, extra = {
        "first": (lambda x: x, {"axis": None}, 0),
        "last": (lambda x: np.moveaxis(x, 0, -1), {"axis": None}, 0),
        "stack": (lambda x: x[None], {}, 1),
        "selected": (lambda x: np.stack([-x, x]), {"axis": None, "select": {0: 1}}, 1),
        "frames": (lambda x: x, {"frames": 2, "stack_axis": -1}, 0),
    }[layout]
    if layout == "frames":  # The same edges would add windows in time.
        edges = None
    stride = tuple(map(min, stride, size))
    grid = {"count": count, "foreground": ("label", 0.5)} if count else {"stride": stride}
    patches = cf.Patches(size, halo=halo, axes=(0, 1) if layout == "last" else None, **grid)
    files = [{"image": store(x), "label": x[0] % 3, "grade": n} for n, x in enumerate(images)]
    label = cf.Field("label", axis=None, pad_value=-7)
    image = cf.Field("image", **options, dtype=dtype, pad_value=-7)
    key = image, label, cf.Field("grade", axis=None), WHERE
    fits = [any(common.sides_of(edges)) or min(np.subtract(s, size)) >= 0 for s in shapes]

    with common.stored(files, storage) as opened:
        if not any(fits):
            with pytest.raises(cf.DataError, match=r"no samples.*edges="):
                opened(key, patches=patches, edges=edges, short="skip")
            return
        source = opened(key, patches=patches, edges=edges, short="skip")
        found, labels, numbers, origin = everything(source)
        corners = origin["position"][:, :2] if layout == "last" else origin["position"][:, -2:]
        assert sorted(set(numbers)) == np.flatnonzero(fits).tolist()
        is_last = layout in ("last", "frames")
        for number in set(numbers):
            rows, shape = np.flatnonzero(numbers == number), shapes[number]
            assert (origin["shape"][rows] == files[number]["image"].shape).all()
            assert (origin["position"][rows, :extra] == (layout == "selected")).all()
            volume, front = padded(images[number], size, halo, edges)
            mask, _ = padded(files[number]["label"], size, halo, edges)
            starts = corners[rows] + front
            if count:
                assert len(rows) == count
                assert ((starts >= 0) & (starts <= np.maximum(np.subtract(shape, size), 0))).all()
            else:
                expected = itertools.product(*map(starts_of, shape, size, stride))
                assert starts.tolist() == list(map(list, expected))
            for row, start in zip(rows, starts, strict=True):
                box = tuple(map(slice, start, start + size + 2 * np.array(halo)))
                patch = np.moveaxis(found[row], -1, 0) if is_last else found[row]
                assert_same(patch, volume[:, *box].astype(dtype or "int16"))
                assert_same(labels[row], mask[box])
        if not count:
            common.assert_statistics(source.statistics(0), itertools.compress(images, fits))
        mean = counting(*found.shape[1:])
        assert_same(
            everything(source.standardize((mean, 2)))[0], (found.astype("float32") - mean) / 2
        )


@one_backend
def test_the_last_patch_is_flush_with_the_edge(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.arange(100)})
    source = cf.open_hdf5(path, "x", patches=cf.Patches(64, stride=32))
    assert everything(source)[:, 0].tolist() == [0, 32, 36]


@one_backend
def test_a_patch_over_the_first_axis_makes_each_dataset_a_volume(tmp_path):
    datasets = {"image": counting(2, 4, 5, 6), "label": counting(4, 5, 6), "affine": np.eye(4)}
    path = write_h5(tmp_path / "a.h5", datasets)
    source = cf.open_hdf5(path, tuple(datasets), patches=cf.Patches((4, 5, 3)))
    assert_same(source[1], (datasets["image"][..., 3:], datasets["label"][..., 3:], np.eye(4)))


@one_backend
def test_patches_of_padded_and_joined_windows(tmp_path, either_path):
    video, actions = counting(5, 4, 6), counting(5, 3)
    for n, rows in enumerate((slice(2), slice(2, 5))):
        write_h5(tmp_path / f"{n}.h5", {"video": video[rows], "actions": actions[rows]})
    options = {"frames": 3, "join": True, "edges": "fill", "patches": cf.Patches((4, 3))}
    source = cf.open_hdf5(tmp_path, ("video", "actions"), **options)
    video, actions = (np.concatenate([each, 0 * each]) for each in (video, actions))
    expected = [
        (video[t : t + 3, :, x : x + 3], actions[t : t + 3]) for t in range(5) for x in (0, 3)
    ]
    assert_same(list(source), expected)
    common.assert_statistics(source.statistics(), video[:5])


@one_backend
def test_only_the_chunks_of_a_patch_are_decoded(tmp_path, either_path, decoded):
    datasets = {"x": counting(8, 8, 8), "time": counting(4, 8, 8, 8)}
    for name, values in datasets.items():
        chunks = (4,) * values.ndim
        path = write_h5(tmp_path / f"{name}.h5", {name: values}, chunks=chunks, compression="gzip")
        decoded.clear()
        patch = cf.open_hdf5(path, name, patches=cf.Patches((4, 4, 4)))[1]
        assert_same(patch, values.reshape(-1, 8, 8, 8)[0, :4, :4, 4:])
        assert len(decoded) == 1


@one_backend
def test_overlapping_patches_decode_each_chunk_once_until_it_changes(
    tmp_path, either_path, decoded
):
    values = counting(9, 9, dtype=">i2")
    path = write_h5(tmp_path / "a.h5", {"x": values}, chunks=(4, 4), compression="gzip")
    source = cf.open_hdf5(path, "x", patches=cf.Patches((3, 3), stride=1))
    expected = np.lib.stride_tricks.sliding_window_view(values, (3, 3)).reshape(-1, 3, 3)
    assert_same(np.stack(list(source)), expected.astype("int16"))
    assert len(decoded) == 9
    with h5py.File(path, "a") as file:
        file["x"][0, 0] = 77
    assert source[0][0, 0] == 77


@pytest.fixture
def scans(tmp_path):
    """The first has two voxels of foreground, one of them in a corner. The second has none."""
    labels = np.zeros((2, 20, 30), "uint8")
    labels[0, 10, 12] = labels[0, 19, 0] = 3
    for n, label in enumerate(labels):
        write_h5(tmp_path / f"{n}.h5", {"image": counting(20, 30, start=600 * n), "label": label})
    return tmp_path


@one_backend
def test_the_foreground_gets_its_share_of_the_patches(scans):
    patches = cf.Patches((5, 4), count=4000, foreground=("label", 0.3))
    _, origin = everything(cf.open_hdf5(scans, ("image", WHERE), axis=None, patches=patches))
    marked, empty = (
        np.bincount(np.ravel_multi_index(each.T, (16, 27)), minlength=16 * 27).reshape(16, 27)
        for each in np.split(origin["position"], 2)
    )
    np.testing.assert_allclose([marked[8, 10], marked[15, 0]], 4000 * 0.15, rtol=0.15)
    assert np.sort(marked.flat)[-3] < 25
    assert 0 < empty.min() <= empty.max() < 25


@one_backend
def test_the_foreground_is_bounded_cached_and_the_same_for_any_chunks(tmp_path, monkeypatch):
    label = np.random.default_rng(0).random((64, 64, 64)) < 0.5
    label[:20] = False
    plain = write_h5(tmp_path / "plain.h5", {"label": label})
    chunked = write_h5(tmp_path / "chunked.h5", {"label": label}, chunks=(5, 64, 9))
    patches = cf.Patches((1, 1, 1), count=30_000, foreground=("label", 1))

    def drawn(path):
        values, origin = everything(cf.open_hdf5(path, ("label", WHERE), patches=patches))
        assert values.all()
        return origin["position"]

    expected = drawn(plain)
    assert 7500 < len(np.unique(expected, axis=0)) <= 8192
    np.testing.assert_allclose(expected.mean(axis=0), [41.5, 31.5, 31.5], atol=1)
    monkeypatch.setattr(foreground, "_VOXELS_AT_ONCE", 3000)
    assert_same(drawn(chunked), expected)
    with monkeypatch.context() as patched:
        patched.delattr(foreground.Foreground, "_scanned")
        assert_same(drawn(plain), expected)
    with h5py.File(plain, "a") as file:
        file["label"][30:] = False
    assert drawn(plain)[:, 0].max() == 29


def test_random_patches_follow_the_seed_and_epoch_and_shard_and_resume(scans):
    def source(**seed):
        patches = cf.Patches((5, 4), count=6, foreground=("label", 0.5), **seed)
        return cf.open_hdf5(scans, "image", axis=None, patches=patches)

    def loader(source, epoch=0, **order):
        made = cf.Batches(source, "numpy", **{"batch_size": 4, "seed": 1} | order)
        made.set_epoch(epoch)
        return made

    def corners(*arguments, **order):
        return np.concatenate(list(loader(*arguments, **order)))[:, 0, 0].tolist()

    drawn, fixed = source(), source(seed=5)
    first = corners(drawn)
    assert first == corners(pickle.loads(pickle.dumps(drawn))) != corners(drawn, 1)
    assert first != corners(drawn, seed=2)
    assert corners(fixed) == corners(fixed, 1, seed=2) != corners(source(seed=6))
    shards = (corners(drawn, shuffle=True, num_shards=2, shard_index=n) for n in (0, 1))
    assert sorted(itertools.chain(*shards)) == sorted(first)

    stopped, resumed = loader(drawn, 3, shuffle=True), loader(drawn, shuffle=True)
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert_same(list(resumed), list(loader(drawn, 3, shuffle=True))[1:])
    with pytest.raises(ValueError, match="seed=5"):
        loader(fixed, shuffle=True).load_state_dict(stopped.state_dict())
    in_graph = cf.Loader(drawn.dataset(batch_size=4, seed=1).prefetch(1), KERAS_BACKEND)
    assert_same(batches(in_graph), list(loader(drawn)))


@one_backend
def test_a_dataloader_is_warned_that_its_random_patches_never_change(scans):
    drawn, fixed = (
        cf.open_hdf5(scans, "image", patches=cf.Patches((5, 4), count=3, seed=seed))
        for seed in (None, 0)
    )
    with pytest.warns(cf.DataWarning, match="same draws in every epoch"):
        assert_same(drawn.__getitems__([1]), fixed.__getitems__([1]))


@one_backend
def test_seeded_patches_are_frozen(scans):
    patches = cf.Patches((5, 4), count=3, foreground=("label", 0.5), seed=0)
    _, origin = everything(cf.open_hdf5(scans, ("image", WHERE), patches=patches))
    assert origin["position"].tolist() == [[5, 13], [1, 26], [15, 0], [3, 0], [13, 18], [14, 18]]


@one_backend
def test_patches_of_one_volume_stay_in_one_part(scans):
    source = cf.open_hdf5(scans, "image", patches=cf.Patches((5, 4), count=6))
    with pytest.raises(ValueError, match=r"overlap.*by='file'"):
        source.split([0.5, 0.5])
    parts = source.split([0.5, 0.5], by="file")
    assert sorted(np.unique(everything(part) // 600).item() for part in parts) == [0, 1]


@one_backend
def test_a_damaged_patch_is_skipped_alone(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.arange(40)}, chunks=(4,), fletcher32=True)
    source = cf.open_hdf5(path, "x", patches=cf.Patches(2, count=40), skip_damaged=True)
    sound = everything(source)
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(3).byte_offset
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff")
    with pytest.warns(cf.DataWarning, match="Skipped sample"):
        assert_same(everything(source), sound[(sound // 4 != 3).all(axis=1)])


@one_backend
def test_chunks_far_larger_than_a_patch_warn(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": counting(256, 256)}, chunks=(128, 128), compression=1)
    options = {"patches": cf.Patches((16, 16)), "shuffle": True}
    cf.load_hdf5(path, "x", **options)
    with pytest.warns(cf.DataWarning, match=r"64 times.*no larger than a patch"):
        cf.load_hdf5(path, "x", **options, limits=cf.Limits(cache_bytes=2**16))


@one_backend
@pytest.mark.parametrize(
    ("patches", "options", "error", "message"),
    [
        ({"size": (0, 2)}, {}, ValueError, "at least 1"),
        ({"size": ()}, {}, ValueError, "size needs"),
        ({"axes": (0, 0)}, {}, ValueError, "distinct"),
        ({"stride": 5}, {}, ValueError, "leave voxels out"),
        ({"stride": 2, "count": 2}, {}, ValueError, "not both"),
        ({"halo": (1, 2, 3)}, {}, ValueError, "halo needs"),
        ({"foreground": ("label", 0.5)}, {}, ValueError, "pass count"),
        ({"foreground": ("label", 2), "count": 1}, {}, ValueError, "from 0 to 1"),
        ({"foreground": "label", "count": 1}, {}, TypeError, "pair"),
        ({"foreground": ("grade", 1), "count": 1}, {}, cf.DataError, "cannot be the foreground"),
        ({"foreground": ("none", 1), "count": 1}, {}, cf.DataError, "no dataset 'none'"),
        ({"size": (2, 2, 2, 2)}, {}, cf.DataError, "No field has the 4 axes"),
        ({}, {"key": ("image", "other")}, cf.DataError, r"same box.*\(6, 6, 3\).*axes="),
        ({"size": (6, 6)}, {}, cf.DataError, "too short.*short='skip'.*edges='repeat'"),
        ({}, {"decode": True}, ValueError, "Encoded images"),
        ({}, {"axis": 0, "max_frames": 2}, ValueError, "count frames"),
        ({"halo": 2**20}, {}, cf.DataError, "item_bytes"),
        ({"count": 2**50}, {}, cf.DataError, "past the limit"),
    ],
)
def test_refusals(tmp_path, patches, options, error, message):
    for n in (5, 6):
        write_h5(
            tmp_path / f"{n}.h5", {"image": counting(n, n), "other": counting(6, 6, 3), "grade": 1}
        )
    options = {"key": "image", "axis": None, **options}
    with pytest.raises(error, match=message):
        cf.open_hdf5(tmp_path, **options, patches=cf.Patches(**{"size": (4, 4), **patches}))


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("key", "patches", "message"),
    [
        (("plane", "row"), cf.Patches(2), r"axis=None .* or Patches\(axes=\(1,\)\)"),
        (("stack", cf.Field("plane", axis=None)), cf.Patches(2, axes=(1, 2)), "would not be cut"),
        (cf.Field("stack", axis=None), cf.Patches(2), r"\(2, 2, 2\) for all"),
        (cf.Field("plane", axis=None), cf.Patches(2), r"\(2,\) for the last axis"),
        (
            cf.Field("plane", axis=None, select={0: slice(None, None, -1)}),
            cf.Patches((2, 2), count=1, foreground=("stack", 1)),
            "select does not apply",
        ),
    ],
)
def test_a_box_that_could_mean_two_things_is_refused(key, patches, message):
    arrays = {"stack": counting(3, 4, 4), "plane": counting(4, 4), "row": counting(4)}
    with pytest.raises((cf.DataError, ValueError), match=message):
        cf.open_arrays(arrays, key, patches=patches)


@pytest.mark.one_backend
def test_statistics_count_every_random_patch_of_overlapping_windows():
    patches = cf.Patches((2, 2), count=3)
    source = cf.open_arrays(counting(4, 9, 9), frames=2, shift=1, patches=patches)
    assert_statistics(source.statistics(), [everything(source)])


@pytest.mark.one_backend
def test_the_stored_foreground_follows_the_file_that_holds_the_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(foreground, "_MIN_VOXELS_TO_STORE", 1)
    np.save(tmp_path / "image.npy", counting(9, 9))
    os.utime(tmp_path / "image.npy", (1e9, 1e9))
    patches = cf.Patches((1, 1), count=3, foreground=("label", 1))
    for voxel in (5, 70):
        np.save(tmp_path / "label.npy", counting(9, 9) == voxel)
        os.utime(tmp_path / "label.npy", (1e9 + voxel, 1e9 + voxel))
        images, _ = everything(cf.open_npy(tmp_path, ("image", "label"), patches=patches))
        assert images.ravel().tolist() == [voxel] * 3
