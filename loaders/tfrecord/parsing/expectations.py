"""Check what a survey found against what a column needs, naming a record that does not fit."""

from crossfeed.errors import DataError
from crossfeed.loaders.tfrecord.framing import Place
from crossfeed.loaders.tfrecord.parsing.survey import Key, Survey

_UNITS = {"values": "values", "bytes": "bytes in a value", "steps": "steps"}


def unfit(place: Place, key: Key, problem: str, remedy: str = "Correct features=.") -> DataError:
    return DataError(f"{place}: {key} {problem}. {remedy}")


def examples(survey: Survey) -> None:
    if survey.foreign:
        raise DataError(
            f"{survey.foreign}: it is neither an Example nor a SequenceExample that TensorFlow "
            'can read in full. Pass features="raw" to get the bytes of each record.'
        )


def one_kind(survey: Survey, key: Key) -> str | None:
    """Returns the feature's kind, or None if it never has one. Raises if it has several."""
    kinds = list(survey.facts(key).kinds.items())
    if len(kinds) > 1:
        first, second = kinds[:2]
        raise unfit(
            second[1],
            key,
            f"is of kind {second[0]}, but of kind {first[0]} in {first[1]}",
            "Write it with one kind, or leave it out with features=.",
        )
    return kinds[0][0] if kinds else None


def kind(survey: Survey, key: Key, wanted: str) -> None:
    found = one_kind(survey, key)
    if found not in (None, wanted):
        place = survey.facts(key).kinds[str(found)]
        raise unfit(place, key, f"is of kind {found}, not {wanted}")


def in_context(survey: Survey, key: Key, prefix: str) -> None:
    """Refuses a feature list asked for as a plain feature, which tf.io would take to be absent."""
    as_list = survey.features.get(Key(key.name, True))
    if as_list and key not in survey.features:
        _, place = as_list.extremes("steps")[0]
        remedy = f"With scan=False, name it {prefix + key.name!r}."
        raise unfit(place, key, "is a feature list", remedy)


def present(survey: Survey, key: Key) -> None:
    if place := survey.facts(key).missing:
        remedy = "Check the name, or give it a spec that allows that, such as tf.io.RaggedFeature."
        raise unfit(place, key, "is missing", remedy)


def exactly(survey: Survey, key: Key, measure: str, wanted: int) -> None:
    for size, place in survey.facts(key).extremes(measure):
        if size != wanted:
            raise unfit(place, key, f"has {size} {_UNITS[measure]}, not {wanted}")


def multiple(survey: Survey, key: Key, measure: str, unit: int) -> None:
    for size, place in survey.facts(key).divisors.get(measure, ()):
        if unit and size % unit:
            raise unfit(place, key, f"has {size} {_UNITS[measure]}, not a multiple of {unit}")
