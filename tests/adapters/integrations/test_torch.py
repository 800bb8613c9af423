"""torch's `DataLoader`, with and without workers."""

import itertools
import multiprocessing
import traceback

import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from tests.adapters.common import (
    Dataset,
    epochs_of,
    flat,
    numbers,
    pass_threads,
    read_by,
)
from tests.support import eventually, run_python

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")


def with_workers(loader, method="fork", **options):
    options = {"batch_size": None, "timeout": 100, **options}
    return DataLoader(loader, num_workers=2, multiprocessing_context=method, **options)


def test_batches_go_to_the_device():
    (batch,) = cf.Loader(Dataset.from_tensors({"x": [1.0], "s": "a"}), "torch", device="meta")
    assert batch["x"].is_meta
    assert batch["s"] == b"a"
    with pytest.raises(ValueError, match="cannot use device='cuda:99'"):
        cf.Loader(Dataset.range(1), "torch", device="cuda:99")


@pytest.mark.parametrize("backend", ["torch", "numpy"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("ours", "theirs"), [(5, None), (None, 5)])
def test_either_side_may_batch(tmp_path, backend, workers, ours, theirs):
    loader = cf.Loader(numbers(tmp_path, batch_size=ours), backend)
    data = DataLoader(loader, batch_size=theirs, num_workers=workers)
    assert len(data) == 5
    for order in epochs_of(numbers(tmp_path), 2):
        received = list(data)
        assert [tuple(batch.shape) for batch in received] == [(5,)] * 4 + [(4,)]
        assert torch.cat(received).tolist() == order


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    "method",
    ["fork", "spawn", "forkserver"],
)
def test_workers_give_the_batches_of_no_workers(tmp_path, method, persistent):
    multiprocessing.set_forkserver_preload(["torch"])
    offset = 100  # A closure, which no worker could unpickle.
    loader = cf.Loader(numbers(tmp_path), "torch").map(lambda n: n + offset)
    data = with_workers(loader, method, persistent_workers=persistent)
    orders = (np.array(epochs_of(numbers(tmp_path), 2)) + 100).tolist()
    assert flat(data) == orders[0]
    batches = iter(data)
    first = flat(itertools.islice(batches, 2))
    eventually(lambda: loader.stats.batches > 2)
    assert loader.state_dict()["batches"] == 2
    assert first + flat(batches) == orders[1]


@pytest.mark.parametrize("persistent", [False, True])
def test_looks_breaks_and_set_epoch_with_workers(tmp_path, persistent):
    orders = epochs_of(numbers(tmp_path, 96), 5)
    loader = cf.Loader(numbers(tmp_path, 96), "torch")
    data = with_workers(loader, persistent_workers=persistent)
    assert flat([next(iter(data))]) == orders[0][:4]
    assert flat(itertools.islice(data, 10)) == orders[0][:40]
    assert flat(data) == orders[1]
    loader.set_epoch(4)
    assert flat(data) == orders[4]
    del data
    eventually(lambda: not pass_threads())


class SplitByWorker(torch.utils.data.IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return itertools.islice(self.loader, worker.id, None, worker.num_workers)


def test_a_wrapper_that_could_lose_samples_is_refused():
    loader = cf.Loader(Dataset.range(4), "torch")
    assert flat(DataLoader(SplitByWorker(loader), batch_size=None, num_workers=1)) == [0, 1, 2, 3]
    chain = torch.utils.data.ChainDataset([loader, loader.take(1)])
    assert flat(with_workers(chain)) == [0, 1, 2, 3, 0]
    with pytest.raises(RuntimeError, match=r"inside a SplitByWorker .* num_workers=0") as caught:
        list(with_workers(SplitByWorker(loader)))
    traceback.clear_frames(caught.tb)


def test_any_pipeline_and_value_reaches_a_worker():
    def generate():
        for n in range(3):
            yield {"n": n, "s": [b"a"], "r": tf.ragged.constant([[n], []], tf.int32)}

    spec = {
        "n": tf.TensorSpec([], tf.bfloat16),
        "s": tf.TensorSpec([1], tf.string),
        "r": tf.RaggedTensorSpec([2, None], tf.int32),
    }
    loader = cf.Loader(Dataset.from_generator(generate, output_signature=spec), "torch")
    received = list(with_workers(loader))
    assert [(b["n"].item(), b["n"].dtype) for b in received] == [
        (n, torch.bfloat16) for n in range(3)
    ]
    assert received[2]["s"].tolist() == [b"a"]
    assert [row.tolist() for row in received[2]["r"].rows()] == [[2], []]


def test_a_readers_error_crosses_the_worker():
    def read(n):
        raise cf.DataError("a.h5 is damaged")

    batches = iter(with_workers(cf.Loader(read_by(read, 3), "torch")))
    with pytest.raises(cf.DataError, match=r"a\.h5 is damaged"):
        next(batches)
    assert list(batches) == []


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(
    "options", [{"backend": "torch", "device": "meta"}, {"backend": "tensorflow"}]
)
def test_what_workers_cannot_carry_fails_with_the_remedy(method, options):
    data = DataLoader(
        cf.Loader(Dataset.range(3), **options), num_workers=1, multiprocessing_context=method
    )
    with pytest.raises(RuntimeError, match="backend='torch' and no device") as caught:
        list(data)
    # Left to the cycle collector, torch's iterator would wait five seconds for its worker.
    traceback.clear_frames(caught.tb)


@pytest.mark.parametrize(
    "use", [list, lambda loader: loader.set_epoch(1), lambda loader: loader.take(1)]
)
def test_another_process_is_told_to_build_its_own(use):
    loader = cf.Loader(Dataset.range(3), "torch")
    context = multiprocessing.get_context("fork")
    errors = context.SimpleQueue()

    def child():
        try:
            errors.put(repr(use(loader)))
        except RuntimeError as error:
            errors.put(str(error))

    process = context.Process(target=child, daemon=True)
    process.start()
    assert "Build it inside each new process" in errors.get()
    process.join()


def test_torch_may_be_imported_after_the_loader_was_built():
    code = """
        import sys, tensorflow as tf, crossfeed as cf
        loader = cf.Loader(tf.data.Dataset.range(5), "numpy")
        print("torch" in sys.modules)
        from torch.utils.data import DataLoader
        for workers in (0, 2):
            print([b.tolist() for b in DataLoader(loader, batch_size=3, num_workers=workers)])
        first = next(iter(cf.Loader(loader, "torch")))
        print(type(first).__module__)
        unfinished = iter(DataLoader(loader.repeat(), num_workers=2, persistent_workers=True))
        next(unfinished)
    """
    result = run_python(code, KERAS_BACKEND="tensorflow")
    assert result.stdout.splitlines() == ["False", *["[[0, 1, 2], [3, 4]]"] * 2, "torch"]
    assert "Traceback" not in result.stderr
