"""`crossfeed inspect`: one report, as JSON or as text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from crossfeed.cli import calls, terminal
from crossfeed.cli.formats import Data
from crossfeed.cli.hdf5 import selection
from crossfeed.cli.hdf5.contents import read_contents
from crossfeed.cli.hdf5.keys import Key, type_text
from crossfeed.cli.splits import splits_among
from crossfeed.cli.terminal import counted, say, section, size_text
from crossfeed.errors import listing
from crossfeed.loaders.arrays.locality import WASTE_TO_WARN_OF
from crossfeed.loaders.files.names import natural_key
from crossfeed.loaders.limits import Limits

if TYPE_CHECKING:
    from crossfeed.cli.tfrecord.contents import Feature

Report = dict[str, Any]

REPORT_VERSION = 1
_MAX_KEYS, _MAX_LINES, _MAX_CHARACTERS = 200, 20, 100


def inspect(data: Data, wanted: Sequence[str], axis: int | None, as_json: bool) -> None:
    report: Report = {"version": REPORT_VERSION, "format": data.format, "bytes": data.size}
    report["files"] = [file.name for file in data.files]
    report |= _hdf5(data, wanted, axis) if data.format == "hdf5" else _tfrecord(data, wanted)
    if report["call"] and len(splits := splits_among(report["files"])) > 1:
        report["notes"].append(
            f"The names of the files tell of several splits ({listing(splits)}), and the call "
            "reads them all. Give it those of one."
        )
    if as_json:
        terminal.say_json(report)
        return
    records = f", {counted(report['records'], 'record')}" if "records" in report else ""
    say(f"{data}{records}", bold=True)
    if keys := report["keys"]:
        say()
        (_print_datasets if data.format == "hdf5" else _print_features)(keys[:_MAX_KEYS])
        if len(keys) > _MAX_KEYS:
            say(f"and {len(keys) - _MAX_KEYS} more, which --json lists")
    attributes = [f"{name}: {_cut(value)}" for name, value in report.get("attributes", {}).items()]
    whose = " of the first file" * (len(data.files) > 1)
    section(f"Attributes{whose}", attributes, _MAX_LINES)
    section("Differences", report["differences"], _MAX_LINES)
    section("Problems", report["problems"], _MAX_LINES)
    section("Notes", report["notes"])
    if report["call"]:
        say()
        say("To load it", bold=True)
        for line in report["call"].rstrip("\n").split("\n"):
            say(line)  # Not indented, so that it can be pasted.


def _hdf5(data: Data, wanted: Sequence[str], axis: int | None) -> Report:
    contents = read_contents(data.files, axis)
    keys = [selection.find_key(contents, name) for name in wanted] or [*contents.keys.values()]
    obstacles = [f"{key.name} cannot be loaded: {key.obstacle}." for key in keys if key.obstacle]
    call, notes = None, []
    if not obstacles if wanted else selection.loadable(contents):
        choice = selection.choose(data, contents, wanted)
        call, notes = calls.program(choice.call()), _annotations(choice, bool(wanted))
    return {
        "keys": [_dataset(key) for key in keys],
        "attributes": contents.attributes,
        "differences": [line for key in keys for line in key.differences(contents.files)],
        "problems": contents.unopened + contents.problems + obstacles,
        "notes": notes if contents.keys else ["There is no dataset that can be loaded."],
        "call": call,
    }


def _dataset(key: Key) -> Report:
    usual = key.usual
    return {
        "key": key.name,
        "files": len(key.files),
        "datasets": len(key.members),
        "samples": sum(key.lengths),
        "sample_shape": key.sample_shape,
        "dtype": "mixed" if key.dtype is None else type_text(key.dtype),
        "images": key.images and key.images._asdict(),
        "bytes": None if usual.stored.dtype.hasobject else key.size,
        "layout": usual.layout,
        "chunks": usual.stored.chunks,
        "filters": usual.filters,
        "convention": key.convention,
        "fast_path": key.is_fast,
        "over_read": round(key.over_read(Limits().cache_bytes), 2),
        "over_read_uncached": round(key.over_read(0), 2),
    }


def _annotations(choice: selection.Choice, were_named: bool) -> list[str]:
    notes = []
    if slow := [key.name for key in choice.keys if not key.is_fast]:
        notes.append(f"Read through h5py, one read at a time: {listing(slow)}.")
    if (ratio := choice.over_read) >= WASTE_TO_WARN_OF:
        notes.append(
            f"A uniform shuffle would decode {ratio:.0f} times the bytes that it delivers. The "
            'call has shuffle="blocks"; `crossfeed convert` rechunks the files.'
        )
    if any(key.convention == "MATLAB" for key in choice.keys):
        notes.append(
            "The table has the stored order of axes. The call gives MATLAB's, its reverse."
        )
    if any(key.convention == "netCDF" for key in choice.keys):
        notes.append("The table has the stored types. The call unpacks the values, as netCDF does.")
    if not were_named and choice.left_out:
        notes.append("The call has the largest key and those that pair with it. Choose with --key.")
        if len(choice.keys) == 1 and choice.keys[0].is_framed:
            notes.append("If each dataset is one sample, pass --axis none.")
    return notes


def _tfrecord(data: Data, wanted: Sequence[str]) -> Report:
    from crossfeed.cli.tfrecord.contents import read_records  # ml_dtypes takes a second to import.

    records = read_records(data)
    chosen = records.choose(wanted)
    listed = sorted(records.features.values(), key=lambda feature: natural_key(feature.name))
    features = chosen if wanted else listed
    is_plain = set(records.compressions) == {"none"}
    notes = ["Plain files: records are read directly, in a uniform shuffle, with no over-read."]
    if not is_plain:
        notes = [
            f"Compression {listing(sorted(set(records.compressions)))}: the files are streamed, "
            "and shuffled through a buffer. Plain files would get a uniform shuffle."
        ]
    if not records.are_examples:
        notes.append("The records are not all Examples or SequenceExamples, so they load as bytes.")
    if any(f.type and f.type.dtype == "string" and _is_raw(f) for f in chosen):
        notes.append("Bytes of one length may be arrays: cf.RawArray(dtype, shape) reads those.")
    if records.damaged:
        notes.append("Damaged files are not counted above. `crossfeed verify` says what is lost.")
    return {
        "records": records.count,
        "compression": sorted(set(records.compressions)),
        "fast_path": is_plain,
        "keys": [_feature(feature) for feature in features],
        "differences": records.differences,
        "problems": records.damaged + [each.obstacle for each in features if each.obstacle],
        "notes": notes,
        "call": calls.program(records.call(chosen)),
    }


def _is_raw(feature: "Feature") -> bool:
    sizes = set(feature.value_bytes)
    return len(sizes) == 1 and min(sizes) >= 64 and not feature.images


def _feature(feature: "Feature") -> Report:
    is_bytes = feature.type is not None and feature.type.dtype == "string"
    return {
        "key": feature.name,
        "sample_shape": feature.type and feature.type.shape,
        "dtype": "mixed" if not feature.type else "bytes" if is_bytes else feature.type.dtype,
        "images": feature.images and feature.images._asdict(),
        "value_bytes": feature.value_bytes if is_bytes and feature.value_bytes else None,
        "feature_list": feature.key.in_lists,
    }


def _print_datasets(keys: list[Report]) -> None:
    header = ["key", "samples", "shape", "type", "size", "storage", "fast path", "over-read"]
    rows = []
    for key in keys:
        cold, cached = key["over_read_uncached"], key["over_read"]
        place = f"chunks {key['chunks']}" if key["chunks"] else key["layout"]
        rows.append(
            [
                key["key"],
                f"{key['samples']:,}" + f" in {key['datasets']:,}" * (key["datasets"] > 1),
                _shape(key),
                _type(key),
                "?" if key["bytes"] is None else size_text(key["bytes"]),
                ", ".join([place, *key["filters"]]),
                "yes" if key["fast_path"] else "no",
                _times(cached) + f" ({_times(cold)} uncached)" * (cold >= 1.5 * cached),
            ]
        )
    terminal.table(header, rows)


def _print_features(keys: list[Report]) -> None:
    rows = []
    for key in keys:
        sizes = " to ".join(f"{size:,}" for size in dict.fromkeys(key["value_bytes"] or ()))
        unit = "byte" if sizes == "1" else "bytes"
        remarks = ["feature list"] * key["feature_list"] + [f"{sizes} {unit} each"] * bool(sizes)
        rows.append([key["key"], _shape(key), _type(key), ", ".join(remarks)])
    terminal.table(["key", "shape", "type", ""], rows)


def _shape(key: Report) -> str:
    return "mixed" if key["sample_shape"] is None else str(key["sample_shape"])


def _type(key: Report) -> str:
    look = key["images"]
    if look is None:
        return str(key["dtype"])
    size = "{}x{}".format(*look["size"]) if look["size"] else "of any size"
    return f"{look['format']} {size}, {'colour' if look['channels'] == 3 else 'grey'}"


def _times(ratio: float) -> str:
    return f"{ratio:,.{int(1.05 <= ratio < 9.95)}f}x"


def _cut(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _MAX_CHARACTERS else text[: _MAX_CHARACTERS - 3] + "..."
