import numpy as np
import pytest
import tensorflow as tf

from crossfeed.steps import mix
from tests.loaders.steps.helpers import Dataset, elements, epochs, with_threads
from tests.support import assert_same, batches, joined

COUNT = 6


def plain_images(shape=(7, 5), repeats=50):
    """Image i is 1 in channel i and 0 in the others, so its channels' means are its true label."""
    images = np.broadcast_to(np.eye(COUNT, dtype="uint8")[:, None, None], (COUNT, *shape, COUNT))
    return Dataset.from_tensors((images, np.arange(COUNT))).repeat(repeats)


@pytest.mark.parametrize("alphas", [(1, 0), (0, 1), (0.4, 2)])
def test_labels_are_weighted_by_what_the_images_hold(alphas):
    options = {"mixup_alpha": alphas[0], "cutmix_alpha": alphas[1], "num_classes": COUNT}
    ds = mix(plain_images(), seed=0, **options)
    assert (len(ds), ds.element_spec[0].shape) == (50, (COUNT, 7, 5, COUNT))
    assert ds.element_spec[1] == tf.TensorSpec((COUNT, COUNT), tf.float32)
    first, second = epochs(ds)
    assert first != second
    assert epochs(with_threads(mix(plain_images(), seed=0, **options), 1), 1) == [first]
    images, labels = map(np.array, zip(*first, strict=True))
    np.testing.assert_allclose(labels, images.mean((2, 3)), atol=1e-5)
    assert (labels.sum(0) > 0).all(), "every sample meets every other, not only its neighbours"
    pasted = np.isin(images, (0, 1)).all((1, 2, 3, 4)).mean()
    assert pasted == pytest.approx(np.mean([not alphas[0], bool(alphas[1])]), abs=0.2)


def test_cutmix_pastes_one_box_when_shapes_are_not_static():
    images = np.arange(2, dtype="float32")[:, None, None] * np.ones((9, 11), "float32")
    spec = tf.TensorSpec([None] * 3), tf.TensorSpec([None])
    ds = Dataset.from_generator(lambda: [(images, [0, 1])] * 30, output_signature=spec)
    for (image, _), (label, _) in batches(mix(ds, cutmix_alpha=1, seed=0)):
        assert_same(image, np.outer(image.max(1), image.max(0)))
        assert label == pytest.approx(image.mean(), abs=1e-6)


@pytest.mark.parametrize("alpha", [0.001, 0.2, 4])
def test_shares_follow_the_beta_distribution(alpha):
    ds = Dataset.from_tensors((np.zeros((2, 1)), np.float32([0, 1]))).repeat(1000)
    shares = joined(mix(ds, mixup_alpha=alpha, seed=0))[1]
    assert shares.mean() == pytest.approx(0.5, abs=0.04)
    assert shares.var() == pytest.approx(1 / (4 * (2 * alpha + 1)), rel=0.1)


def test_without_alphas_only_the_encoding_changes():
    ds = Dataset.from_tensors((np.uint8([[3], [4]]), [[2], [0]]))
    expected = np.float32([[3], [4]]), np.float32([[0, 0, 1], [1, 0, 0]])
    assert_same(joined(mix(ds, num_classes=3)), expected)


@pytest.mark.one_backend
def test_a_batch_of_one_stays_as_it_is():
    ds = Dataset.from_tensors((np.float32([[[1, 2], [3, 4]]]), [1])).repeat(6)
    result = mix(ds, mixup_alpha=1, cutmix_alpha=1, num_classes=2)
    assert elements(result) == [([[[1, 2], [3, 4]]], [[0, 1]])] * 6


@pytest.mark.one_backend
def test_integer_labels_are_never_blended_or_lost():
    with pytest.raises(ValueError, match="num_classes"):
        mix(plain_images(), mixup_alpha=1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="num_classes=5"):
        elements(mix(plain_images(), mixup_alpha=1, num_classes=5))
