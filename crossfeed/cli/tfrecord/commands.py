"""TFRecord's part of `inspect`, `preview`, `verify` and `bench`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import crossfeed as cf
from crossfeed.cli import calls
from crossfeed.cli.commands import inspect, pictures, preview, verify
from crossfeed.cli.commands.bench import Storage
from crossfeed.cli.data import Data, Report
from crossfeed.cli.terminal import RefusalError, complain, counted, import_tensorflow
from crossfeed.cli.tfrecord.contents import Feature, Records, read_records
from crossfeed.errors import listing, report_all
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.names import natural_key
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.tfrecord.scan import scan_file


class _Checker(verify.Checker):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        if data.wanted:
            raise RefusalError("A record is checked as a whole, so --key applies only to arrays.")

    def __str__(self) -> str:
        return counted(self.count, "sound record")

    def problems(self, source: SourceFile, advance: verify.Advance) -> Iterator[str]:
        scan = scan_file(
            source,
            source.identity().size,
            most_bytes=Limits().item_bytes,
            with_survey=False,
            skip_damaged=True,
            on_read=advance,
        )
        self.count += scan.count
        if scan.losses.examples:
            lost = [counted(scan.losses.records, "record")] * bool(scan.losses.records)
            lost += ["the rest of the file"] * scan.losses.file_ends
            yield f"Lost: {' and '.join(lost)}. Still readable: {counted(scan.count, 'record')}."
        for damage in scan.losses.examples:
            yield f"Record {damage.place.number} at offset {damage.place.offset}: {damage.reason}."


class TFRecordData(Data):
    checker = _Checker

    def report(self) -> Report:
        records = read_records(self)
        chosen = records.choose(self.wanted)
        listed = sorted(records.features.values(), key=lambda feature: natural_key(feature.name))
        features = chosen if self.wanted else listed
        return {
            "records": records.count,
            "compression": sorted(set(records.compressions)),
            "fast_path": set(records.compressions) == {"none"},
            "keys": [_feature(feature) for feature in features],
            "differences": records.differences,
            "problems": records.damaged + [each.obstacle for each in features if each.obstacle],
            "notes": list(_notes(records, chosen)),
            "call": calls.program(records.call(chosen)),
        }

    def row(self, key: Report) -> dict[str, str]:
        sizes = " to ".join(f"{size:,}" for size in dict.fromkeys(key["value_bytes"] or ()))
        unit = "byte" if sizes == "1" else "bytes"
        remarks = ["feature list"] * key["feature_list"] + [f"{sizes} {unit} each"] * bool(sizes)
        return {"key": key["key"], **inspect.shape_and_type(key), "": ", ".join(remarks)}

    def samples(self, request: preview.Request) -> tuple[list[str], preview.Samples]:
        records = read_records(self)
        if records.damaged:
            complain("warning", report_all(records.damaged))
        if not records.features:
            raise RefusalError("The records are no Examples, or have no features to show.")
        types = {each.name: each.type for each in records.choose(()) if each.type}
        names = [feature.name for feature in records.choose(self.wanted)]
        if not self.wanted:
            names = [name for name in types if _may_be_picture(records.features[name], request)]
            if not names:
                raise preview.nothing_to_show({name: each.shape for name, each in types.items()})
            names = [max(names, key=lambda name: bool(records.features[name].images))]
        if len(names) == 1:
            sizes = {name: max(records.features[name].value_bytes, default=0) for name in types}
            scalars = [name for name in types if types[name].shape == () and name != names[0]]
            names += preview.best_labels([n for n in scalars if sizes[n] < preview.MAX_LABEL_BYTES])
        import_tensorflow()
        dataset = cf.load_tfrecord(
            self.paths,
            features=names,
            shuffle=request.seed is not None,
            seed=request.seed,
            skip_damaged=bool(records.damaged),
        )
        samples = enumerate(cf.Loader(dataset.take(request.count), "numpy"))
        return names, (
            (number if request.seed is None else None, [sample[name] for name in names])
            for number, sample in samples
        )

    def workload(self) -> tuple[calls.Call, Storage]:
        records = read_records(self)
        features = records.choose(self.wanted)
        compressions = sorted(set(records.compressions) - {"none"})
        return records.call(features), Storage(
            format=self.format.name,
            samples=records.count,
            compression=", ".join(compressions),
            decodes_images=any(feature.images for feature in features),
            has_blocks=not compressions,
        )

    @staticmethod
    def cpu_bottleneck(storage: Storage, busy: str) -> tuple[str, str]:
        if storage.compression:
            remedy = "Unpack the files. Plain ones also get a uniform shuffle."
            return f"Decompressing {storage.compression}: {busy}.", remedy
        return f"Checking and parsing records: {busy}.", "Name only the features that you need."


def _notes(records: Records, chosen: Sequence[Feature]) -> Iterator[str]:
    if set(records.compressions) == {"none"}:
        yield "Plain files: records are read directly, in a uniform shuffle, with no over-read."
    else:
        yield (
            f"Compression {listing(sorted(set(records.compressions)))}: the files are streamed, "
            "and shuffled through a buffer. Plain files would get a uniform shuffle."
        )
    if not records.are_examples:
        yield "The records are not all Examples or SequenceExamples, so they load as bytes."
    strings = [f for f in chosen if f.type and f.type.dtype == "string" and not f.images]
    if any(len(set(f.value_bytes)) == 1 and f.value_bytes[0] >= 64 for f in strings):
        yield "Bytes of one length may be arrays: cf.RawArray(dtype, shape) reads those."
    if records.damaged:
        yield "Damaged files are not counted above. `crossfeed verify` says what is lost."


def _feature(feature: Feature) -> Report:
    is_bytes = feature.type is not None and feature.type.dtype == "string"
    return {
        "key": feature.name,
        "sample_shape": feature.type and feature.type.shape,
        "dtype": "mixed" if not feature.type else "bytes" if is_bytes else feature.type.dtype,
        "images": feature.images and feature.images._asdict(),
        "value_bytes": feature.value_bytes if is_bytes and feature.value_bytes else None,
        "feature_list": feature.key.in_lists,
    }


def _may_be_picture(feature: Any, request: preview.Request) -> bool:
    dtype, shape = feature.type[:2]
    if feature.images or not request.shape:
        return bool(feature.images) or (dtype != "string" and bool(pictures.arrangement(shape)))
    if dtype == "string":
        return set(feature.value_bytes) == {request.raw_bytes}
    return bool(shape[-1:] == (math.prod(request.shape),))
