"""`load_tfds`: any prepared TFDS dataset, in this package's order."""

import tensorflow as tf

from crossfeed.loaders import arguments
from crossfeed.loaders.core.collate import Collator
from crossfeed.loaders.core.fingerprint import Call, Fingerprint
from crossfeed.loaders.core.ordering.order import Order, Shuffle
from crossfeed.loaders.core.plan import Plan, Reading
from crossfeed.loaders.images import tfds_builders
from crossfeed.loaders.images.tfds_builders import Location
from crossfeed.loaders.images.tfds_records import SplitRecords
from crossfeed.loaders.limits import Limits, checked_limits
from crossfeed.loaders.tfdata import annotations
from crossfeed.loaders.tfdata.dataset import plan_dataset
from crossfeed.loaders.torch_keywords import translating_torch_keywords

_NEEDS_PYTHON = annotations.Indivisible(
    "reads ArrayRecord files, which needs Python. Prepare the dataset with file_format='tfrecord'"
)


@translating_torch_keywords
def load_tfds(
    source: Location,
    split: str = "train",
    *,
    data_dir: Location | None = None,
    download: bool = True,
    batch_size: int | None = None,
    drop_remainder: bool = False,
    shuffle: Shuffle = False,
    seed: int | None = None,
    num_shards: int = 1,
    shard_index: int = 0,
    limits: Limits | None = None,
) -> tf.data.Dataset:
    """Loads one split, decoded as TFDS decodes it, with a known length and a uniform shuffle.

        dataset = load_tfds("imdb_reviews", "train[:80%]", batch_size=32, shuffle=True)

    Args:
        source: A TFDS name, or the folder of a prepared dataset.
        split: A split's name, or TFDS's notation for slices and sums of them.
        data_dir: As in TFDS.
        download: Let TFDS download and prepare a named dataset that is not there yet.
        batch_size: Features whose shape varies are batched as ragged tensors.
        drop_remainder, shuffle, seed, num_shards, shard_index: As in `Batches`. All ranks must pass
            the same `seed`, or their shards overlap.
    """
    order = Order(batch_size, drop_remainder, shuffle, seed, num_shards, shard_index)
    limits = checked_limits(limits)
    arguments.flag("download", download)
    if not isinstance(split, str):
        raise TypeError(f"split must be a string, got {split!r}")
    if (folder := tfds_builders.local_folder(source)) is None:
        builder = tfds_builders.builder_named(str(source), data_dir, download)
    elif prepared := tfds_builders.prepared_in(folder):
        builder = tfds_builders.builder_in(prepared)
    else:
        raise FileNotFoundError(f"{str(folder)!r} has no dataset_info.json, as TFDS writes it.")
    records, features = SplitRecords(builder, split, limits), builder.info.features
    records.open()

    threads = limits.thread_count

    def decoded(serialized: tf.data.Dataset) -> tf.data.Dataset:
        examples = serialized.map(
            features.deserialize_example, num_parallel_calls=threads, deterministic=True
        )
        if batch_size is None:
            return examples
        return _batched(examples, batch_size, bool(drop_remainder))

    call = Call("tfds", {"records": records.spans, "features": repr(features)})
    fingerprint = Fingerprint(records.files, (call,), ("tfds", *call.arguments.values()))
    reading = Reading(records, Collator(records.structure), threads)
    parts = records.parts(order)
    division = parts.division(decoded) if parts else _NEEDS_PYTHON
    plan = Plan(fingerprint, order, records.size, reading=reading)
    return plan_dataset(plan, decoded, stage_batches=True, division=division)


def _batched(dataset: tf.data.Dataset, size: int, drop: bool) -> tf.data.Dataset:
    if any(isinstance(spec, tf.data.DatasetSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        raise ValueError(
            "Each example holds a nested dataset, which cannot be batched. Leave out batch_size, "
            "and batch after a flat_map over the nested one."
        )
    return dataset.ragged_batch(size, drop_remainder=drop)
