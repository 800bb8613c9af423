"""The name, dtype and shape of each feature, as a survey shows them. Needs no TensorFlow."""

from typing import NamedTuple

from crossfeed.loaders.tfrecord.parsing import expectations as expect
from crossfeed.loaders.tfrecord.parsing.survey import Key, Survey
from crossfeed.loaders.tfrecord.protos import FLOATS, INTEGERS
from crossfeed.loaders.tfrecord.stored_format import (
    DESCRIPTION_KEY,
    NATIVE_DTYPES,
    NUMBERS,
    SHAPE_PREFIX,
    ArrayType,
    read_description,
)

LIST_PREFIX = "feature_lists/"


class FeatureType(NamedTuple):
    dtype: str
    """A key of `NUMBERS`, or "string"."""
    shape: tuple[int | None, ...]
    """The shape of one sample, with None where records differ."""
    stored: ArrayType | None = None
    """Set if `write_tfrecord` described the feature."""


def feature_names(survey: Survey) -> dict[str, Key]:
    """Names each feature. A feature list gets a prefix only if a context feature has its name."""
    return {
        LIST_PREFIX * (key.in_lists and Key(key.name) in survey.features) + key.name: key
        for key in sorted(survey.features)
        if not key.name.startswith(DESCRIPTION_KEY)
    }


def key_of(survey: Survey, name: str) -> Key:
    found = (key for key in (Key(name), Key(name, True)) if key in survey.features)
    return next(found, Key(name.removeprefix(LIST_PREFIX), name.startswith(LIST_PREFIX)))


def infer(survey: Survey, key: Key) -> FeatureType:
    """Infers a feature's type. Raises `DataError` if no shape can express how records differ."""
    stored = _stored_type(survey, key)
    if stored is None:
        return infer_values(survey, key)
    return FeatureType(stored.dtype, _stored_shape(survey, key, stored), stored)


def infer_values(survey: Survey, key: Key) -> FeatureType:
    """Infers the type of the feature's own values, whatever array they may stand for."""
    facts = survey.facts(key)
    dtype = NATIVE_DTYPES[expect.one_kind(survey, key) or FLOATS]
    outer = facts.constant("steps" if key.in_lists else "values")
    if facts.missing and outer:
        outer = None
    steps, width = ((outer,), facts.constant("values")) if key.in_lists else ((), outer)
    return FeatureType(dtype, steps if width == 1 else (*steps, width))


def _stored_type(survey: Survey, key: Key) -> ArrayType | None:
    seen = {
        read_description(text, place).get(key.name): place
        for text, place in survey.descriptions.items()
    }
    if key.in_lists:  # This version describes none, and any other has been refused by now.
        return None
    if undescribed := survey.facts(Key(DESCRIPTION_KEY)).missing:
        seen.setdefault(None, undescribed)
    if len(seen) > 1:
        (one, here), (other, there) = list(seen.items())[:2]
        plain = "a plain feature or absent"
        problem = f"is {other or plain}, but {one or plain} in {here}"
        raise expect.unfit(there, key, problem, "Load such files apart, or leave it out.")
    return next(iter(seen), None)


def _stored_shape(survey: Survey, key: Key, stored: ArrayType) -> tuple[int | None, ...]:
    if stored.rank == 0:
        return ()
    if stored.rank == 1:
        size = survey.facts(key).constant("bytes" if stored.is_raw else "values")
        return (size and size // (NUMBERS[stored.dtype].itemsize if stored.is_raw else 1),)
    shapes = Key(SHAPE_PREFIX + key.name)
    expect.kind(survey, shapes, INTEGERS)
    expect.present(survey, shapes)
    expect.exactly(survey, shapes, "values", stored.rank)
    facts, axes = survey.facts(shapes), [f"axis {axis}" for axis in range(stored.rank)]
    for axis in axes:
        for size, place in facts.extremes(axis):
            if size < 0:
                raise expect.unfit(place, key, "has a negative size", "Write the file again.")
    return tuple(map(facts.constant, axes))
