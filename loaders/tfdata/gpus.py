"""Keeps TensorFlow off the GPUs of a torch or JAX job's other ranks.

At its first operation, TensorFlow opens a context on every GPU that it can see. Each costs memory,
and on a GPU in exclusive mode it shuts out the rank that owns it.
"""

import contextlib
import os
import sys

import tensorflow as tf


def keep_to_own_gpus() -> None:
    """Leaves a rank's own GPUs visible, so that the program can still run TensorFlow on them.

    It changes nothing outside such a rank, after the program has chosen TensorFlow's devices
    itself, or after TensorFlow's first operation.
    """
    own = _own_gpus()
    gpus = tf.config.list_physical_devices("GPU") if own else []
    if len(gpus) > 1 and tf.config.get_visible_devices("GPU") == gpus:
        with contextlib.suppress(RuntimeError):  # TensorFlow has started.
            tf.config.set_visible_devices([gpus[number % len(gpus)] for number in own], "GPU")


def _own_gpus() -> list[int]:
    """Numbers the GPUs of this rank as CUDA does, without starting CUDA or waiting for a peer."""
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if jax and jax.distributed.is_initialized():
        visible = jax.config.read("jax_cuda_visible_devices")
        return [] if visible == "all" else [int(number) for number in visible.split(",")]
    if not torch:
        return []
    current = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    if (local_rank := os.environ.get("LOCAL_RANK", "")).isdigit():
        # Device 0 may only mean that the rank has yet to choose.
        return current if any(current) else [int(local_rank)]
    is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    return current if is_rank else []
