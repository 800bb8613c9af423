"""Steps keep samples apart, masks on their images, and a clip's frames together."""

import numpy as np
import pytest
import tensorflow as tf
from keras import Sequential, config, layers

from crossfeed import DataWarning, steps
from tests.loaders.steps.helpers import Dataset
from tests.support import assert_same, counting

pytestmark = pytest.mark.one_backend

GREY = counting(8, 6, 6)
BLUR = np.ones((3, 3, 6, 1), "float32")
LABELS = np.arange(8)
MASKS = np.random.default_rng(0).choice(np.uint8([0, 3, 200]), (8, 6, 6))
COLOUR = np.repeat(MASKS[..., None], 3, -1).astype("float32")


def first(ds):
    return next(ds.as_numpy_iterator())


def samples(*parts):
    return Dataset.from_tensor_slices(parts)


def calling(layer):
    return lambda x: layer(x, training=True)


def flip_both_ways(x):
    return tf.image.random_flip_up_down(tf.image.random_flip_left_right(x))


@pytest.mark.parametrize(
    "function",
    [
        layers.RandomFlip,
        lambda: Sequential([layers.Rescaling(2), layers.RandomRotation(0.3)]),
        lambda: calling(layers.RandomFlip()),
        lambda: flip_both_ways,
        lambda: lambda x: tf.image.rot90(x, tf.random.uniform([], 1, 4, tf.int32)),
        lambda: lambda x: tf.image.random_contrast(tf.image.resize(x, (4, 5)), 0.2, 0.5),
    ],
)
def test_grey_batches_are_augmented_as_if_they_had_a_channel(function):
    def run(images):
        options = {"batch_size": 8, "training": True, "seed": 0}
        return first(steps.prepare(samples(images, LABELS), augment=function(), **options))

    images, labels = run(GREY[..., None])
    assert_same(run(GREY), (images[..., 0], labels))


@pytest.mark.parametrize(
    "batched",
    [
        lambda ds: ds.batch(8),
        lambda ds: steps.augment(steps.cache(ds.batch(8, drop_remainder=True)), abs),
        lambda ds: steps.batch_by_length(ds, 8),
        lambda ds: steps.batch_by_budget(ds, 48),
        lambda ds: ds.batch(8).concatenate(ds.batch(8)),
        lambda ds: steps.prepare(ds, batch_size=8, training=False),
    ],
)
def test_the_pipeline_tells_of_the_batch_axis(batched):
    ds = batched(Dataset.from_tensor_slices(GREY))
    assert_same(first(steps.augment(ds, tf.image.flip_up_down)), GREY[:, ::-1])
    assert_same(first(steps.resize(ds, (3, 3))), GREY.reshape(8, 3, 2, 3, 2).mean((2, 4)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: tf.reverse(x, [-1]), GREY[..., ::-1]),
        (lambda x: x * tf.ones([8, 1, 1]), GREY),
        (lambda x: tf.image.flip_up_down(x[..., None]), GREY[:, ::-1, :, None]),
        (lambda x: tf.transpose(x, [0, 2, 1]), GREY.transpose(0, 2, 1)),
    ],
)
def test_a_function_that_is_written_for_grey_batches_gets_them(function, expected):
    assert_same(first(steps.augment(samples(GREY, LABELS).batch(8), function))[0], expected)


def test_doubts_about_the_batch_axis_are_warned_of():
    unknown = Dataset.from_tensors(GREY)
    with pytest.warns(DataWarning, match="batched=True") as caught:
        steps.augment(unknown, [layers.RandomFlip(), flip_both_ways])
    assert len(caught) == 1
    with pytest.warns(DataWarning, match="batched=True"):
        steps.resize(unknown, (3, 3))
    assert_same(first(steps.augment(unknown, tf.image.flip_up_down, batched=True)), GREY[:, ::-1])
    assert first(steps.resize(unknown, (3, 3), batched=False)).shape == (3, 3, 6)
    assert first(steps.resize(Dataset.from_tensors((GREY, 1)), (3, 3)))[0].shape == (3, 3, 6)
    assert first(steps.resize(Dataset.from_tensors((GREY, LABELS)), (3, 3)))[0].shape == (8, 3, 3)


def test_a_function_cannot_part_samples_from_their_labels_unnoticed():
    ds = samples(GREY, LABELS).batch(8)
    for function in (lambda x: tf.roll(x, 1, 0), lambda x: x[::-1]):
        with pytest.warns(DataWarning, match="between the samples"):
            steps.augment(ds, function)
    with pytest.raises(tf.errors.InvalidArgumentError, match="cuts samples off"):
        first(steps.augment(ds, lambda x: tf.image.random_crop(x, (4, 4, 4))))
    steps.augment(ds, lambda x, y: (x[::-1], y[::-1]))


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize(
    "geometry",
    [
        lambda: flip_both_ways,
        lambda: lambda x: tf.image.rot90(x, tf.random.uniform([], 1, 4, tf.int32)),
        lambda: lambda x: tf.image.random_crop(x, [*[8] * (x.shape.rank - 3), 4, 5, 3]),
        lambda: calling(layers.RandomRotation(0.3, interpolation="nearest")),
    ],
)
def test_a_mask_follows_a_functions_geometry_and_not_its_colours(geometry, batch):
    ds = samples(COLOUR, MASKS).batch(8) if batch else samples(COLOUR, MASKS)
    move = geometry()

    def recoloured(x):
        return tf.image.random_brightness(move(x / 255), 0.001) * 255

    for function in (move, recoloured):
        images, masks = first(steps.augment(ds, function, mask=1, seed=1).batch(8))
        assert_same(masks, images[..., 0].round().astype("uint8"))
        assert not np.array_equal(masks.ravel(), MASKS.ravel())


@pytest.mark.parametrize("images", [COLOUR.astype("uint8"), GREY], ids=["colour", "grey"])
def test_a_mask_keeps_its_classes(images):
    def masks(function):
        return first(steps.augment(samples(images, MASKS).batch(8), function, mask=1))[1]

    assert_same(masks(lambda x: tf.image.random_brightness(x, 0.9)), MASKS)
    for method in ("bilinear", "lanczos3"):
        enlarged = masks(lambda x, method=method: tf.image.resize(x, (12, 12), method))
        assert_same(enlarged, MASKS.repeat(2, 1).repeat(2, 2))


def test_a_function_that_cannot_be_followed_is_warned_of():
    with pytest.warns(DataWarning, match="both image and mask"):
        steps.augment(samples(COLOUR, COLOUR), lambda x: tf.cumsum(x, 1), mask=1)


def test_prepare_moves_a_mask_or_warns_that_it_does_not():
    ds, options = samples(COLOUR, MASKS), {"batch_size": 8, "training": True, "seed": 0}
    for function in (layers.RandomFlip(), flip_both_ways):
        images, masks = first(steps.prepare(ds, augment=function, mask=1, **options))
        assert_same(masks, images[..., 0].astype("uint8"))
        with pytest.warns(DataWarning, match="mask=1"):
            steps.prepare(ds, augment=function, **options)
    steps.prepare(ds, augment=[layers.RandomBrightness(0.2), lambda x: x + 1], **options)
    steps.augment(ds, flip_both_ways, fields=[0])


def test_resize_crops_a_mask_without_channels_like_its_image():
    ds = samples(COLOUR, MASKS)
    for each in (ds, ds.batch(8)):
        images, masks = first(steps.resize(each, (3, 4), method="random_crop", fields=[0, 1]))
        assert_same(masks, images[..., 0])


@pytest.mark.parametrize(
    ("function", "batch"),
    [
        (layers.RandomFlip, False),
        (layers.RandomFlip, True),
        (lambda: flip_both_ways, False),
    ],
)
def test_the_frames_of_a_clip_share_one_draw(function, batch):
    clips = np.broadcast_to(COLOUR[0], (12, 5, 6, 6, 3))
    ds = samples(clips, clips[..., 0].astype("uint8")).map(lambda *parts: parts)
    ds = steps.augment(ds.batch(12) if batch else ds, function(), mask=1, seed=0)
    assert ds.element_spec[0].shape[-4:] == (5, 6, 6, 3)
    result, masks = first(ds if batch else ds.batch(12))
    assert (result == result[:, :1]).all()
    assert len(np.unique(result, axis=0)) > 1
    assert_same(masks, result[..., 0].astype("uint8"))


def test_windows_of_images_are_clips():
    ds = steps.windows(Dataset.from_tensors(COLOUR[0]).repeat(12), 6)
    result = first(steps.augment(ds, calling(layers.RandomFlip()), seed=0).batch(7))
    assert (result == result[:, :1]).all()


def test_samples_are_not_blended_without_their_labels():
    ds = Dataset.from_tensor_slices({"image": COLOUR, "label": LABELS}).batch(8)
    for function in (layers.MixUp(), calling(layers.CutMix())):
        with pytest.raises(ValueError, match=r"not their labels.*steps\.mix"):
            steps.augment(ds, function, fields=["image"])
    steps.augment(Dataset.from_tensor_slices(COLOUR).batch(8), layers.MixUp())


@pytest.mark.parametrize("halve", [layers.Resizing(3, 3), lambda x: tf.image.resize(x, (3, 3))])
def test_map_fields_leaves_the_batch_axis_alone(halve):
    images, _ = first(steps.map_fields(samples(GREY, LABELS).batch(8), {0: halve}))
    assert_same(images, GREY.reshape(8, 3, 2, 3, 2).mean((2, 4)))


def test_a_layer_moves_a_field_without_channels_like_the_clip_beside_it():
    ds = samples(COLOUR[None], MASKS[None]).repeat(6)
    clips, masks = first(steps.augment(ds, layers.RandomFlip(), fields=[0, 1], seed=0).batch(6))
    assert_same(masks, clips[..., 0])


@pytest.mark.parametrize("probability", [1, 0.5])
def test_a_mask_follows_through_branches_and_nested_functions(probability):
    @tf.function
    def enlarge(x):
        return tf.image.resize(x * 2, (12, 12))

    def function(x):
        if tf.random.uniform([]) < 0.5:
            x = tf.image.flip_left_right(tf.image.random_brightness(x, 0.01))
        return enlarge(x)[::2, ::2]

    ds = steps.augment(
        samples(GREY[..., None], MASKS), function, mask=1, probability=probability, seed=0
    )
    images, masks = first(ds.batch(8))
    flipped = images[:, 0, 0, 0] > images[:, 0, -1, 0]
    assert 0 < flipped.sum() < 8
    assert_same(masks, np.where(flipped[:, None, None], MASKS[..., ::-1], MASKS))


def test_ordinary_pipelines_get_no_warning():
    bands = samples(counting(8, 6, 6, 9))
    for ds in (bands.map(lambda x: x / 2), bands.batch(4), Dataset.from_tensors(COLOUR[0])):
        first(steps.augment(steps.resize(ds, (4, 4)), [layers.RandomFlip(), flip_both_ways]))
    series = samples(GREY, GREY).batch(4)
    first(steps.augment(series, lambda x: x + tf.random.normal(tf.shape(x))))


def test_resize_warns_before_it_blends_a_masks_classes():
    for masks in (MASKS, MASKS[..., None]):
        with pytest.warns(DataWarning, match="nearest"):
            steps.resize(samples(COLOUR, masks), (3, 3), fields=[0, 1])
    steps.resize(samples(COLOUR, MASKS), (3, 3), fields=[0, 1], interpolation="nearest")
    steps.resize(samples(COLOUR, COLOUR.astype("uint8")), (3, 3), fields=[0, 1])


def test_cutmix_pastes_a_mask_and_mixup_refuses_one():
    ds = samples(COLOUR, MASKS).batch(8)
    images, masks = first(steps.augment(ds, layers.CutMix(), mask=1, seed=0))
    assert_same(masks, images[..., 0].astype("uint8"))
    with pytest.raises(ValueError, match="blend the mask's classes"):
        steps.augment(ds, layers.MixUp(), mask=1)


class OwnLayer(layers.Layer):
    def __init__(self, function):
        super().__init__(autocast=False)
        self.function = function

    def call(self, x):
        return self.function(x)


@pytest.mark.skipif(config.backend() != "tensorflow", reason="Only there can it use tf.image.")
@pytest.mark.parametrize("layer", [OwnLayer, layers.Lambda])
def test_a_layer_that_uses_tf_image_is_followed_like_a_function(layer):
    ds, flip = samples(GREY, LABELS).batch(8), layer(tf.image.flip_up_down)
    assert_same(first(steps.augment(ds, flip))[0], GREY[:, ::-1])
    assert_same(first(steps.map_fields(ds, {0: flip}))[0], GREY[:, ::-1])
    with pytest.warns(DataWarning, match="mask=1"):
        steps.augment(samples(COLOUR, MASKS), layer(tf.image.flip_up_down))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.transpose(x, [1, 0, 2]),
        lambda x: tf.pad(x, [[1, 0], [0, 0], [0, 0]])[:-1],
        lambda x: tf.reverse(x[..., None], [0])[..., 0],
        lambda x: tf.roll(tf.image.flip_up_down(x), 1, 0),
        lambda x, y: (x[::-1], y),
        lambda x: tf.nn.avg_pool2d(x[None], 3, 1, "SAME")[0],
        lambda x: tf.nn.depthwise_conv2d(tf.expand_dims(x, 0), BLUR, [1] * 4, "SAME")[0],
    ],
)
def test_the_batch_axis_is_followed_through_a_function(function):
    with pytest.warns(DataWarning, match="between the samples") as caught:
        steps.augment(samples(GREY, LABELS).batch(8), function)
    assert len(caught) == 1


def test_functions_that_keep_rows_with_their_labels_get_no_warning():
    def mixup(x, y):
        return (x + x[::-1]) / 2, (y + y[::-1]) / 2

    ds = samples(COLOUR, np.eye(8, dtype="float32")).batch(8)
    for function in (
        mixup,
        lambda x, y: (flip_both_ways(x), y),
        lambda x, y: (x + 0.1 * tf.roll(x, 1, 0), y),
        lambda x: tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]])[:, 2:, ::-1],
        lambda x: tf.transpose(tf.transpose(x, [1, 0, 2, 3])[::-1], [1, 0, 2, 3]),
        lambda x: x[None],
        lambda x: tf.nn.avg_pool2d(x, 3, 1, "SAME"),
        lambda x: tf.stack([x, tf.image.flip_up_down(x)]),
    ):
        first(steps.augment(ds, function))


def test_grey_frames_that_would_pass_for_one_image_are_warned_of():
    clips = samples(counting(4, 3, 8, 8))
    for ds in (clips, clips.batch(2)):
        for function in (layers.RandomFlip(), flip_both_ways):
            with pytest.warns(DataWarning, match="grey frames"):
                steps.augment(ds, function)
        with pytest.warns(DataWarning, match="grey frames"):
            steps.resize(ds, (4, 4))
        steps.resize(ds, (4, 4), axes=(-2, -1))
        steps.augment(ds, [layers.RandomBrightness(0.1), lambda x: x[..., ::-1]])
    steps.augment(clips, layers.RandomFlip(), batched=False)


@pytest.mark.parametrize(
    "recolour",
    [
        tf.image.rgb_to_grayscale,
        lambda x: tf.image.grayscale_to_rgb(tf.image.rgb_to_grayscale(x)),
        lambda x: tf.image.random_jpeg_quality(x, 50, 90),
    ],
)
def test_a_mask_keeps_its_classes_through_grey_and_jpeg(recolour):
    ds = samples(COLOUR / 255, MASKS)
    ds = steps.augment(ds, lambda x: tf.image.flip_up_down(recolour(x)), mask=1)
    assert_same(np.stack([mask for _, mask in ds.as_numpy_iterator()]), MASKS[:, ::-1])


def test_a_mask_that_keras_does_not_know_by_name_is_warned_of():
    ds = Dataset.from_tensor_slices({"images": COLOUR, "masks": MASKS, "labels": LABELS})
    with pytest.warns(DataWarning, match="mask='masks'"):
        steps.augment(ds, layers.RandomFlip())
    moved = first(steps.augment(ds, layers.RandomFlip(), fields=["images"], mask="masks").batch(8))
    assert_same(moved["masks"], moved["images"][..., 0].astype("uint8"))


def test_resize_knows_a_mask_by_the_image_beside_it():
    for images, fields in ((COLOUR, [1]), (GREY, [0, 1])):
        with pytest.warns(DataWarning, match="nearest"):
            steps.resize(samples(images, MASKS), (3, 3), fields=fields)
    steps.resize(samples(MASKS, MASKS), (3, 3), fields=[0, 1])
    steps.resize(samples(MASKS, GREY), (3, 3))
