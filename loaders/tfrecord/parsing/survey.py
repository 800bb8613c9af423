"""What the features of many records have in common, and where each extreme was first seen."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from crossfeed.errors import DataError
from crossfeed.loaders.tfrecord.framing import Place, Record
from crossfeed.loaders.tfrecord.protos import BYTES, INTEGERS, parse_example
from crossfeed.loaders.tfrecord.stored_format import DESCRIPTION_KEY, MAX_AXES, SHAPE_PREFIX

MAX_FEATURES = 2**16
_MAX_DESCRIPTIONS = 256
_REMEMBERED_OUTLINES = 1024
_OWN_PREFIX = DESCRIPTION_KEY.encode()


class Key(NamedTuple):
    name: str
    in_lists: bool = False
    """Whether it names one of a SequenceExample's feature lists."""

    def __str__(self) -> str:
        return f"feature {'list ' * self.in_lists}{self.name!r}"


Extreme = tuple[int, Place]


@dataclass
class Facts:
    """Holds what a survey has seen of one feature."""

    kinds: dict[str, Place] = field(default_factory=dict)
    missing: Place | None = None
    """A record in which it is absent, or of no kind."""
    ranges: dict[str, tuple[Extreme, Extreme]] = field(default_factory=dict)
    """The least and most "values", "bytes" in a value, "steps" of a list, or size of an axis."""
    divisors: dict[str, list[Extreme]] = field(default_factory=dict)
    """The few sizes that lowered the common divisor. A number that divides these divides all."""

    def observe(self, measure: str, size: int, place: Place) -> None:
        seen = size, place
        least, most = self.ranges.get(measure, (seen, seen))
        self.ranges[measure] = seen if size < least[0] else least, seen if size > most[0] else most
        telling = self.divisors.setdefault(measure, [])
        common = math.gcd(*(earlier for earlier, _ in telling))
        if math.gcd(common, size) != common:
            telling.append(seen)

    def extremes(self, measure: str) -> tuple[Extreme, ...]:
        return self.ranges.get(measure, ())

    def constant(self, measure: str) -> int | None:
        sizes = {size for size, _ in self.extremes(measure)}
        return None if len(sizes) > 1 else max(sizes, default=0)


class Survey:
    def __init__(self) -> None:
        self.features: dict[Key, Facts] = {}
        self.first: Place | None = None
        self.foreign: Place | None = None
        """A record that is no Example. The survey stops there."""
        self.descriptions: dict[str, Place] = {}
        """The values of the feature that `write_tfrecord` adds."""
        self._never_absent: set[Key] = set()
        self._outlines: set[Any] = set()

    def facts(self, key: Key) -> Facts:
        return self.features.get(key) or Facts(missing=self.first)

    def add(self, record: Record) -> bool:
        """Take in one record, and say whether it may have told anything new."""
        if self.foreign:
            return False
        outline = _outline(record[0])
        if outline in self._outlines:
            return False
        if len(self._outlines) >= _REMEMBERED_OUTLINES:
            self._outlines.clear()
        self._outlines.add(outline)
        place = Place(*record[1:])
        try:
            if outline is None:
                self.foreign = place
            else:
                self._observe_record(outline[0], outline[1], place)
        except UnicodeDecodeError:  # The names in an Example are UTF-8.
            self.foreign = place
        self.first = self.first or place
        return True

    def merge(self, later: "Survey") -> None:
        if later.first is None:
            return
        self._observe_absent(set(later.features), later.first)
        for key, theirs in later.features.items():
            ours = self._facts_to_fill(key, later.first)
            for kind, place in theirs.kinds.items():
                ours.kinds.setdefault(kind, place)
            ours.missing = ours.missing or theirs.missing
            for measure, extremes in (*theirs.ranges.items(), *theirs.divisors.items()):
                for extreme in extremes:
                    ours.observe(measure, *extreme)
        for text, place in later.descriptions.items():
            self.descriptions.setdefault(text, place)
        self.first, self.foreign = self.first or later.first, self.foreign or later.foreign

    def _observe_record(self, features: Any, lists: Any, place: Place) -> None:
        # As in a protobuf map, the last entry of a name wins.
        forms = {Key(name.decode()): (None, [form]) for name, form in features}
        forms |= {Key(name.decode(), True): (steps, each) for name, steps, each in lists}
        self._observe_absent(set(forms), place)
        for key, (steps, each) in forms.items():
            facts = self._facts_to_fill(key, place)
            if steps is not None:
                facts.observe("steps", steps, place)
            for kind, count, sizes, content in each:
                if kind is None and not key.in_lists:
                    facts.missing = facts.missing or place
                    continue
                if kind is not None:
                    facts.kinds.setdefault(kind, place)
                facts.observe("values", count, place)
                for size in sizes:
                    facts.observe("bytes", size, place)
                self._observe_content(key, kind, content, place)

    def _observe_content(self, key: Key, kind: str, content: tuple[Any, ...], place: Place) -> None:
        if key.name.startswith(SHAPE_PREFIX) and kind == INTEGERS:
            for axis, size in enumerate(content):
                self.features[key].observe(f"axis {axis}", size, place)
        elif key.name == DESCRIPTION_KEY and content:
            text = content[0].decode(errors="replace") if kind == BYTES else ""  # Refused later.
            self.descriptions.setdefault(text, place)
            if len(self.descriptions) > _MAX_DESCRIPTIONS:
                raise _too_many(place, f"{_MAX_DESCRIPTIONS} values of {DESCRIPTION_KEY!r}")

    def _observe_absent(self, present: set[Key], place: Place) -> None:
        for key in self._never_absent - present:
            self.features[key].missing = self.features[key].missing or place
        self._never_absent = present if self.first is None else self._never_absent & present

    def _facts_to_fill(self, key: Key, place: Place) -> Facts:
        if key not in self.features:
            if len(self.features) >= MAX_FEATURES:
                raise _too_many(place, f"{MAX_FEATURES} feature names")
            self.features[key] = Facts(missing=self.first)
        return self.features[key]

    def to_json(self) -> Any:
        features = [[key, *dataclasses.astuple(facts)] for key, facts in self.features.items()]
        return [features, self.first, self.foreign, self.descriptions]

    @classmethod
    def from_json(cls, content: Any) -> "Survey":
        """Restores a survey that can be merged from, but takes no further records."""
        features, first, foreign, descriptions = content
        survey = cls()
        survey.first, survey.foreign = first and Place(*first), foreign and Place(*foreign)
        survey.descriptions = {text: Place(*place) for text, place in descriptions.items()}
        for key, kinds, missing, ranges, divisors in features:
            facts = survey.features[Key(*key)] = Facts(missing=missing and Place(*missing))
            facts.kinds = {kind: Place(*place) for kind, place in kinds.items()}
            for measure, extremes in (*ranges.items(), *divisors.items()):
                for size, place in extremes:
                    facts.observe(measure, size, Place(*place))
        return survey


def _outline(data: bytes) -> Any:
    """Returns a record's form without its values. Most records repeat one, and can be skipped."""
    example = parse_example(data)
    if example is None:
        return None
    features = [
        (name := entry.key, _form(entry.value, name.startswith(_OWN_PREFIX)))
        for entry in example.features.entries
    ]
    if not example.HasField("lists"):
        return tuple(features), ()
    lists = [
        (entry.key, len(steps := entry.value.steps), tuple(dict.fromkeys(map(_form, steps))))
        for entry in example.lists.entries
    ]
    return tuple(features), tuple(lists)


def _form(feature: Any, with_content: bool = False) -> tuple[Any, ...]:
    """Returns the kind, value count, least and most bytes in a value, and perhaps the values."""
    kind = feature.WhichOneof("kind")
    if kind is None:
        return None, 0, (), ()
    values = getattr(feature, kind).value
    content = tuple(values[:MAX_AXES]) if with_content else ()
    if kind != BYTES or not values:
        return kind, len(values), (), content
    sizes = [*map(len, values[:])]
    return kind, len(sizes), (min(sizes), max(sizes)), content


def _too_many(place: Place, what: str) -> DataError:
    return DataError(
        f"{place}: the records so far hold more than {what}, which is the limit. "
        'Read them with features="raw" and parse them yourself.'
    )
