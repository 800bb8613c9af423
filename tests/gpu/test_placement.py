"""Batches on a GPU. These need JAX or torch, NumPy and pytest, but no TensorFlow:

    python -m pytest --noconftest tests/gpu

Where it can, each test also runs on the CPU, so that the test itself is known to work.
"""

import numpy as np
import pytest

from crossfeed import DataError
from crossfeed.adapters.backends.placement import Slot
from crossfeed.loaders.core.parallel import prefetched

DTYPES = ["bool", "uint8", "int16", "int32", "float16", "float32", "complex64"]


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request):
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    return torch.device(request.param)


@pytest.fixture(params=["cpu", "gpu"])
def jax_devices(request, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares this process.
    jax = pytest.importorskip("jax")
    try:
        return jax.devices(request.param)
    except RuntimeError:
        pytest.skip("JAX has no GPU")


def delivered(placement, batches):
    """What a `Loader` does after TensorFlow: stage in a thread, and deliver in this one."""
    slots = [Slot(f"batch[{n}]", array.dtype, n) for n, array in enumerate(batches[0])]
    converter = placement.converter(slots, len(batches) == 1)
    ahead = prefetched((converter.stage(arrays) for arrays in batches), 2)
    try:
        for staged in ahead:
            yield converter.deliver(staged)
    finally:
        ahead.stop()
        ahead.join()


def torch_batches(device, batches):
    from crossfeed.adapters.backends.torch import TorchPlacement

    return delivered(TorchPlacement(device), batches)


def jax_batches(target, batches):
    from crossfeed.adapters.backends.jax import JaxPlacement

    return delivered(JaxPlacement([target] * len(batches[0])), batches)


def every_dtype(shape):
    return [np.arange(np.prod(shape)).reshape(shape).astype(dtype) for dtype in DTYPES]


@pytest.mark.parametrize("shape", [(), (0, 2), (4, 3)])
def test_torch_keeps_dtypes_and_values(torch_device, shape):
    arrays = every_dtype(shape)
    (tensors,) = torch_batches(torch_device, [arrays])
    for tensor, array in zip(tensors, arrays, strict=True):
        assert tensor.device.type == torch_device.type
        np.testing.assert_array_equal(tensor.cpu().numpy(), array, strict=True)


def test_torch_gets_bfloat16(torch_device):
    values = np.array([1.5, -3], pytest.importorskip("ml_dtypes").bfloat16)
    ((tensor,),) = torch_batches(torch_device, [[values]])
    assert (str(tensor.dtype), tensor.tolist()) == ("torch.bfloat16", [1.5, -3])


@pytest.mark.parametrize("step_is_slow", [False, True])
def test_a_torch_step_never_sees_a_half_copied_or_reused_batch(torch_device, step_is_slow):
    """A quick step would overtake the copy. Behind a slow one, the memory would be reused."""
    import torch

    size = 4096 if torch_device.type == "cuda" else 32
    busywork = torch.ones(size, size, device=torch_device)
    batches = [[np.full((size, size), n, np.int32)] for n in range(12)]
    extremes = []
    for (tensor,) in torch_batches(torch_device, batches):
        for _ in range(20 * step_is_slow):
            busywork @ busywork
        extremes.append(torch.stack([tensor.min(), tensor.max()]))  # Nothing here synchronises.
    assert torch.stack(extremes).tolist() == [[n, n] for n in range(12)]


def test_prefetching_goes_on_while_a_cuda_graph_is_captured(torch_device):
    """Each pass takes another of torch's 32 streams, and its growing batch needs new memory."""
    import torch

    from crossfeed.adapters.backends.torch import TorchPlacement

    if torch_device.type != "cuda":
        pytest.skip("only CUDA has graphs")
    total = torch.zeros((), device=torch_device).add_(0)
    for n in range(40):
        array = np.full((n + 1) * 2**19, n, np.int32)
        converter = TorchPlacement(torch_device).converter([Slot("batch", array.dtype, 0)], False)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total.add_(1)
            (staged,) = prefetched(map(converter.stage, [[array]]), 1)
        (tensor,) = converter.deliver(staged)
        assert tensor.unique().tolist() == [n]
        graph.replay()
    assert total.item() == 40


def test_writing_to_a_cuda_batch_leaves_the_host_array_alone(torch_device):
    from crossfeed.adapters.backends.torch import TorchPlacement

    array = np.ones(8, np.float32)
    ((tensor,),) = torch_batches(torch_device, [[array]])
    assert tensor.zero_().sum().item() == 0
    # Where the host array can be written to, the `Loader` first makes sure that it is unshared.
    assert TorchPlacement(torch_device).writable == (array.sum() == 0)


@pytest.mark.parametrize("shape", [(), (0, 2), (4, 3)])
def test_jax_keeps_dtypes_and_values(jax_devices, shape):
    arrays = every_dtype(shape)
    (placed,) = jax_batches(jax_devices[-1], [arrays])
    for leaf, array in zip(placed, arrays, strict=True):
        assert leaf.devices() == {jax_devices[-1]}
        np.testing.assert_array_equal(np.asarray(leaf), array, strict=True)


def test_jax_splits_rows_and_replicates_scalars(jax_devices):
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    count = len(jax_devices)
    sharding = NamedSharding(Mesh(np.array(jax_devices), ("data",)), PartitionSpec("data"))
    batches = [[np.full((2 * count, 3), n, "f"), np.array(n, "f")] for n in range(6)]
    for n, (rows, scalar) in enumerate(list(jax_batches(sharding, batches))):
        assert [shard.data.shape for shard in rows.addressable_shards] == [(2, 3)] * count
        assert scalar.devices() == set(jax_devices)
        assert float(rows.min()) == float(rows.max()) == float(scalar) == n


def test_jax_refuses_an_integer_that_it_would_cut(jax_devices):
    with pytest.raises(DataError, match=r"batch\[0\] is int64"):
        list(jax_batches(jax_devices[0], [[np.int64([2**40 + 5])]]))
