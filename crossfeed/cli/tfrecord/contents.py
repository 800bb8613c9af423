"""List what a set of TFRecord files holds, feature by feature, from the loader's own index."""

import contextlib
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from crossfeed.cli import calls
from crossfeed.cli.calls import Call
from crossfeed.cli.data import Data
from crossfeed.cli.images import IMAGES_PROBED, ImageInfo, probe_images
from crossfeed.cli.terminal import RefusalError, short_path
from crossfeed.errors import DamageError, DataError, listing, report_all
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.progress import hidden_bars, progress_bar
from crossfeed.loaders.tfrecord.index import RecordFile, build_index
from crossfeed.loaders.tfrecord.parsing import inference
from crossfeed.loaders.tfrecord.parsing.survey import Key, Survey
from crossfeed.loaders.tfrecord.protos import parse_example


@dataclass(frozen=True)
class Feature:
    name: str
    key: Key
    type: inference.FeatureType | None  # None if records disagree; `obstacle` says how.
    obstacle: str = ""
    value_bytes: tuple[int, ...] = ()  # The sizes of its shortest and longest string.
    images: ImageInfo | None = None


@dataclass
class Records:
    data: Data
    count: int = 0
    largest: int = 0  # The bytes of the largest record.
    compressions: list[str] = field(default_factory=list)
    features: dict[str, Feature] = field(default_factory=dict)
    are_examples: bool = True
    differences: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)

    def choose(self, wanted: Sequence[str]) -> list[Feature]:
        """Returns the `wanted` features, or else all that can be loaded."""
        for name in wanted:
            if name not in self.features:
                known = listing([*map(repr, self.features)], most=30) or "none"
                raise RefusalError(f"There is no feature {name!r}. The features are: {known}.")
            if obstacle := self.features[name].obstacle:
                raise RefusalError(obstacle)
        named = [self.features[name] for name in dict.fromkeys(wanted)]
        return named or [feature for feature in self.features.values() if feature.type]

    def call(self, chosen: Sequence[Feature]) -> Call:
        specs: dict[Any, Any] = {feature.name: _spec(feature) for feature in chosen}
        options: dict[str, Any] = {}
        if not chosen:
            options["features"] = "raw"
        elif len(chosen) < len(self.features):
            options["features"] = specs if any(specs.values()) else list(specs)
        elif decoded := {name: spec for name, spec in specs.items() if spec}:
            options["features"] = decoded | ({...: None} if len(decoded) < len(specs) else {})
        if self.damaged:
            options["skip_damaged"] = True
        return calls.training_call("load_tfrecord", self.data.paths, **options)


def read_records(data: Data) -> Records:
    """Indexes the files and describes their features. Damaged files are only listed."""
    records, survey = Records(data), Survey()
    sound: list[RecordFile] = []
    traits: list[dict[str, Any]] = []
    with progress_bar("Indexing", len(data.files), "files") as bar:
        for source in data.files:
            file = RecordFile(source, source.identity())
            try:  # File by file, since an index of them all no longer tells which has what.
                with hidden_bars() if len(data.files) > 1 else contextlib.nullcontext():
                    index = build_index([file], Limits(), with_survey=True, skip_damaged=False)
            except DamageError as error:
                records.damaged.append(str(error))
                continue
            finally:
                bar.update()
            if not index.files:
                records.differences.append(f"{short_path(source.name)}: is empty")
                continue
            sound.append(file)
            records.count += index.counts[0]
            records.largest = max(records.largest, index.scans[0].largest)
            records.compressions.append(index.scans[0].compression or "none")
            survey.merge(index.survey)
            names = inference.feature_names(index.survey).items()
            traits.append({name: _typed(index.survey, name, key).type for name, key in names})
    if not sound:
        raise report_all(records.damaged or ["The files hold no records. Check the paths."])
    records.are_examples = not survey.foreign
    if records.are_examples:
        examples = _first_examples(sound)
        for name, key in inference.feature_names(survey).items():
            records.features[name] = _typed(survey, name, key, examples)
    records.differences += _differences(sound, traits, records)
    return records


def _typed(survey: Survey, name: str, key: Key, examples: Sequence[Any] = ()) -> Feature:
    try:
        inferred = inference.infer(survey, key)
    except DataError as error:
        return Feature(name, key, None, str(error))
    sizes = tuple(size for size, _ in survey.facts(key).extremes("bytes"))
    images = probe_images(_strings(examples, key))
    strings = inference.infer_values(survey, key).shape
    # Several images in a record are decoded only if they have one size.
    if images and strings and not images.size:
        images = None
    return Feature(name, key, inferred, value_bytes=sizes, images=images)


def _first_examples(files: Sequence[RecordFile]) -> list[Any]:
    """Parses a few records, spread over several files since those are likelier to differ."""
    each = -(-IMAGES_PROBED // len(files))
    return [
        parse_example(record[0])
        for file in files[:IMAGES_PROBED]
        for record in itertools.islice(file.records(Limits().item_bytes), each)
    ]


def _strings(examples: Sequence[Any], key: Key) -> Iterator[bytes]:
    """Yields the feature's first byte string in each example."""
    for example in examples:
        for entry in (example.lists if key.in_lists else example.features).entries:
            if entry.key == key.name.encode():
                for feature in entry.value.steps[:1] if key.in_lists else [entry.value]:
                    yield from feature.bytes_list.value[:1]


def _spec(feature: Feature) -> Call | None:
    if feature.images is None:
        return None
    _, size, channels, dtype = feature.images
    options: dict[str, Any] = {"channels": channels} if channels != 3 else {}
    options |= {"dtype": dtype} if dtype != "uint8" else {}
    return Call("EncodedImage", [size] if size else [], options)


def _differences(files: list[RecordFile], traits: list[Any], records: Records) -> Iterator[str]:
    compared = [[f"compression {each}" for each in records.compressions]]
    for name in records.features:
        types = [each.get(name) for each in traits]
        # A feature that is ragged somewhere may well be of one length in a small file.
        shaped = all(each is None or None not in each.shape for each in types)
        texts = [
            f"no {name}" if each is None else f"{name} of {each.dtype}{f' {each.shape}' * shaped}"
            for each in types
        ]
        compared.append(texts)
    for texts in compared:
        usual = statistics.mode(texts)
        for file, text in zip(files, texts, strict=True):
            if text != usual:
                yield f"{short_path(file.source.name)}: has {text}, where others have {usual}"
