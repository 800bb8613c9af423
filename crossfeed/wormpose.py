"""Read and write the training files of WormPose (https://github.com/iteal/wormpose).

They are GZIP files of Examples. `data` holds the bytes of a uint8 image. `label0` and `label1`
hold the centreline angles for the two choices of head and tail.
"""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders import arguments
from crossfeed.loaders.arrays.compiled.in_memory import convert
from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.core.conversion import Rescale
from crossfeed.loaders.core.fingerprint import Call
from crossfeed.loaders.core.ordering.order import ENDLESS, Order
from crossfeed.loaders.files.finding.find import Paths
from crossfeed.loaders.tfdata import exceptions
from crossfeed.loaders.tfdata.python_call import call_python
from crossfeed.loaders.tfdata.raw_ops import map_directly
from crossfeed.loaders.tfrecord.load import load_tfrecord
from crossfeed.loaders.tfrecord.parsing.features import RawArray
from crossfeed.loaders.tfrecord.protos import BYTES, FLOATS
from crossfeed.loaders.tfrecord.records import ReadOptions, Records
from crossfeed.loaders.tfrecord.writing.encoding import serialize
from crossfeed.loaders.tfrecord.writing.writer import TFRecordWriter

__all__ = ["TfrecordLabeledDataWriter", "get_tfrecord_dataset", "read"]

_LABELS = ("label0", "label1")
_FLOAT = np.dtype(np.float32)
_TO_UNIT_RANGE = Rescale(_FLOAT, (0, 255), target=(0, 1))


def get_tfrecord_dataset(
    filenames: Paths,
    image_shape: tuple[int, int],
    batch_size: int,
    theta_dims: int,
    is_train: bool,
    *,
    seed: int | None = None,
) -> tf.data.Dataset:
    """Loads batches of `(images, labels)`. For training they are shuffled and endless.

    Images are (batch, height, width, 1) float32, divided by 255. Labels are (batch, 2, theta_dims).
    """
    shape = (*arguments.integer_pair("image_shape", image_shape, 1), 1)
    features = {"data": RawArray("uint8", shape), **_label_specs(theta_dims)}
    order = Order(
        batch_size=arguments.integer("batch_size", batch_size, 1),
        shuffle=arguments.flag("is_train", is_train),
        seed=seed,
    )
    records, repeats = Records(filenames, features, ReadOptions()), ENDLESS if is_train else 1
    threads = records.options.limits.thread_count
    # The page faults of a fresh float32 batch would cost more than the division.
    buffers = BufferPool(spare=threads + 2)

    def scaled(pixels: NDArray[np.uint8]) -> Any:
        convert(pixels, images := buffers.empty(pixels.shape, _FLOAT), _TO_UNIT_RANGE)
        return images

    def to_pair(batch: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        labels = tf.stack([batch[name] for name in _LABELS], axis=1)
        (images,) = call_python(scaled, [batch["data"]], [tf.float32])
        return tf.ensure_shape(images, batch["data"].shape), labels

    call = Call("wormpose", {"is_train": bool(is_train)})
    fingerprint = records.fingerprint(order, repeats)
    plan = records.plan(fingerprint.then(call, ("wormpose", fingerprint.version_1)), order, repeats)
    return records.dataset(plan, lambda batches: map_directly(batches, to_pair, threads))


def read(
    filename: str | os.PathLike[str], theta_dims: int
) -> Iterator[tuple[tf.Tensor, list[tf.Tensor]]]:
    """Yields each record as tensors `(image, [label0, label1])`. The uint8 image must be square."""
    features = {"data": RawArray("uint8", [None]), **_label_specs(theta_dims)}
    records = load_tfrecord(filename, features=features, scan=False)
    try:
        for number, record in enumerate(records):
            size = len(record["data"])
            side = math.isqrt(size)
            if side * side != size:
                raise DataError(
                    f"{os.fspath(filename)!r}, record {number}: an image of {size} bytes is not "
                    "square. Read the file with get_tfrecord_dataset, which takes the shape."
                )
            yield tf.reshape(record["data"], (side, side)), [record[name] for name in _LABELS]
    except tf.errors.OpError as error:
        raise exceptions.original(error) from None


class TfrecordLabeledDataWriter(TFRecordWriter):
    """Writes examples such as `{"image_data": image, "label_data": labels}`, in a `with` block.

    `labels` is the pair `(label0, label1)`. The file appears when the block ends without an error.
    """

    def __init__(self, filename: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        super().__init__(filename, compression="GZIP", overwrite=overwrite)

    def _serialize(self, example: Mapping[str, Any]) -> bytes:
        image = np.asarray(example["image_data"])
        if image.dtype != np.uint8:
            raise TypeError(f"image_data must be uint8, got {image.dtype}")
        labels = [np.asarray(label, np.float32) for label in example["label_data"]]
        shapes = [label.shape for label in labels]
        if len(labels) != 2 or labels[0].ndim != 1 or shapes[0] != shapes[1]:
            raise ValueError(f"label_data must be two vectors of one length, got shapes {shapes}")
        angles = {name: (FLOATS, label) for name, label in zip(_LABELS, labels, strict=True)}
        return serialize({"data": (BYTES, [image.tobytes()]), **angles})


def _label_specs(theta_dims: int) -> dict[str, Any]:
    size = arguments.integer("theta_dims", theta_dims, 1)
    return dict.fromkeys(_LABELS, tf.io.FixedLenFeature([size], tf.float32))
