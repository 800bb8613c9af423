"""Windows with offsets, edges, groups, trajectories and joined files, against NumPy's slicing."""

import io
import pickle

import h5py
import numpy as np
import optree
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import crossfeed as cf
from tests.loaders.arrays.cutting import common
from tests.loaders.arrays.cutting.common import everything
from tests.support import SAMPLES, assert_same, counting, needs_samples, write_h5

pytestmark = pytest.mark.one_backend

CUTS = st.fixed_dictionaries(
    {
        "frames": st.none() | st.integers(1, 4),
        "stride": st.integers(1, 3),
        "offset": st.integers(-4, 3),
        "stack_axis": st.sampled_from([0, 0, -1]),
        "concatenate": st.sampled_from([False, False, True]),
    }
)


def offsets_of(cut):
    return cut["offset"] + cut["stride"] * np.arange(cut["frames"] or 1)


def window(frames, anchor, cut, edges):
    """Cuts one field's window from the usable frames, and marks which of them are real."""
    wanted = anchor + offsets_of(cut)
    values = frames[wanted.clip(0, len(frames) - 1)]
    for side, outside in zip(edges, (wanted < 0, wanted >= len(frames)), strict=True):
        values[outside & (side == "fill")] = -7
    is_real = (wanted >= 0) & (wanted < len(frames))
    if cut["frames"] is None:
        return values[0], is_real[0]
    return (np.concatenate if cut["concatenate"] else np.stack)(values, cut["stack_axis"]), is_real


@settings(max_examples=150)
@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=4),
    cuts=st.tuples(CUTS, CUTS),
    edges=common.EDGES,
    options=st.fixed_dictionaries(
        {
            "shift": st.integers(1, 3),
            "skip_frames": st.sampled_from([0, 0, 1, 5]),
            "max_frames": st.sampled_from([None, None, 4, 11]),
            "join": st.booleans(),
        }
    ),
    trajectories=st.sampled_from([None, 1, 3]),
    dtype=st.sampled_from([None, "float32", "float64"]),
    storage=common.STORAGE,
)
def test_windows_equal_numpy_slices(lengths, cuts, edges, options, trajectories, dtype, storage):
    count, sides = trajectories or 1, common.sides_of(edges)
    arrays = [counting(count, n, 2, 3, dtype="int16", start=999 * f) for f, n in enumerate(lengths)]
    own = [np.arange(count) + 10 * number for number in range(len(arrays))]
    files = [{"x": x, "nu": nu} for x, nu in zip(arrays, own, strict=True)]
    if not trajectories:
        files = [{name: values[0] for name, values in each.items()} for each in files]
    axes = {"axis": 1, "iterate": [0]} if trajectories else {}
    fields = [cf.Field("x", **axes, **cut, dtype=dtype, pad_value=-7) for cut in cuts]
    nu = cf.Field("nu", axis=None, iterate=axes.get("iterate", ()))
    key = [(field, cf.FrameMask(field)) for field in fields], nu, cf.Origin(position=True)

    reached = np.concatenate([[0], *map(offsets_of, cuts)])
    expected, used = [], {}
    places = [[(number, t) for t in range(length)] for number, length in enumerate(lengths)]
    for series in [[each for some in places for each in some]] if options["join"] else places:
        series = series[options["skip_frames"] :][: options["max_frames"]]
        for anchor in range(0 if edges else -reached.min(), len(series), options["shift"]):
            is_early, is_late = anchor + reached.min() < 0, anchor + reached.max() >= len(series)
            if (is_early and not sides[0]) or (is_late and not sides[1]):
                continue
            number, frame = series[anchor]
            if not (any(sides) or options["join"]):
                frame += max(cuts[0]["offset"], 0)
            for index in range(count):
                frames = np.stack([arrays[n][index, t] for n, t in series]).astype(dtype or "int16")
                windows = tuple(window(frames, anchor, cut, sides) for cut in cuts)
                position = [index, frame, 0, 0][not trajectories :]
                expected.append((windows, own[number][index], f"{number}.h5", np.array(position)))
                real = (anchor + offsets_of(cuts[0]))[np.ravel(windows[0][1])]
                used |= {(series[t], index): frames[t] for t in real}

    with common.stored(files, storage) as opened:
        if not expected:
            with pytest.raises(cf.DataError, match="no samples"):
                opened(key, edges=edges, short="skip", **options)
            return
        source = opened(key, edges=edges, short="skip", **options)
        assert len(source) == len(expected)
        order = np.random.default_rng(0).permutation(len(source))
        windows, nus, origin = source.read(order)
        wanted = optree.tree_map(lambda *x: np.stack(x), *(expected[n] for n in order))
        assert_same((windows, nus, origin["position"]), (*wanted[:2], wanted[3]))
        assert [name.decode()[-4:] for name in origin["file"]] == wanted[2].tolist()
        assert_same(origin["frame"], origin["position"][:, 1 if trajectories else 0])
        if used:
            common.assert_statistics(source.statistics((0, 0, 0)), used.values())
        mean = counting(*wanted[0][0][0].shape[1:])
        scaled = source.standardize((mean, 2), fields=[(0, 0, 0)]).read(order)[0][0][0]
        assert_same(scaled, (wanted[0][0][0].astype("float32") - mean) / 2)


@pytest.fixture
def demos(tmp_path):
    datasets = {"mask/train": [b"demo_10", b"demo_2"], "mask/wrong": [b"demo_2", b"demo_7"]}
    for number in (1, 2, 10):
        datasets[f"data/demo_{number}/actions"] = counting(4, start=100 * number)
        for name in ("joint_pos", "joint_vel"):
            datasets[f"data/demo_{number}/obs/{name}"] = counting(4, 2)
    return write_h5(tmp_path / "demos.h5", datasets)


def test_the_default_shift_is_one_frame_with_edges_and_one_window_without(tmp_path):
    path, field = (
        write_h5(tmp_path / "a.h5", {"x": np.arange(7)}),
        cf.Field("x", frames=3, offset=-1),
    )
    assert everything(cf.open_hdf5(path, field)).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert [len(cf.open_hdf5(path, field, edges=e)) for e in ("fill", (None, None))] == [7, 5]


@needs_samples
def test_robomimic_counts():
    path = SAMPLES / "hdf5/ml/robomimic_lift_low_dim.hdf5"
    field = cf.Field("data/*/actions", frames=17, offset=-1)
    edges = "repeat", ("repeat", None), (None, "repeat"), (None, None)
    assert [len(cf.open_hdf5(path, field, edges=each)) for each in edges] == [117, 87, 115, 85]


def test_edges_fill_text_compounds_images_and_varying_shapes(tmp_path):
    pixels = counting(2, 2, 2, 3, dtype="uint8", start=1)
    table = np.array([(1, [2, 3]), (4, [5, 6])], [("a", "i2"), ("b", "f4", (2,))])
    for number in (1, 2):
        datasets = {"text": ["a", "bc"], "table": table, "wide": counting(2, number, start=1)}
        with h5py.File(write_h5(tmp_path / f"{number}.h5", datasets), "a") as file:
            encoded = file.create_dataset("png", (2,), h5py.vlen_dtype("uint8"))
            for index, image in enumerate(pixels):
                Image.fromarray(image).save(data := io.BytesIO(), "PNG")
                encoded[index] = np.frombuffer(data.getvalue(), "uint8")
    key = [cf.Field(name, frames=2, pad_value=9) for name in ("text", "table", "wide")]
    key.append(cf.Field("png", frames=2, decode=True, pad_value=9))
    text, table, wide, png = cf.open_hdf5(tmp_path, key, edges="fill", shapes="ragged")[3]
    assert text.tolist() == [b"bc", b""]
    assert (table["a"].tolist(), table["b"].tolist()) == ([4, 9], [[5, 6], [9, 9]])
    assert wide.tolist() == [[3, 4], [9, 9]]
    assert_same(png, np.stack([pixels[1], np.full_like(pixels[1], 9)]))
    with pytest.raises(cf.DataError, match=r"varying length.*edges='repeat'"):
        cf.open_hdf5(tmp_path, "png", frames=2, edges="fill")


def test_the_filler_has_the_delivered_type_and_is_no_part_of_statistics(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.uint8([1, 2, 6])})
    field = cf.Field("x", frames=2, offset=-1, dtype="float32", pad_value=np.nan)
    source = cf.open_hdf5(path, field, edges="fill")
    assert_same(everything(source), np.float32([[np.nan, 1], [1, 2], [2, 6]]))
    found = source.statistics(axis=())
    assert (found.mean.tolist(), found.nan_count.tolist()) == ([1.5, 3], [0, 0])


@pytest.mark.parametrize("name", ["obs", "data/*/actions"])
def test_a_mask_finds_its_field_by_name_or_path(demos, name):
    key = {"obs": "data/*/actions", "mask": cf.FrameMask(name)}
    assert cf.open_hdf5(demos, key, frames=3, edges="repeat")[2]["mask"].tolist() == [1, 1, 0]


@pytest.mark.parametrize("key", ["data/*/actions", "data/demo_*/actions"])
@pytest.mark.parametrize(
    "groups", ["mask/train", ["demo_10", "demo_2"], [b"/data/demo_2", "demo_10", "demo_2"]]
)
def test_groups_come_in_the_order_of_the_file(demos, key, groups):
    source = cf.open_hdf5(demos, key, frames=4, groups=groups)
    assert everything(source)[:, 0].tolist() == [200, 1000]
    assert_same(everything(pickle.loads(pickle.dumps(source))), everything(source))


def test_groups_that_are_not_chosen_need_not_be_complete(demos):
    with h5py.File(demos, "a") as file:
        del file["data/demo_1/obs"]
    key = "data/*/actions", "data/*/obs/joint_pos"
    assert len(cf.open_hdf5(demos, key, groups=iter(["demo_2"]))) == 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"groups": ["demo_2", "demo_3"]}, cf.DataError, "lacks the groups 'demo_3'.*'demo_1'"),
        ({"groups": "mask/wrong"}, cf.DataError, "lacks the groups 'demo_7'"),
        ({"groups": "mask/none"}, cf.DataError, "no dataset 'mask/none'"),
        ({"groups": "data/demo_1/actions"}, cf.DataError, "groups needs names"),
        ({"groups": []}, ValueError, "empty"),
        ({"groups": [1]}, TypeError, "list of names"),
        ({"groups": "mask/*"}, ValueError, "one dataset"),
        ({"key": "data/demo_1/actions", "groups": ["demo_1"]}, ValueError, "wildcard"),
        ({"edges": "wrap"}, ValueError, "edges must be"),
        ({"edges": ("fill",)}, ValueError, "pair"),
        ({"edges": "fill", "frames": 2**23}, cf.DataError, "limit of 4194304"),
        ({"edges": "fill", "frames": 2, "stride": 2**70}, ValueError, "at most"),
        ({"edges": ("fill", None), "frames": 5}, cf.DataError, "needs 5 frames"),
        ({"gaps": "break"}, ValueError, "join='time'"),
        ({"join": True, "axis": None}, ValueError, "nor any to join"),
        ({"key": ("data/*/actions", cf.FrameMask("obs"))}, ValueError, "names no field"),
    ],
)
def test_refusals(demos, options, error, message):
    with pytest.raises(error, match=message):
        cf.open_hdf5(demos, **{"key": "data/*/actions", **options})


@pytest.mark.parametrize("option", [{"frames": 2}, {"dtype": "float64"}])
def test_a_field_that_ignores_the_call_warns(demos, option):
    key = "data/*/obs/joint_pos", cf.Field("data/*/actions")
    with pytest.warns(
        cf.DataWarning, match=rf"Write Field\('data/\*/actions', {next(iter(option))}="
    ):
        source = cf.open_hdf5(demos, key, **option)
    assert_same(source[0][1], np.float32(100))
    cf.open_hdf5(demos, (key[0], cf.Field("data/*/actions", **option)), **option)


def test_a_wildcard_over_the_sensors_of_each_group_warns(demos, tmp_path):
    with pytest.warns(cf.DataWarning, match=r"joint_vel.*actions' comes for each.*obs/joint_pos'"):
        assert len(cf.open_hdf5(demos, ("data/*/obs/joint_*", "data/*/actions"))) == 24
    with pytest.warns(cf.DataWarning, match="both 'joint_pos' and 'joint_vel'"):
        cf.open_hdf5(demos, "data/*/obs/joint_*")
    parts = {f"{name}/part_{n}": counting(2) for name in "ab" for n in (1, 2)}
    path = write_h5(tmp_path / "parts.h5", parts | {"c/left": [1], "c/right": [2]})
    assert [len(cf.open_hdf5(path, key)) for key in ("*/part_*", "c/*")] == [8, 2]


def test_values_of_trajectories_must_match_them(tmp_path):
    datasets = {"u": counting(2, 3, 5), "nu": counting(2, 3, 2), "wrong": counting(3)}
    path, u = write_h5(tmp_path / "a.h5", datasets), cf.Field("u", axis=2, iterate=[1, 0], frames=2)
    source = cf.open_hdf5(path, (u, cf.Field("nu", axis=None, iterate=[1, 0])), shift=1)
    windows, values = everything(source)
    assert len(windows) == 6 * 4
    assert_same(values[:, 0] // 2, windows[:, 0] // 5)
    alone = cf.open_hdf5(path, "nu", axis=None, iterate=[0])
    assert_same(everything(alone), datasets["nu"])
    with pytest.raises(cf.DataError, match=r"unequal lengths.*'wrong' has 3"):
        cf.open_hdf5(path, (u, cf.Field("wrong", axis=None, iterate=[0])))


@pytest.mark.one_backend
def test_datasets_that_are_samples_of_one_kind_do_not_warn(tmp_path):
    names = "cat/img_1", "cat/img_2", "dog/fido", "dog/rex", "u_0", "u_1", "t"
    path = write_h5(tmp_path / "a.h5", dict.fromkeys(names, counting(3)))
    assert len(cf.open_hdf5(path, "???/*", axis=None)) == 4
    assert len(cf.open_hdf5(path, ("u_*", "t"))) == 6


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": "train"}, r"groups='train' must be the whole path.*groups=\['train'\]"),
        ({"groups": "none"}, "groups names none"),
        ({"join": "time"}, "join='time' must name the dataset of times"),
        ({"patches": cf.Patches(1, count=1, foreground=("l", 1))}, "foreground must name"),
        ({"axis": 1, "iterate": [0]}, r"write Field\('d/\*/x', axis=None, iterate=\[0\]\)"),
    ],
)
def test_a_message_names_the_option_to_change(tmp_path, options, message):
    path = write_h5(tmp_path / "a.h5", {"d/0/x": counting(3), "none": np.array([], "S1")})
    with pytest.raises(cf.DataError, match=message):
        cf.open_hdf5(path, "d/*/x", **options)
