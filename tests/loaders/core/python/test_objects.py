"""`as_source`, over the datasets of other libraries and over awkward samples."""

import collections
import time
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import crossfeed as cf
from tests.support import assert_same, counting, needs

Pair = collections.namedtuple("Pair", "x y")


@needs("torch")
def test_a_torch_dataset_gives_what_torch_collates():
    import torch
    from torch.utils import data

    class Nested(data.Dataset):
        def __len__(self):
            return 7

        def __getitem__(self, n):
            image = torch.full((2, 3), float(n), requires_grad=True)
            return {"pair": Pair(image, n), "more": {"weight": n / 2, "flag": n > 3}}

    tensors = data.TensorDataset(torch.rand(9, 4), torch.arange(9))
    for dataset in (Nested(), tensors, data.Subset(tensors, [8, 1, 3, 3, 0])):
        ours, theirs = cf.Batches(dataset, "torch", batch_size=4), data.DataLoader(dataset, 4)
        torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)


@needs("datasets")
def test_a_hugging_face_dataset_from_parquet(tmp_path):
    import datasets
    import pyarrow as pa
    from pyarrow import parquet

    columns = {"text": ["é" * n for n in range(6)], "label": [0, 1] * 3}
    columns |= {"x": counting(6, 2).tolist(), "tokens": [list(range(1, n + 2)) for n in range(6)]}
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_parquet(str(tmp_path / "a.parquet"), cache_dir=str(tmp_path))
    with pytest.raises(cf.DataError, match=r"Sample 1 .*\[2\] for field 'tokens'.*shapes='pad'"):
        list(cf.Batches(dataset, "numpy", batch_size=6))
    for each in (dataset, dataset.with_format("numpy")):
        _, held_out = cf.as_source(each, shapes="pad").split([4, 2], stratify="label")
        (batch,) = cf.Batches(held_out, "numpy", batch_size=2)
        rows = [len(text.decode()) for text in batch["text"]]
        assert sorted(batch["label"]) == [0, 1]
        assert batch["x"].tolist() == [columns["x"][row] for row in rows]
        assert batch["tokens"].max(axis=1).tolist() == [row + 1 for row in rows]


@needs("grain")
def test_a_grain_source():
    import grain

    source = grain.sources.RangeDataSource(3, 30, 3)
    squares = grain.MapDataset.source(source).map(lambda n: {"square": np.int32(n * n)})
    assert next(iter(cf.Batches(source, "numpy", batch_size=9))).tolist() == [*range(3, 30, 3)]
    assert_same(cf.as_source(squares).read([2, 0]), {"square": np.int32([81, 9])})


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([[np.ones(2), 1], [np.zeros(2), 2]], (np.array([[1.0, 1], [0, 0]]), np.array([1, 2]))),
        ([[[1, 2]], [[3, 4]]], np.array([[[1, 2]], [[3, 4]]])),
        ([["a", 1], ["b\0", 2]], (np.array([b"a", b"b\0"], object), np.array([1, 2]))),
        ([["a", "é\0"]], np.array([[b"a", "é\0".encode()]], object)),
        ([Path("a/é")], np.array(["a/é".encode()], object)),
        ([[Path("a"), Path("b")]], np.array([[b"a", b"b"]], object)),
        (np.array([(1, 2)], "u1,>f4"), {"f0": np.uint8([1]), "f1": np.float32([2])}),
        (np.ma.array([[1, 2]]), np.array([[1, 2]])),
        (pd.Series([5, 6, 7]).iloc[::-1], np.array([7, 6, 5])),
        (
            pd.DataFrame({"x": np.float32([1, 2]), "y": pd.Categorical(["a", "b"])}).iloc[::-1],
            {"x": np.float32([2, 1]), "y": np.array([b"b", b"a"], object)},
        ),
        ([0.5, 2], np.array([0.5, 2])),
        ([np.ones(1, ">i2")], np.ones((1, 1), "i2")),
        ([Image.new("L", (2, 1), 7)], np.full((1, 1, 2), 7, "u1")),
    ],
)
def test_python_values_become_arrays(samples, expected):
    assert_same(cf.as_source(samples).read(slice(None)), expected)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([1, 0.5], "Sample 1 of the list has float64 .* int64, which would cut it"),
        ([np.uint8(1), 300], "would cut it"),
        ([1, "a"], "one type"),
        ([np.zeros(2), np.zeros(1)], r"shape \[1\].*first has \[2\]"),
        ([{"a": 1}, {"a": 1, "b": 2}], "Sample 1 .* is nested as"),
        ([(1, 2), (1, None)], "has a NoneType"),
        ([np.datetime64("2020")], "Sample 0 .* has a datetime64"),
        ([[2**63, -1]], "no one type"),
        ([[[1], [2, 3]]], "no array"),
        ([()], "is empty"),
        (np.ma.array([1, -999], mask=[0, 1]), "Sample 1 .* masked values"),
        ([{"a": [1, {"B": None}]}], r"in field \('a', 1, 'B'\), has a NoneType"),
        ([{"Image": [1]}, {"Image": [[1]]}], "field 'Image'.*same number of axes"),
    ],
)
def test_unfit_samples_are_named(samples, message):
    with pytest.raises(cf.DataError, match=message):
        cf.as_source(samples).read(slice(None))


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ([[], [], [2**60 + 1]], np.array([[0], [0], [2**60 + 1]])),
        ([[], ["a"]], np.array([[b""], [b"a"]], object)),
        ([[], [[1, 2]], []], np.array([[[0, 0]], [[1, 2]], [[0, 0]]])),
    ],
)
def test_an_empty_list_takes_its_type_and_axes_from_other_samples(lists, expected):
    assert_same(cf.as_source(lists, shapes="pad").values(), expected)
    mapped = cf.as_source(range(len(lists))).map(lists.__getitem__, shapes="pad")
    assert_same(mapped.values(), expected)


@pytest.mark.one_backend
def test_a_source_cannot_be_wrapped_again():
    source = cf.as_source([1])
    assert cf.as_source(source) is source
    with pytest.raises(TypeError, match="a source already"):
        cf.as_source(source, name="v1")


class Reusing:
    """Fills one buffer, so that it is neither thread-safe nor safe to keep its samples."""

    def __init__(self):
        self.buffer = np.zeros(2)

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.buffer[:] = index
        time.sleep(0.0001)
        return self.buffer


def test_an_object_that_is_not_thread_safe():
    source = cf.as_source(Reusing(), threads=1).map(np.copy)
    found = np.concatenate(list(cf.Batches(source, "numpy", batch_size=10)))
    assert found[:, 0].tolist() == list(range(200))


@pytest.mark.one_backend
def test_getitems_is_used_and_checked_and_errors_name_their_sample():
    class Bulk(list):
        def __getitems__(self, indices):
            asked.append(indices)
            return [12 // self[index] for index in indices][:2]

    asked = []
    source = cf.as_source(Bulk([1, 2, 0, 4]))
    assert source.read([3, 1]).tolist() == [3, 6]
    assert asked == [[0], [3, 1]]
    with pytest.raises(cf.DataError, match="one sample for each index"):
        source.read([0, 1, 3])
    with pytest.raises(ZeroDivisionError, match="Sample 2 of the Bulk"):
        source.read([0, 2, 3])


@pytest.mark.one_backend
def test_an_index_error_of_the_users_does_not_end_a_loop():
    source = cf.as_source([[1, 2], [1, 2], [3, 4]]).map(lambda pair: [5, 6][pair[0]])
    with pytest.raises(IndexError, match="sample 2"):
        list(source)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ("train/", TypeError, "open_hdf5"),
        ({"x": [1]}, TypeError, "got dict"),
        (MappingProxyType({"x": [1]}), TypeError, "Source.zip"),
        ((np.zeros(5), np.ones(5)), TypeError, "Source.zip"),
        ([cf.as_source([1])], TypeError, "Source.concatenate"),
        (iter([1]), TypeError, "numbered samples"),
        ([], ValueError, "0 samples"),
    ],
)
def test_what_is_no_source(given, error, message):
    with pytest.raises(error, match=message):
        cf.Batches(given, "numpy")


@pytest.mark.parametrize(
    ("keyword", "remedy"),
    [("drop_last", "drop_remainder="), ("num_workers", "workers=n"), ("shufle", "'shufle'")],
)
def test_torchs_keywords_get_their_translation(keyword, remedy):
    for call in (
        lambda **k: cf.Batches([1], "numpy", **k),
        lambda **k: cf.as_source([1]).dataset(**k),
        lambda **k: cf.as_source([1]).weighted(None).dataset(**k),
        lambda **k: cf.as_source([1]).map(abs, **k),
        lambda **k: cf.load_hdf5("a.h5", "x", **k),
        lambda **k: cf.load_tfrecord("a.tfrecord", **k),
        lambda **k: cf.Loader(cf.as_source([1]).dataset(), **k),
    ):
        with pytest.raises(TypeError, match=remedy):
            call(**{keyword: 1})
