"""`map_fields`, and the steps for images."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

from crossfeed import steps
from tests.loaders.steps.helpers import Dataset, elements, epochs
from tests.support import assert_same, batches, counting

Pair = collections.namedtuple("Pair", "left right")


def test_chosen_fields_change_and_the_rest_pass_through():
    ds = Dataset.from_tensor_slices({"a": [1, 2], "b": Pair([3.0, 4.0], (["x", "y"], [5, 6]))})
    functions = {"a": lambda a: -a if a > 1 else a, ("b", "right", -1): tf.square}
    result = steps.map_fields(ds, {**functions, ("b", "left"): keras.layers.Rescaling(2)})
    assert (len(result), result.element_spec) == (2, ds.element_spec)
    assert elements(result) == [
        {"a": 1, "b": Pair(6, (b"x", 25))},
        {"a": -2, "b": Pair(8, (b"y", 36))},
    ]


def test_python_functions_lose_no_static_shape():
    ds = Dataset.from_tensors((counting(2, 3), 7))

    def through(function, dtype=tf.float32):
        return {0: lambda x: tf.numpy_function(function, [x], dtype)}

    assert steps.map_fields(ds, through(np.sqrt)).element_spec == ds.element_spec
    flat = steps.map_fields(ds, through(np.ravel), shapes={0: [6]})
    assert (flat.element_spec[0].shape, elements(flat)) == ([6], [([0, 1, 2, 3, 4, 5], 7)])
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        elements(steps.map_fields(ds, through(np.ravel)))
    with pytest.raises(ValueError, match="shapes="):
        steps.map_fields(ds, through(np.shape, tf.int64))


@pytest.mark.parametrize("batched", [False, True])
def test_resize_crop_and_pad_on_any_two_axes(batched):
    volume = counting(6, 2, 4)
    ds = Dataset.from_tensors((volume, 1))
    ds = ds.batch(1) if batched else ds

    def result(size, method, **options):
        resized = steps.resize(ds, size, method=method, axes=(0, 2), batched=batched, **options)
        assert resized.element_spec[0].shape[-3:] == (size[0], 2, size[1])
        return batches(resized)[0][0].reshape(size[0], 2, size[1])

    assert_same(result((2, 2), "center_crop"), volume[2:4, :, 1:3])
    assert_same(result((3, 2), "resize"), volume.reshape(3, 2, 2, 2, 2).mean((1, 4)))
    expected = np.pad(volume[1:5], [(0, 0), (0, 0), (1, 1)], constant_values=9)
    assert_same(result((4, 6), "crop_or_pad", constant_values=9), expected)


def test_fields_share_a_random_crop_that_follows_the_seed():
    image = counting(6, 6, 1)
    ds = Dataset.from_tensors({"image": image, "mask": -image}).repeat(60)

    def crops():
        options = {"method": "random_crop", "fields": ["image", "mask"], "seed": 1}
        return epochs(steps.resize(ds, (4, 5), **options))

    first, second = crops()
    assert crops() == [first, second]
    assert first != second
    places = [(top, left) for top in range(3) for left in range(2)]
    possible = {str(image[top : top + 4, left : left + 5].tolist()) for top, left in places}
    assert {str(element["image"]) for element in first} == possible
    assert all((-np.array(element["mask"])).tolist() == element["image"] for element in first)


def test_images_of_several_sizes_get_one():
    ds = Dataset.range(2, 9, 3).map(lambda n: tf.ones([n, 2 * n, 3], tf.uint8))
    for method in ("resize", "center_crop", "random_crop"):
        (batch,) = batches(steps.resize(ds, (4, 4), method=method).batch(3))
        assert_same(batch, np.ones((3, 4, 4, 3), "float32"))


def test_rescale():
    ds = Dataset.from_tensors((np.uint8([0, 50, 200]), 3))
    assert elements(steps.rescale(ds, (0, 200), (-1, 1))) == [([-1, -0.5, 1], 3)]
    assert elements(steps.rescale(ds, (0, 100), outside="clip")) == [([0, 0.5, 1], 3)]
    assert elements(steps.rescale(ds, (0, 100), outside="keep")) == [([0, 0.5, 2], 3)]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Field 0 must lie from.*200"):
        elements(steps.rescale(ds, (0, 100)))


@pytest.mark.parametrize("stray", [-0.1, 1.1, np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 500, -1])
def test_check_range_finds_one_stray_value(stray, place):
    values = np.full((2, 1001), 0.5, "float32")
    values[1, place] = stray
    checked = iter(steps.check_range(Dataset.from_tensor_slices(values), (0, 1)))
    assert_same(next(checked).numpy(), values[0])
    with pytest.raises(tf.errors.InvalidArgumentError, match="must lie from"):
        next(checked)
