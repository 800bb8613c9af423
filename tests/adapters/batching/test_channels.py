"""`channels_first` warns where it takes the width of a window for its channels."""

import ast

import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from tests.support import counting, write_h5

GREY = counting(8, 5, 6)
WINDOW = cf.Field("grey", frames=2)
WAYS = {
    "Batches": lambda source, **given: cf.Batches(source, "numpy", batch_size=2, **given),
    "threads": lambda source, **given: cf.Loader(source.dataset(batch_size=2), "numpy", **given),
    "graph": lambda source, **given: cf.Loader(source.dataset().batch(2), "numpy", **given),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    datasets = {
        "grey": GREY,
        "colour": counting(8, 5, 6, 3),
        "joints": counting(8, 17, 3),
        "square": counting(8, 4, 4),
    }
    return write_h5(tmp_path_factory.mktemp("channels") / "a.h5", datasets)


@every_way
def test_a_window_warns_once_and_is_transposed_as_before(path, way):
    source = cf.open_hdf5(path, WINDOW).subset([0, 1]).rescale((0, 256), (0, 256))
    message = r"batch from \(2, 5, 6\) into \(6, 2, 5\).*channels_first=False"
    with pytest.warns(cf.DataWarning, match=message) as caught:
        (batch,) = way(source, channels_first=True)
    assert [each.filename for each in caught if each.category is cf.DataWarning] == [__file__]
    np.testing.assert_array_equal(batch, GREY[:4].reshape(2, 2, 5, 6).transpose(0, 3, 1, 2))


@every_way
def test_the_warning_gives_the_tree_that_leaves_the_window_alone(path, way):
    source = cf.open_hdf5(path, {"window": WINDOW, "image": cf.Field("colour")})
    with pytest.warns(cf.DataWarning, match=r"batch\['window'\] from") as caught:
        way(source, channels_first=True)
    tree = str(caught[0].message).partition("channels_first=")[2].partition(" to ")[0]
    batch = next(iter(way(source, channels_first=ast.literal_eval(tree))))
    assert (batch["window"].shape, batch["image"].shape) == ((2, 2, 5, 6), (2, 3, 5, 6))


@every_way
@pytest.mark.parametrize(
    ("field", "shape"),
    [
        (cf.Field("colour", frames=2), (2, 3, 5, 6)),
        (cf.Field("grey", frames=4, stack_axis=-1), (4, 5, 6)),
        (cf.Field("joints", frames=2), (3, 2, 17)),
    ],
)
def test_channels_and_frames_on_the_last_axis_get_no_warning(path, way, field, shape):
    assert next(iter(way(cf.open_hdf5(path, field), channels_first=True))).shape[1:] == shape


def test_a_window_is_followed_through_a_map_that_keeps_its_shape(path):
    windows = cf.load_hdf5(path, WINDOW, batch_size=2)
    with pytest.warns(cf.DataWarning, match=r"batch\[0\] from"):
        cf.Loader(windows.map(lambda x: (x / 255, 1)), "numpy", channels_first=True)
    cf.Loader(windows.map(lambda x: x[..., None]), "numpy", channels_first=True)
    for each in (windows, cf.load_hdf5(path, "square", frames=4, batch_size=2)):
        cf.Loader(each.map(lambda x: tf.transpose(x, [0, 2, 3, 1])), "numpy", channels_first=True)


def test_make_dataloader_warns_only_of_frames_in_front(path):
    options = {"key": "grey", "n_frames": 4, "validate": False}
    cf.Loader(cf.make_dataloader(str(path), 2, **options).dataset, "numpy", channels_first=True)
    in_front = cf.make_dataloader(str(path), 2, frame_axis=0, **options)
    with pytest.warns(cf.DataWarning, match="no channel axis"):
        cf.Loader(in_front, "numpy", channels_first=True)
