"""Decide the columns, from the `features` argument and a survey of the records."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from crossfeed.errors import DataError, listing
from crossfeed.loaders.tfrecord.parsing import expectations as expect
from crossfeed.loaders.tfrecord.parsing.array_columns import Array, RawArrays, stored_array
from crossfeed.loaders.tfrecord.parsing.columns import KINDS, TF_SPECS, Column, Specified, Values
from crossfeed.loaders.tfrecord.parsing.features import EncodedImage, RawArray
from crossfeed.loaders.tfrecord.parsing.image_columns import (
    ImageDecoder,
    ImagesOfAnySize,
    ImagesOfOneSize,
)
from crossfeed.loaders.tfrecord.parsing.inference import (
    LIST_PREFIX,
    feature_names,
    infer,
    infer_values,
    key_of,
)
from crossfeed.loaders.tfrecord.parsing.survey import Key, Survey
from crossfeed.loaders.tfrecord.protos import BYTES

Requests = dict[Any, Any]
"""A spec, or None to infer one, for each name. The name `...` stands for all other features."""


def requests_from(features: Any, scan: bool) -> Requests | None:
    """Checks the `features` argument, and returns it as a dict, or None for raw records."""
    if isinstance(features, str | bytes) or not isinstance(features, Iterable | None):
        if features == "raw":
            return None
        raise TypeError(f'features must be a list of names, a dict or "raw", got {features!r}')
    if features is None:
        features = [...]
    requests = dict(features) if isinstance(features, Mapping) else dict.fromkeys(features)
    if not requests:
        raise ValueError("features is empty. Leave it out to read every feature.")
    for name, spec in requests.items():
        if not (isinstance(name, str) or (name is ... and spec is None)):
            raise TypeError(f"A name in features must be a str, or ... with None; got {name!r}")
        if not (spec is None or isinstance(spec, (*TF_SPECS, RawArray, EncodedImage))):
            raise TypeError(
                f"features[{name!r}] must be a tf.io feature spec, a RawArray, an EncodedImage "
                f"or None, got {spec!r}"
            )
        if isinstance(spec, TF_SPECS) and tf.as_dtype(spec.dtype) not in KINDS:
            raise ValueError(
                f"features[{name!r}] must be of float32, int64 or string, got {spec!r}"
            )
        if isinstance(spec, TF_SPECS) and None in list(getattr(spec, "shape", ())):
            raise ValueError(
                f"features[{name!r}] needs a complete shape, got {spec!r}. "
                "Use tf.io.RaggedFeature for lengths that vary."
            )
        if spec is None and not scan:
            raise ValueError("scan=False infers nothing: features must give a spec for each name.")
    return requests


def check_columns(columns: Mapping[str, Column], survey: Survey) -> None:
    """Raise `DataError` if a surveyed record cannot be read as these columns."""
    expect.examples(survey)
    for column in columns.values():
        for key in column.specs():
            expect.in_context(survey, key, LIST_PREFIX)
        column.check(survey)


@dataclass
class Schema:
    survey: Survey
    """Empty if the files were not scanned."""
    file_names: Sequence[str]
    max_bytes: int

    def columns(self, requests: Requests) -> dict[str, Column]:
        expect.examples(self.survey)
        keys = {name: key_of(self.survey, name) for name in requests if name is not ...}
        if len(set(keys.values())) < len(keys):
            raise ValueError(f"features names one feature list twice, among {list(keys)}")
        if ... in requests:
            named = set(keys.values())
            keys |= {
                name: key for name, key in feature_names(self.survey).items() if key not in named
            }
        if not keys:
            raise self._nothing_to_infer()
        columns = {name: self._column(key, requests.get(name)) for name, key in keys.items()}
        check_columns(columns, self.survey)
        return columns

    def _column(self, key: Key, spec: Any) -> Column:
        if spec is None:
            if key not in self.survey.features:
                raise self._unknown(key)
            inferred = infer(self.survey, key)
            if inferred.stored:
                return stored_array(key, inferred.stored, inferred.shape)
            return Values.of(key, inferred)
        if isinstance(spec, TF_SPECS):
            return Specified(key, spec)
        strings = Values(key, BYTES, 1)
        if None in spec.shape:
            if key.in_lists:
                raise ValueError(f"{key} has many values in a record, so {spec} needs one size.")
        elif key in self.survey.features:
            strings = replace(Values.of(key, infer_values(self.survey, key)), kind=BYTES)
        if isinstance(spec, EncodedImage):
            decoder = ImageDecoder(strings, spec, self.file_names, self.max_bytes)
            return ImagesOfOneSize(decoder) if spec.size else ImagesOfAnySize(decoder)
        if None in spec.shape:
            return Array(key, spec.dtype, spec.shape, BYTES, is_raw=True)
        return RawArrays(strings, spec.dtype, spec.shape)

    def _unknown(self, key: Key) -> DataError:
        known = listing([*map(repr, feature_names(self.survey))], most=50) or "none"
        return DataError(f"No record in {self._files} has the {key}. They have: {known}.")

    def _nothing_to_infer(self) -> DataError:
        if self.survey.first is None:
            return DataError(f"There is no record in {self._files}. Check the paths.")
        return DataError(f'No record in {self._files} has a feature. Pass features="raw".')

    @property
    def _files(self) -> str:
        return listing([*map(repr, self.file_names)], most=3)
