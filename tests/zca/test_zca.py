import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import crossfeed as cf
from tests.loaders.images.reference import correlated, whitened, whitened_by_gram
from tests.support import SAMPLES, needs, needs_samples, run_python

FIXTURE = Path(__file__).with_name("zca_v1.npz")
BLOCKS = {"block_size": 2, "checkerboard": True, "shared_block": True}
TRAIN, NEW = correlated(200, 4, 6, 3), correlated(5, 4, 6, 3, seed=1)


@pytest.mark.one_backend
@settings(max_examples=60)
@given(
    st.sampled_from([(4, 4, 3), (4, 8, 1), (6, 6), (12, 6, 2)]),
    st.sampled_from([3, 11, 40, 300]),
    st.sampled_from([{}, {"block_size": 2}, {**BLOCKS, "shared_block": False}, BLOCKS]),
    st.sampled_from([0.001, 0.1, 10]),
    st.sampled_from([np.float32, np.float64]),
)
def test_it_follows_the_definition(shape, count, blocks, regularization, dtype):
    train = correlated(count, *shape, dtype=dtype)
    zca = cf.ZCA.fit(train, regularization=regularization, **blocks)
    # With fewer images than dimensions, the definition leaves one direction of new images open.
    images = correlated(4, *shape, seed=1, dtype=dtype) if count == 300 else train
    result, tolerance = zca(images), 1e-9 if dtype == np.float64 else 1e-4
    assert result.dtype == dtype
    assert_allclose(result, whitened(train, images, regularization, **blocks), atol=tolerance)
    assert_allclose(zca.inverse(result), images, atol=tolerance)


def test_shared_tiles():
    options = {"block_size": 2, "shared_block": True}
    assert_allclose(cf.ZCA.fit(TRAIN, **options)(NEW), whitened(TRAIN, NEW, **options), atol=1e-5)


def test_without_regularization_the_covariance_becomes_the_identity():
    rows = cf.ZCA.fit(TRAIN, regularization=0)(TRAIN).reshape(len(TRAIN), -1)
    assert_allclose(rows.T @ rows / len(rows), np.eye(72), atol=1e-5)


@pytest.mark.parametrize("count", [5, 30, 50])
def test_few_images_scale_as_many_directions_in_any_order(count):
    train = TRAIN[:count].astype(np.float64)
    zca = cf.ZCA.fit(train)
    gains = np.linalg.eigvalsh(zca(np.eye(72).reshape(72, 4, 6, 3) + zca.mean).reshape(72, 72))
    assert np.isclose(gains, 1, atol=1e-9).sum() == 72 - count
    assert_allclose(cf.ZCA.fit(train[::-1])(NEW), zca(NEW), atol=1e-5)


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e5), (np.float64, 1e9), ("i8", 2**40)])
def test_a_large_drifting_mean(dtype, offset):
    drift = np.linspace(0, 9, 5000).reshape(-1, 1, 1, 1)
    train = (correlated(5000, 2, 2, 3, dtype=float) + drift + offset).astype(dtype)
    some = train[::500].astype(np.float64)
    assert_allclose(cf.ZCA.fit(train)(some), whitened(train - offset, some - offset), atol=2e-3)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_unit_does_not_matter(scale):
    scale = np.float32(scale)
    assert_allclose(cf.ZCA.fit(TRAIN * scale)(NEW * scale), whitened(TRAIN, NEW), atol=1e-4)


def test_every_kind_of_input_gives_the_same_bits():
    labels = np.arange(len(TRAIN))
    pairs = tf.data.Dataset.from_tensor_slices((TRAIN, labels))
    for batches in (
        tf.constant(TRAIN),
        pairs.batch(7),
        cf.Loader(pairs.batch(64)),
        iter([TRAIN[:0], TRAIN[:1], TRAIN[1:]]),
        [[TRAIN, labels]],
        [list(TRAIN)],
        [{"image": TRAIN, "label": labels}],
    ):
        assert_array_equal(cf.ZCA.fit(batches)(NEW), cf.ZCA.fit(TRAIN)(NEW))


def test_memory_does_not_grow_with_the_images():
    def peak(count):
        tracemalloc.start()
        try:
            cf.ZCA.fit(TRAIN + turn for turn in range(count))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(300) < 1.2 * peak(30)


def test_in_tensorflow():
    zca = cf.ZCA.fit(TRAIN, **BLOCKS)
    single = tf.data.Dataset.from_tensor_slices(NEW)
    assert single.map(zca).element_spec.shape == (4, 6, 3)
    assert_allclose(next(iter(single.batch(9).map(zca))), zca(NEW), atol=1e-5)
    any_shape = tf.function(zca.inverse, input_signature=[tf.TensorSpec(None)])
    assert_allclose(any_shape(zca(NEW)), NEW, atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError):
        any_shape(NEW[..., :1])
    variable = tf.Variable(NEW[0])
    with tf.GradientTape() as tape:
        value = zca(variable)[0, 0, 0]
    assert_allclose(tape.gradient(value, variable), first_row(zca), atol=1e-5)


def first_row(zca):
    return zca(np.eye(72).reshape(72, 4, 6, 3) + zca.mean)[:, 0, 0, 0].reshape(4, 6, 3)


@needs("jax")
@pytest.mark.parametrize("count", [5, 200])
def test_in_jax(count):
    import jax

    zca = cf.ZCA.fit(jax.numpy.asarray(TRAIN[:count]), **BLOCKS)
    assert_allclose(jax.jit(jax.vmap(zca))(NEW), zca(NEW), atol=1e-5)
    restored = zca.inverse(zca(jax.numpy.asarray(NEW)))
    assert isinstance(restored, jax.Array)
    assert_allclose(restored, NEW, atol=1e-5)
    assert_allclose(jax.grad(lambda x: zca(x)[0, 0, 0])(NEW[0]), first_row(zca), atol=1e-5)


@needs("torch")
def test_in_torch():
    import torch

    pairs = torch.utils.data.TensorDataset(torch.tensor(TRAIN), torch.arange(len(TRAIN)))
    zca = cf.ZCA.fit(torch.utils.data.DataLoader(pairs, 32), **BLOCKS)
    with torch.inference_mode():
        assert_allclose(zca.inverse(zca(torch.tensor(NEW))), NEW, atol=1e-5)
    parameter = torch.nn.Parameter(torch.tensor(NEW[0]))
    zca(parameter)[0, 0, 0].backward()
    assert_allclose(parameter.grad, first_row(zca), atol=1e-5)


def test_keras_variables_and_copies():
    import keras

    zca = cf.ZCA.fit(TRAIN)
    result = zca(keras.Variable(NEW))
    assert keras.ops.is_tensor(result)
    assert_allclose(cf.testing.to_numpy(result), pickle.loads(pickle.dumps(zca))(NEW), atol=1e-5)


@pytest.mark.one_backend
def test_it_needs_no_framework():
    code = """
        import sys, numpy as np, crossfeed as cf
        cf.ZCA.fit(np.eye(4))(np.eye(4))
        print([name for name in ("tensorflow", "jax", "torch", "keras") if name in sys.modules])
    """
    assert run_python(code).stdout.strip() == "[]"


def with_value(value):
    images = TRAIN.copy()
    images[17, 1, 2, 0] = value
    return images


@pytest.mark.parametrize(
    ("batches", "options", "error", "message"),
    [
        (with_value(np.nan), {}, cf.DataError, "Image 17 holds NaN"),
        (with_value(np.inf), {}, cf.DataError, "Image 17 holds NaN or infinity"),
        (TRAIN[:9], {"regularization": 0}, cf.DataError, "singular.*regularization=0"),
        (TRAIN[..., [0, 0, 1]], {"regularization": 0}, cf.DataError, "singular"),
        (np.full((99, 2, 2), 0.1), {}, cf.DataError, "all the same"),
        (TRAIN[:1], {}, cf.DataError, "at least 2 images, got 1"),
        ([], {}, cf.DataError, "at least 2 images, got 0"),
        ([TRAIN, TRAIN[:, :2]], {}, cf.DataError, r"\(200, 2, 6, 3\)"),
        (TRAIN, {"block_size": 4}, ValueError, "does not divide.*These do: 1, 2"),
        (TRAIN, {"checkerboard": True}, ValueError, "needs a block_size"),
        (TRAIN, {"regularization": -1}, ValueError, "at least 0"),
        (TRAIN.astype(complex), {}, TypeError, "real numbers"),
        ((TRAIN, np.arange(200)), {}, TypeError, "images alone"),
        (list(correlated(3, 8, 8, 3)), {}, ValueError, "single images"),
        ([(TRAIN[0], np.int64(1))], {}, ValueError, "single images"),
        ([(TRAIN[0].T, 1)], {}, ValueError, "single images"),
        ([{"image": TRAIN[0, ..., 0], "label": 1}], {}, ValueError, "single images"),
        (list(correlated(3, 6, 8, 3)), {}, ValueError, "single images"),
    ],
)
def test_refusals(batches, options, error, message):
    with pytest.raises(error, match=message):
        cf.ZCA.fit(batches, **options)


def test_endless_input_and_other_shapes_are_refused():
    with pytest.raises(ValueError, match="endless"):
        cf.ZCA.fit(tf.data.Dataset.from_tensors(TRAIN).repeat())
    for images in (NEW.transpose(0, 3, 1, 2), tf.constant(NEW[..., :1])):
        with pytest.raises(ValueError, match=r"must be \(4, 6, 3\)"):
            cf.ZCA.fit(TRAIN)(images)


def test_too_many_dimensions_are_refused_at_the_first_batch():
    batches = iter([np.zeros((1, 250, 250, 3))] * 2)
    with pytest.raises(ValueError, match=r"1,406\.\d+ GB.*block_size=25,"):
        cf.ZCA.fit(batches)
    assert len(list(batches)) == 1
    with pytest.raises(ValueError, match="block_size=2,"):
        cf.ZCA.fit(TRAIN, memory_bytes=50_000)
    cf.ZCA.fit(TRAIN, memory_bytes=50_000, block_size=2)


@pytest.mark.parametrize("options", [{}, BLOCKS])
def test_saving_and_loading(tmp_path, options):
    zca = cf.ZCA.fit(TRAIN, regularization=0.3, **options)
    zca.save(tmp_path / "new" / "whitening")
    loaded = cf.ZCA.load(tmp_path / "new" / "whitening")
    assert repr(loaded) == repr(zca)
    assert_array_equal(loaded(NEW), zca(NEW))


def test_version_1_still_loads():
    """The fixture is `ZCA.fit(TRAIN, regularization=0.3, **BLOCKS)`."""
    assert_allclose(cf.ZCA.load(FIXTURE)(NEW), whitened(TRAIN, NEW, 0.3, **BLOCKS), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"crossfeed_zca_version": 2}, "version 2.*Upgrade"),
        ({"mean": np.array([{}])}, "damaged.*pickle"),
        ({"block_size": 1}, "shapes"),
        ({"variances": np.zeros((1, 12))}, "not positive"),
    ],
)
def test_unfit_files(tmp_path, change, message):
    np.savez(tmp_path / "a.npz", **{**np.load(FIXTURE), **change})
    with pytest.raises(cf.DataError, match=f"a.npz.*{message}"):
        cf.ZCA.load(tmp_path / "a.npz")


def test_cut_files(tmp_path):
    for length in range(0, FIXTURE.stat().st_size, 197):
        (tmp_path / "a.npz").write_bytes(FIXTURE.read_bytes()[:length])
        with pytest.raises(cf.DataError, match="damaged"):
            cf.ZCA.load(tmp_path / "a.npz")


@pytest.mark.one_backend
@needs_samples
@pytest.mark.parametrize("options", [{}, {"block_size": 4}, {**BLOCKS, "block_size": 4}])
def test_cifar10(options):
    records = tf.data.TFRecordDataset(sorted(SAMPLES.glob("images/cifar10/*.tfrecord")))
    features = (tf.train.Example.FromString(each.numpy()).features.feature for each in records)
    images = np.stack([tf.io.decode_png(f["image"].bytes_list.value[0]) for f in features])
    images = images / np.float32(255)
    assert images.shape == (256, 32, 32, 3)
    zca = cf.ZCA.fit(images, **options)
    expected = whitened(images, images, **options) if options else whitened_by_gram(images)
    assert_allclose(zca(images), expected, atol=2e-4)
    assert_allclose(zca.inverse(zca(images)), images, atol=1e-5)
