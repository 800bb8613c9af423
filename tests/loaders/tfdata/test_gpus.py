"""Which GPUs TensorFlow is left with, on a machine that pretends to have four."""

import pytest
import tensorflow as tf

from crossfeed.loaders.tfdata.gpus import keep_to_own_gpus
from tests.support import needs


@pytest.fixture
def visible(monkeypatch):
    gpus = [0, 1, 2, 3]
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [0, 1, 2, 3])
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus)
    monkeypatch.setattr(
        tf.config, "set_visible_devices", lambda chosen, kind: gpus.__setitem__(slice(None), chosen)
    )
    return gpus


def test_a_program_that_is_no_rank_of_torch_or_jax_keeps_every_gpu(visible, monkeypatch):
    monkeypatch.setenv("SLURM_LOCALID", "1")
    keep_to_own_gpus()
    assert visible == [0, 1, 2, 3]


@needs("torch")
@pytest.mark.parametrize(
    ("local_rank", "has_group", "current", "expected"),
    [
        ("2", False, None, [2]),
        ("2", True, 0, [2]),
        ("0", True, 3, [3]),
        ("", True, 1, [1]),
        ("", True, None, [0, 1, 2, 3]),
        ("", False, 1, [0, 1, 2, 3]),
    ],
)
def test_a_torch_rank_keeps_its_own(visible, monkeypatch, local_rank, has_group, current, expected):
    import torch

    monkeypatch.setenv("LOCAL_RANK", local_rank)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: has_group)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: current is not None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    keep_to_own_gpus()
    assert visible == expected


@needs("jax")
@pytest.mark.parametrize(("chosen", "expected"), [([0, 1, 2, 3], [2, 3]), ([0], [0]), ([], [])])
def test_a_jax_rank_keeps_its_own_unless_it_has_chosen(visible, monkeypatch, chosen, expected):
    import jax

    visible[:] = chosen
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    jax.config.update("jax_cuda_visible_devices", "2,3")
    try:
        keep_to_own_gpus()
    finally:
        jax.config.update("jax_cuda_visible_devices", "all")
    assert visible == expected
