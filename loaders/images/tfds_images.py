"""Open a TFDS classification dataset as a `Collection`."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from crossfeed.errors import DataError
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.images.collection import Collection, Encoded, Split
from crossfeed.loaders.images.store import digest
from crossfeed.loaders.images.tfds_builders import tfds_offline
from crossfeed.loaders.images.tfds_records import SplitRecords
from crossfeed.loaders.limits import Limits

_HELD_OUT = ("test", "validation", "val", "valid")
_UNLABELLED = -1


def open_tfds(builder: Any, limits: Limits) -> Collection:
    info = builder.info
    with tfds_offline() as tfds:
        keys = (
            _key(info, tfds.features.Image, 0, "image"),
            _key(info, tfds.features.ClassLabel, 1, "label"),
        )
    image, label = (info.features[key] for key in keys)
    if "train" not in info.splits or not info.splits["train"].num_examples:
        raise _no_image_set(info, f"has no training examples; its splits are {list(info.splits)}")
    if np.dtype(image.np_dtype).kind != "u" or len(image.shape) != 3 or not label.num_classes:
        raise _no_image_set(info, f"has {image} and {label}, not integer pixels and known classes")

    def records_of(split: str) -> SplitRecords:
        return SplitRecords(builder, split, limits)

    chosen = {"train": records_of("train")}
    for held_out in (split for split in _HELD_OUT if split in info.splits):
        if info.splits[held_out].num_examples:
            records = records_of(held_out)
            if _examples(records, keys, np.arange(1))[0].label != _UNLABELLED:
                chosen["test"] = records
                break
    splits = {
        split: Split(
            records.size,
            records.files,
            functools.partial(_labelled, records, keys, label.num_classes),
            digest(keys, records.spans, label.num_classes, list(image.shape)),
        )
        for split, records in chosen.items()
    }
    return Collection(splits, tuple(label.names), tuple(image.shape))


def _key(info: Any, kind: type, place: int, usual: str) -> str:
    features = info.features if hasattr(info.features, "items") else {}
    keys = [key for key, feature in features.items() if isinstance(feature, kind)]
    supervised = (info.supervised_keys or (None, None))[place]
    for key in (supervised, usual, keys[0] if len(keys) == 1 else None):
        if key in keys:
            return str(key)
    raise _no_image_set(info, f"has no single {kind.__name__} among {list(features.keys())}")


def _no_image_set(info: Any, reason: str) -> DataError:
    return DataError(f"The dataset {info.full_name!r} {reason}. Read it with load_tfds.")


def _examples(records: SplitRecords, keys: tuple[str, str], ids: SampleIds) -> list[Encoded]:
    found = []
    for record, place in zip(records.read(ids)[0], records.places(ids), strict=True):
        try:
            features = tf.train.Example.FromString(record).features.feature
            (data,) = features[keys[0]].bytes_list.value
            (label,) = features[keys[1]].int64_list.value
        except (DecodeError, ValueError):
            raise DataError(f"{place} lacks one each of {keys}. Prepare the data again.") from None
        found.append(Encoded(data, label, place))
    return found


def _labelled(
    records: SplitRecords, keys: tuple[str, str], classes: int, ids: SampleIds
) -> list[Encoded]:
    examples = _examples(records, keys, ids)
    for example in examples:
        if not 0 <= example.label < classes:
            raise DataError(
                f"{example.where} has the label {example.label}, outside the {classes} classes. "
                "Read partly labelled data with load_tfds."
            )
    return examples
