"""TensorFlow leaves the GPU's memory to JAX and torch, and can still train on it itself."""

import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

NO_GPU = 77

LOAD = f"""
import sys, crossfeed as cf, tensorflow as tf
if not tf.config.list_physical_devices("GPU"):
    sys.exit({NO_GPU})
dataset = tf.data.Dataset.from_tensor_slices(tf.ones([64, 8])).batch(8)
"""

USES = {
    "torch": f"""
import torch
if not torch.cuda.is_available():
    sys.exit({NO_GPU})
assert all(batch.is_cuda for batch in cf.Loader(dataset, "torch", device="cuda"))
torch.zeros(int(0.7 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
""",
    "jax": f"""
import jax
if jax.default_backend() != "gpu":
    sys.exit({NO_GPU})
assert all(batch.devices() == {{jax.devices()[0]}} for batch in cf.Loader(dataset, "jax"))
limit = jax.devices()[0].memory_stats()["bytes_limit"]
held = [jax.numpy.zeros(2**28, "uint8").block_until_ready() for _ in range(int(0.8 * limit) >> 28)]
""",
    "tensorflow": """
assert all("GPU" in (batch @ tf.ones([8, 8])).device for batch in cf.Loader(dataset, "tensorflow"))
""",
}


RANK = f"""
import os, sys, torch, tensorflow as tf
if min(torch.cuda.device_count(), len(tf.config.list_physical_devices("GPU"))) < 2:
    sys.exit({NO_GPU})
os.environ["LOCAL_RANK"] = "1"
torch.cuda.set_device(1)
import keras, crossfeed as cf

class DeviceNumber(keras.layers.Layer):
    def call(self, x):
        return x * 0 + 10 * x.device.index + torch.cuda.current_device()

    def compute_output_shape(self, shape):
        return shape

apply_model = cf.steps.apply_model
model = keras.Sequential([keras.Input([3]), keras.layers.Dense(3), DeviceNumber()])
(batch,) = cf.Loader(apply_model(tf.data.Dataset.from_tensors(tf.ones([2, 3])), model), "numpy")
assert (batch == 11).all()
assert tf.config.get_visible_devices("GPU") == tf.config.list_physical_devices("GPU")[1:2]
assert "GPU" in (tf.ones([8, 8]) @ tf.ones([8, 8])).device
"""

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no NVIDIA GPU")


@pytest.mark.parametrize("backend", USES)
def test_the_training_framework_gets_the_gpu(backend):
    run(backend, LOAD + USES[backend])


def test_tensorflow_and_a_frozen_model_keep_to_the_gpu_of_their_rank():
    run("torch", RANK)


def run(backend, code):
    for module in ("tensorflow", backend):
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"{module} is not installed")
    environment = {**os.environ, "KERAS_BACKEND": backend}
    for name in ("TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_PREALLOCATE"):
        environment.pop(name, None)
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=250)
    if result.returncode == NO_GPU:
        pytest.skip(f"TensorFlow or {backend} sees too few GPUs")
    assert result.returncode == 0, result.stderr[-3000:]
