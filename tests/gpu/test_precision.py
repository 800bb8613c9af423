"""ZCA keeps its precision when a framework is set to multiply in TF32 or in 16 bits."""

import importlib.util

import numpy as np
import pytest
from numpy.testing import assert_allclose

import crossfeed as cf

# Neighbouring values are nearly equal, so whitening is a small difference of large products.
IMAGES = np.random.default_rng(0).normal(size=(600, 8, 8, 1)).cumsum(1).cumsum(2).astype("f")
ZCA = cf.ZCA.fit(IMAGES, regularization=1e-4)
WHITE = ZCA(IMAGES.astype(np.float64)).astype(np.float32)


def check(convert, zca=ZCA, inverse=ZCA.inverse):
    for function, given, expected in (zca, IMAGES, WHITE), (inverse, WHITE, IMAGES):
        result = function(convert(given))
        result = np.asarray(result.cpu() if hasattr(result, "is_cuda") else result)
        assert_allclose(result, expected, rtol=0, atol=2e-4, strict=True)


@pytest.fixture(params=["cpu", "cuda"])
def to_torch(request):
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    yield lambda array: torch.tensor(array, device=request.param)
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_under_torchs_autocast(to_torch, dtype):
    import torch

    with torch.autocast(to_torch(0).device.type, getattr(torch, dtype)):
        check(to_torch)


@pytest.mark.parametrize("precision", ["high", "medium", "tf32"])
def test_under_torchs_lower_precisions(to_torch, precision):
    import torch

    if precision != "tf32":
        torch.set_float32_matmul_precision(precision)
    elif hasattr(torch.backends, "fp32_precision"):
        torch.backends.cuda.matmul.fp32_precision = precision
    else:
        pytest.skip("this torch has no precision for each backend")
    check(to_torch)
    # Most CPUs ignore these settings, so only the last bit shows that float64 was used.
    assert_allclose(ZCA(to_torch(IMAGES)).cpu(), WHITE, rtol=2e-7)
    image = to_torch(IMAGES[0]).requires_grad_()
    ZCA(image).sum().backward()
    assert image.grad.dtype == torch.float32


def test_under_jaxs_lowest_precision(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    with jax.default_matmul_precision("bfloat16"):
        check(jax.numpy.asarray, jax.jit(ZCA))
        assert "precision = [HIGHEST, HIGHEST]" in jax.jit(ZCA).lower(IMAGES).as_text()


def test_under_tensorflows_tf32():
    tf = pytest.importorskip("tensorflow")
    if not tf.config.list_physical_devices("GPU"):
        pytest.skip("TensorFlow has no GPU")
    assert tf.config.experimental.tensor_float_32_execution_enabled()
    check(tf.constant)
    check(tf.constant, tf.function(ZCA), tf.function(ZCA.inverse, jit_compile=True))


def test_under_tensorflows_rewrite_to_16_bits():
    tf = pytest.importorskip("tensorflow")
    tf.config.optimizer.set_experimental_options({"auto_mixed_precision": True})
    try:
        check(tf.constant, tf.function(ZCA, autograph=False))
        assert_allclose(ZCA(tf.constant(IMAGES)), WHITE, rtol=2e-7)  # As it was in float64.
    finally:
        tf.config.optimizer.set_experimental_options({"auto_mixed_precision": False})


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="Keras may need TensorFlow")
def test_in_a_keras_layer_under_a_mixed_policy():
    import keras

    def whiten(images):
        layer = keras.layers.Lambda(ZCA, dtype="mixed_bfloat16", autocast=False)
        return keras.ops.convert_to_numpy(layer(images))

    check(np.asarray, whiten)
