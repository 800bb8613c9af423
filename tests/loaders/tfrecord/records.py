"""Write and read records with TensorFlow and protobuf alone, as the answers to compare with."""

import gzip
import zlib
from functools import partial

import numpy as np
import tensorflow as tf

import crossfeed as cf
from tests.support import aged, batches

COMPRESSIONS = ("", "GZIP", "ZLIB")
COMPRESS = {"": bytes, "GZIP": partial(gzip.compress, mtime=0), "ZLIB": zlib.compress}
ID = {"id": tf.io.FixedLenFeature([], tf.int64)}


def feature(values):
    """None is of no kind. A list gets the kind of its values, and a string names an empty kind."""
    message = tf.train.Feature()
    if isinstance(values, str):
        getattr(message, values).SetInParent()
    elif values:
        kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0])]
        getattr(message, kind).value.extend(values)
    return message


def example(lists=None, **features):
    context = tf.train.Features(feature={name: feature(each) for name, each in features.items()})
    if lists is None:
        return tf.train.Example(features=context).SerializeToString(deterministic=True)
    steps = {name: {"feature": [*map(feature, each)]} for name, each in lists.items()}
    message = tf.train.SequenceExample(context=context, feature_lists={"feature_list": steps})
    return message.SerializeToString(deterministic=True)


def write_records(path, records, compression=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return aged(path)


def read_records(path, compression=""):
    return list(tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator())


def write_ids(folder, counts, compression=""):
    """Files of these many records, whose "id" counts on from file to file."""
    starts = np.cumsum([0, *counts]).tolist()
    for number, count in enumerate(counts):
        records = [example(id=[starts[number] + each]) for each in range(count)]
        write_records(folder / f"{number}.tfrecord", records, compression)
    return folder


def ids(dataset):
    return [each for batch in batches(dataset) for each in np.ravel(batch["id"]).tolist()]


def as_lists(value):
    """A dense or ragged array as nested lists."""
    if isinstance(value, cf.Ragged):
        rows, splits = as_lists(value.values), value.row_splits.tolist()
        return [rows[splits[row] : splits[row + 1]] for row in range(len(splits) - 1)]
    return value if isinstance(value, bytes) else value.tolist()


def samples(dataset, batched=True):
    """Each sample as a dict of nested lists."""
    found = [{name: as_lists(each) for name, each in batch.items()} for batch in batches(dataset)]
    if not batched:
        return found
    rows = ((batch, zip(*batch.values(), strict=True)) for batch in found)
    return [dict(zip(names, row, strict=True)) for names, each in rows for row in each]


def by_protobuf(records):
    """What the records must load as: an axis of values goes only if it always has one value."""

    def values(message):
        kind = message.WhichOneof("kind")
        return list(getattr(message, kind).value) if kind else []

    messages = [tf.train.SequenceExample.FromString(record) for record in records]
    context = {name for each in messages for name in each.context.feature}
    columns = {}
    for name in context:
        rows = [values(each.context.feature[name]) for each in messages]
        columns[name] = [row[0] for row in rows] if {*map(len, rows)} == {1} else rows
    for name in {name for each in messages for name in each.feature_lists.feature_list}:
        rows = [[*map(values, each.feature_lists.feature_list[name].feature)] for each in messages]
        if {len(step) for row in rows for step in row} == {1}:
            rows = [[step[0] for step in row] for row in rows]
        columns["feature_lists/" * (name in context) + name] = rows
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
