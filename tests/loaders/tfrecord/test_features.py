"""`features=` selects, overrides and decodes."""

import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import crossfeed as cf
from tests.loaders.arrays.test_masks import CLASSES, with_palette
from tests.loaders.tfrecord.records import example, samples, write_records
from tests.support import assert_same, batches, counting, joined

Fixed, Sequence = tf.io.FixedLenFeature, tf.io.FixedLenSequenceFeature
RECORDS = [
    example({"steps": [[1, 2]]}, id=[0], grid=[1.0, 2.0, 3.0, 4.0], some=[5], at=[2], raw=[b"ab"]),
    example({"steps": [[3, 4], [5, 6]]}, id=[1], grid=[5.0, 6.0, 7.0, 8.0], raw=[b"cdef"]),
]
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 4, 6, 3), np.uint8)
either_reader = pytest.mark.parametrize("graph_only", [False, True])


@pytest.fixture
def path(tmp_path):
    return write_records(tmp_path / "a.tfrecord", RECORDS)


def encoded(pixels, kind="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind)
    return buffer.getvalue()


def test_names_select_and_the_rest_can_be_added(path):
    assert samples(cf.load_tfrecord(path, features=["id"]), False) == [{"id": 0}, {"id": 1}]
    spec = cf.load_tfrecord(path, features={"grid": Fixed([2, 2], "float32"), ...: None})
    assert sorted(spec.element_spec) == ["at", "grid", "id", "raw", "some", "steps"]
    assert spec.element_spec["grid"].shape == [2, 2]


@pytest.mark.parametrize("scan", [True, False])
def test_specs_mean_what_they_do_in_tensorflow(path, scan):
    context = {
        "grid": Fixed([2, 2], tf.float32),
        "some": Fixed([], tf.int64, default_value=-1),
        "nowhere": Fixed([], tf.string, default_value=b"?"),
        "at": tf.io.VarLenFeature(tf.int64),
        "id": Sequence([], tf.int64, allow_missing=True),
        "alias": tf.io.RaggedFeature(tf.string, value_key="raw"),
        "sparse": tf.io.SparseFeature("at", "at", tf.int64, 4),
    }
    lists = {"feature_lists/steps": Sequence([2], tf.int64)}
    padded = np.array([[[1, 2], [0, 0]], [[3, 4], [5, 6]]])
    expected = tf.io.parse_example(RECORDS, context) | {"feature_lists/steps": padded}
    (found,) = batches(cf.load_tfrecord(path, features=context | lists, batch_size=2, scan=scan))
    assert_same(found, cf.testing.to_numpy(expected))
    singly = batches(cf.load_tfrecord(path, features=context, scan=scan))
    expected = [tf.io.parse_single_example(record, context) for record in RECORDS]
    assert_same(singly, cf.testing.to_numpy(expected))


def test_raw_arrays(tmp_path):
    frames = counting(3, 2, 2, 3, dtype="uint32")
    records = [
        example(
            {"clip": [[frame.tobytes()] for frame in pair[:number]]},
            one=[pair[0].tobytes()],
            two=[frame.tobytes() for frame in pair],
            rows=[pair[0, :number].tobytes()],
        )
        for number, pair in enumerate(frames)
    ]
    features = dict.fromkeys(["one", "two", "clip"], cf.RawArray("uint32", (2, 3)))
    features["rows"] = cf.RawArray(tf.uint32, (None, 3))
    expected = [
        {"one": pair[0], "two": pair, "clip": pair[:number], "rows": pair[0][:number]}
        for number, pair in enumerate(frames.tolist())
    ]
    path = write_records(tmp_path / "a", records)
    assert samples(cf.load_tfrecord(path, features=features, batch_size=2)) == expected
    assert samples(cf.load_tfrecord(path, features=features), False) == expected


@either_reader
def test_images(tmp_path, graph_only):
    deep = counting(3, 2, 2, dtype="uint16") * 5000
    records = [
        example(
            png=[encoded(pixels)],
            jpeg=[encoded(pixels, "JPEG")],
            sized=[encoded(pixels[: number + 1, :, 0])],
            frames=[encoded(pixels)] * number or "bytes_list",
            deep=[encoded(deep[number])],
        )
        for number, pixels in enumerate(PIXELS)
    ]
    features = dict.fromkeys(["png", "jpeg", "frames"], cf.EncodedImage((4, 6)))
    features |= {"sized": cf.EncodedImage(), "deep": cf.EncodedImage((2, 2), 1, "uint16")}
    path = write_records(tmp_path / "a", records)
    found = samples(cf.load_tfrecord(path, features=features, batch_size=2, graph_only=graph_only))
    assert found == [
        {
            "png": pixels.tolist(),
            "jpeg": np.asarray(Image.open(io.BytesIO(encoded(pixels, "JPEG")))).tolist(),
            "sized": pixels[: number + 1, :, [0, 0, 0]].tolist(),
            "frames": [pixels.tolist()] * number,
            "deep": deep[number, ..., None].tolist(),
        }
        for number, pixels in enumerate(PIXELS)
    ]


def test_the_classes_of_a_mask_with_a_palette(tmp_path):
    image, stream = with_palette(CLASSES), io.BytesIO()
    image.save(stream, "PNG")
    path = write_records(tmp_path / "a", [example(x=[stream.getvalue()])] * 3)

    def read(channels, **options):
        features = {"x": cf.EncodedImage((2, 2), channels)}
        return joined(cf.load_tfrecord(path, features=features, batch_size=2, **options))["x"][2]

    assert_same(read("index"), CLASSES[..., None])
    with pytest.warns(cf.DataWarning, match="channels='index'") as caught:
        assert_same(read(1)[..., 0], np.asarray(image.convert("L")))
    assert len(caught) == 1
    for graph_only in (False, True):
        assert_same(read(3, graph_only=graph_only), np.asarray(image.convert("RGB")))
    with pytest.raises(ValueError, match="without graph_only"):
        read("index", graph_only=True)
    with pytest.warns(cf.DataWarning, match="has a palette"):
        assert_same(read(1, graph_only=True), tf.io.decode_png(stream.getvalue(), 1).numpy())


@either_reader
@pytest.mark.parametrize(("stored", "wanted"), [("uint8", "uint16"), ("uint16", "uint8")])
def test_an_image_never_changes_its_depth(tmp_path, graph_only, stored, wanted):
    path = write_records(tmp_path / "a", [example(x=[encoded(counting(2, 2, dtype=stored))])])
    features = {"x": cf.EncodedImage(channels=1, dtype=wanted)}
    error = tf.errors.InvalidArgumentError if graph_only else cf.DataError
    with pytest.raises(error, match=f"not {wanted}"):
        batches(cf.load_tfrecord(path, features=features, graph_only=graph_only))


@pytest.mark.parametrize("compression", ["", "GZIP"])
@pytest.mark.parametrize(
    ("data", "message"),
    [(b"text", "neither JPEG nor PNG"), (encoded(PIXELS[0, :2]), r"size is \(2, 6\), not \(4, 6")],
    ids=["no image", "size"],
)
def test_a_bad_image_names_its_record(tmp_path, compression, data, message):
    good = example(x=[encoded(PIXELS[0])])
    write_records(tmp_path / "a.tfrecord", [good], compression)
    write_records(tmp_path / "b.tfrecord", [good, example(x=[data])], compression)
    dataset = cf.load_tfrecord(tmp_path, features={"x": cf.EncodedImage((4, 6))}, shuffle=True)
    with pytest.raises(
        cf.DataError, match=f"b.tfrecord', record 1 at offset {len(good) + 16}"
    ) as e:
        batches(dataset)
    assert e.match(message)


@either_reader
def test_other_payloads_are_read_raw_only(tmp_path, graph_only):
    # Field 3 holds a string: protobuf, and so TensorFlow, would take it for an empty Example.
    records = [example(x=[1]), b"\x1a\x02hi", b"", b"\xff\0"]
    path = write_records(tmp_path / "a", records)
    raw = cf.load_tfrecord(path, features="raw", batch_size=3, graph_only=graph_only)
    assert joined(raw).tolist() == records
    optional = {"x": Fixed([], tf.int64, default_value=0)}
    for options in ({}, {"features": optional}, {"features": optional, "scan": graph_only}):
        with pytest.raises(cf.DataError, match=r"record 1 at .*neither an Example"):
            batches(cf.load_tfrecord(path, graph_only=graph_only, **options))


@pytest.mark.parametrize("scan", [True, False])
@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"id": Fixed([], tf.float32)}, "record 0 .*'id' is of kind int64_list, not float_list"),
        ({"grid": Fixed([3], tf.float32)}, "record 0 .*has 4 values, not 3"),
        ({"some": Fixed([], tf.int64)}, "record 1 .*'some' is missing"),
        ({"grid": Sequence([3], tf.float32, True)}, "not a multiple of 3"),
        ({"raw": cf.RawArray("uint8", [2])}, "record 1 .*has 4 bytes in a value, not 2"),
        ({"raw": cf.RawArray("int32", [None])}, "record 0 .*not a multiple of 4"),
        ({"x": tf.io.SparseFeature("raw", "id", tf.int64, 9)}, "'raw' is of kind bytes_list"),
        ({"id": cf.EncodedImage()}, "not bytes_list"),
        ({"nowhere": cf.RawArray("uint8", [2])}, "'nowhere' is missing"),
    ],
)
def test_specs_that_do_not_fit(path, scan, features, message):
    with pytest.raises(cf.DataError, match=message):
        batches(cf.load_tfrecord(path, features=features, scan=scan))


@pytest.mark.parametrize(
    "spec", [tf.io.VarLenFeature(tf.int64), tf.io.RaggedFeature(tf.int64, value_key="steps")]
)
def test_an_unscanned_feature_list_is_not_taken_for_absent(path, spec):
    name = "alias" if isinstance(spec, tf.io.RaggedFeature) else "steps"
    with pytest.raises(cf.DataError, match="'steps' is a feature list"):
        batches(cf.load_tfrecord(path, features={name: spec}, scan=False))


def test_an_unknown_name_lists_the_known_ones(path):
    with pytest.raises(cf.DataError, match=r"feature 'ID'\. They have: 'at', 'grid', 'id'"):
        cf.load_tfrecord(path, features=["ID"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"features": "id"}, TypeError, "list of names"),
        ({"features": []}, ValueError, "empty"),
        ({"features": [1]}, TypeError, "must be a str"),
        ({"features": {"id": tf.int64}}, TypeError, "feature spec"),
        ({"features": {"id": Fixed([], tf.int32)}}, ValueError, "float32, int64 or string"),
        ({"features": {"id": Fixed([None], tf.int64)}}, ValueError, "RaggedFeature"),
        ({"features": ["steps", "feature_lists/steps"]}, ValueError, "twice"),
        ({"scan": False}, ValueError, "infers nothing"),
        ({"graph_only": True, "skip_damaged": True}, ValueError, "needs Python"),
        ({"shuffle_buffer": 0}, ValueError, "shuffle_buffer"),
        ({"limits": 5}, TypeError, "limits"),
    ],
)
def test_bad_arguments(path, options, error, message):
    with pytest.raises(error, match=message):
        cf.load_tfrecord(path, **options)


def test_bad_decoders():
    for dtype in (">f4", "S3", None):
        with pytest.raises(ValueError, match="dtype"):
            cf.RawArray(dtype, [1])
    with pytest.raises(TypeError, match="shape"):
        cf.RawArray("uint8", [2, None])
    with pytest.raises(ValueError, match="size"):
        cf.EncodedImage((1, 2, 3))
