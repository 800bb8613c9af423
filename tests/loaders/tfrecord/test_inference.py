"""With no schema given, records load with protobuf's values."""

import json

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from tests.loaders.tfrecord.records import (
    COMPRESSIONS,
    by_protobuf,
    example,
    read_records,
    samples,
    write_records,
)
from tests.support import SAMPLES, batches, every_backend, needs_samples

VALUES = {
    "bytes_list": st.binary(max_size=3),
    "float_list": st.floats(width=32, allow_nan=False),
    "int64_list": st.integers(-(2**63), 2**63 - 1),
}
ABSENT = object()


@st.composite
def columns(draw, count, is_list):
    """One feature's values in `count` records, as often regular as not."""
    kind = draw(st.sampled_from(sorted(VALUES)))
    sizes = st.sampled_from([(1, 1), (2, 2), (0, 0), (0, 3)])
    least, most = draw(sizes)
    cell = st.lists(VALUES[kind], min_size=least, max_size=most).map(lambda found: found or kind)
    if draw(st.booleans()):
        cell |= st.none()
    if is_list:
        least, most = draw(sizes)
        cell = st.lists(cell, min_size=least, max_size=most)
    if draw(st.booleans()):
        cell |= st.just(ABSENT)
    return draw(st.lists(cell, min_size=count, max_size=count))


@st.composite
def record_lists(draw):
    count = draw(st.integers(1, 5))
    context = {name: draw(columns(count, False)) for name in ("a", "b/é")}
    lists = {name: draw(columns(count, True)) for name in draw(st.sampled_from(["", "as", "st"]))}

    def row(table, number):
        return {name: each[number] for name, each in table.items() if each[number] is not ABSENT}

    return [
        example(row(lists, n) if lists else None, id=[n], **row(context, n)) for n in range(count)
    ]


@settings(max_examples=settings().max_examples // 4)
@given(record_lists(), st.integers(0, 5), st.sampled_from(COMPRESSIONS), st.sampled_from([None, 2]))
def test_any_records_load_as_protobuf_reads_them(
    tmp_path_factory, records, cut, compression, batch_size
):
    folder = tmp_path_factory.mktemp("records")
    write_records(folder / "a.tfrecord", records[:cut], compression)
    write_records(folder / "b.tfrecord", records[cut:])
    for _ in ("scanned", "cached"):
        dataset = cf.load_tfrecord(folder, batch_size=batch_size)
    assert samples(dataset, batched=batch_size is not None) == by_protobuf(records)


def test_shapes_come_from_all_records(tmp_path):
    usual = {"one": [1], "three": [1.0, 2.0, 3.0], "longer": [b"a"], "gone": [1], "empty": [2.0]}
    odd = {"one": [2], "three": [4.0, 5.0, 6.0], "longer": [b"a", b"b"], "empty": "float_list"}
    records = [example(**usual)] * 3000 + [example(**odd, late=[7])]
    dataset = cf.load_tfrecord(write_records(tmp_path / "a", records), batch_size=1000)
    ragged = {"longer": tf.string, "gone": tf.int64, "empty": tf.float32, "late": tf.int64}
    assert dataset.element_spec == {
        "one": tf.TensorSpec([None], tf.int64),
        "three": tf.TensorSpec([None, 3], tf.float32),
        **{name: tf.RaggedTensorSpec([None, None], dtype, 1) for name, dtype in ragged.items()},
    }
    assert samples(dataset)[-1] == {**odd, "one": 2, "empty": [], "gone": [], "late": [7]}


def test_feature_lists_get_an_axis_of_steps(tmp_path):
    records = [
        example({"grid": [[1, 2]] * 3, "line": [[0.5]] * n, "id": [[n]]}, id=[n]) for n in (1, 2)
    ]
    assert cf.load_tfrecord(write_records(tmp_path / "a", records)).element_spec == {
        "id": tf.TensorSpec([], tf.int64),
        "feature_lists/id": tf.TensorSpec([1], tf.int64),
        "grid": tf.TensorSpec([3, 2], tf.int64),
        "line": tf.TensorSpec([None], tf.float32),
    }


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (example(x=[1]) + example(y=[2.0]), {"x": 1, "y": 2.0}),
        (example(x=[1, 2]) + example(x=[3]), {"x": 3}),
        (bytes.fromhex("0a0d0a0b0a017812061a0408050806"), {"x": [5, 6]}),
        (bytes.fromhex("0a0e0a0c0a0178120712050d0000803f"), {"x": 1.0}),
    ],
    ids=["joined", "name twice", "unpacked integers", "unpacked floats"],
)
def test_other_encodings_of_an_example(tmp_path, record, expected):
    assert by_protobuf([record]) == [expected]
    path = write_records(tmp_path / "a", [record])
    assert samples(cf.load_tfrecord(path, batch_size=1)) == [expected]


@every_backend
def test_every_backend_gets_the_same_batches(tmp_path, backend):
    records = [example({"s": [[1.5]] * n}, id=[n], text=[b"a\0"], some=[n] * n) for n in range(9)]
    path = write_records(tmp_path / "a", records, "GZIP")
    dataset = cf.load_tfrecord(path, batch_size=4, shuffle=True, seed=1)
    cf.testing.assert_parity(dataset, backends=[backend])


def public_samples():
    manifest = SAMPLES / "manifest.json"
    entries = json.loads(manifest.read_text()) if manifest.exists() else []
    return [pytest.param(each, id=each["path"]) for each in entries if "record_count" in each]


@needs_samples
@pytest.mark.parametrize("entry", public_samples())
def test_public_samples(entry):
    path = SAMPLES / entry["path"]
    records = read_records(path, entry["compression"].replace("none", ""))
    raw = cf.load_tfrecord(path, features="raw")
    assert len(raw) == entry["record_count"]
    assert batches(raw.take(10)) == records[:10]
    if entry["proto"].startswith("other"):
        with pytest.raises(cf.DataError, match="neither an Example nor a SequenceExample"):
            cf.load_tfrecord(path)
    else:
        loader = cf.Loader(cf.load_tfrecord(path, batch_size=2000))
        assert samples(loader) == by_protobuf(records)
