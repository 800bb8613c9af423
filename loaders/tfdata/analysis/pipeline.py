"""Answers a loader's questions about any dataset, by analysing what is chained in it."""

import functools
from collections.abc import Iterable, Sequence

import tensorflow as tf

from crossfeed.loaders.core.fingerprint import Fact
from crossfeed.loaders.core.ordering.order import Seed
from crossfeed.loaders.core.ordering.seeking import Link, Seek
from crossfeed.loaders.tfdata.analysis import determinism, fingerprint, seeking
from crossfeed.loaders.tfdata.epoch_variable import random_variables


class DatasetPipeline:
    """Implements `Pipeline` for a `tf.data.Dataset`. Each analysis is made when first needed."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.last_stage = dataset
        tracing = not tf.executing_eagerly()
        self.cardinality = int(tf.data.UNKNOWN_CARDINALITY if tracing else dataset.cardinality())

    @functools.cached_property
    def links(self) -> dict[tf.data.Dataset, Link | None]:
        return seeking.links(self.last_stage)

    @functools.cached_property
    def is_opaque(self) -> bool:
        return determinism.is_opaque(self.last_stage)

    def obstacles(self) -> list[str]:
        return determinism.reasons(self.last_stage)

    def seeds(self) -> Sequence[Seed]:
        return random_variables(self.last_stage)

    def facts(self, version: int) -> Iterable[Fact]:
        return fingerprint.facts(self.last_stage, version)

    def seek(self, position: int) -> Seek | None:
        return seeking.seek(self.last_stage, position)
