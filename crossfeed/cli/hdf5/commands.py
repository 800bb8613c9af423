"""HDF5's part of `inspect`, `preview`, `verify` and `bench`."""

import math
from collections.abc import Iterator
from typing import Any

import h5py

from crossfeed.cli import calls
from crossfeed.cli.commands import inspect, pictures, preview, verify
from crossfeed.cli.commands.bench import Storage
from crossfeed.cli.data import Data, Report
from crossfeed.cli.hdf5 import patterns, selection, walk
from crossfeed.cli.hdf5.contents import compressors, filter_names, read_contents
from crossfeed.cli.hdf5.keys import Key, type_text
from crossfeed.cli.hdf5.reading import DatasetReader, pieces
from crossfeed.cli.terminal import complain, counted, size_text
from crossfeed.errors import DataError, listing, printable, report_all
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.locality import WASTE_TO_WARN_OF
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.hdf5 import layout
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS, opened
from crossfeed.loaders.limits import Limits

_CHECKSUMS = {"fletcher32", "gzip", "bzip2"}


class _Checker(verify.Checker):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        keys = read_contents(data.files).find(data.wanted) if data.wanted else []
        self._wanted = [patterns.matcher(key.name) for key in keys]

    def __str__(self) -> str:
        return f"{counted(self.count, 'dataset')} read"

    def problems(self, source: SourceFile, advance: verify.Advance) -> Iterator[str]:
        done = 0.0
        with opened(source) as file:
            for entry in walk.walk(file, source):
                if not self._is_wanted(entry):
                    continue
                if entry.problem:
                    yield entry.problem
                    continue
                try:
                    _read_attributes(entry.item)
                    if isinstance(entry.item, h5py.Dataset) and entry.item.shape is not None:
                        for size in self._read(entry):
                            advance(done := done + size)
                except DataError as error:
                    yield str(error)
                except H5PY_ERRORS as error:
                    yield f"{entry.name or '/'!r} is damaged: {printable(error)}"

    def _is_wanted(self, entry: walk.FoundDataset) -> bool:
        if not self._wanted:
            return not entry.is_alias
        # What cannot be opened may be a group that holds the key.
        return bool(entry.problem) or any(each.fullmatch(entry.name) for each in self._wanted)

    def _read(self, entry: walk.FoundDataset) -> Iterator[float]:
        """Yields about how many stored bytes each piece stands for."""
        dataset = entry.item
        stored = layout.describe(dataset, entry.name_in_holder, entry.holder, False)
        values, size = DatasetReader(stored, entry.holder), dataset.id.get_storage_size()
        for piece in pieces(dataset, stored, stored.chunks):
            yield values.read(piece).size / math.prod(stored.shape) * size
        self.count += 1
        self.unchecked += stored.dtype.hasobject or _CHECKSUMS.isdisjoint(filter_names(dataset))


class Hdf5Data(Data):
    checker = _Checker

    def report(self) -> Report:
        contents = read_contents(self.files, self.axis)
        keys = contents.find(self.wanted) or [*contents.keys.values()]
        refused = [f"{key.name} cannot be loaded: {key.obstacle}." for key in keys if key.obstacle]
        call, notes = None, []
        if not refused if self.wanted else selection.loadable(contents):
            choice = selection.choose(self, contents)
            call, notes = calls.program(choice.call()), list(_notes(choice))
        return {
            "keys": [_dataset(key) for key in keys],
            "attributes": contents.attributes,
            "differences": [line for key in keys for line in key.differences(contents.files)],
            "problems": contents.unopened + contents.problems + refused,
            "notes": notes if contents.keys else ["There is no dataset that can be loaded."],
            "call": call,
        }

    def row(self, key: Report) -> dict[str, str]:
        cold, cached = key["over_read_uncached"], key["over_read"]
        place = f"chunks {key['chunks']}" if key["chunks"] else key["layout"]
        return {
            "key": key["key"],
            "samples": f"{key['samples']:,}" + f" in {key['datasets']:,}" * (key["datasets"] > 1),
            **inspect.shape_and_type(key),
            "size": "?" if key["bytes"] is None else size_text(key["bytes"]),
            "storage": ", ".join([place, *key["filters"]]),
            "fast path": "yes" if key["fast_path"] else "no",
            "over-read": _times(cached) + f" ({_times(cold)} uncached)" * (cold >= 1.5 * cached),
        }

    def samples(self, request: preview.Request) -> tuple[list[str], preview.Samples]:
        contents = read_contents(self.files, self.axis)
        if contents.unopened:
            complain("warning", report_all(contents.unopened))
        candidates = selection.loadable(contents)
        keys = list(selection.choose(self, contents).keys)
        if not self.wanted:
            shown = [key for key in candidates if key.images or _may_be_picture(key, request)]
            if not shown:
                raise preview.nothing_to_show({key.name: key.sample_shape for key in candidates})
            keys = shown[:1]
        if len(keys) == 1:
            others = selection.with_companions(keys[0], candidates)[1:]
            labels = {key.name: key for key in others if _is_label(key)}
            keys += [labels[name] for name in preview.best_labels(list(labels))]
        choice = selection.Choice(self, contents, keys)
        reader = choice.reader()
        numbers = request.numbers(reader.size)
        samples = selection.read_samples(reader, numbers, 1)  # Only a few frames of each are kept.
        values = ([sample[name] for name in choice.names] for sample in samples)
        return [key.name for key in keys], zip(numbers, values, strict=True)

    def workload(self) -> tuple[calls.Call, Storage]:
        choice = selection.choose(self, read_contents(self.files, self.axis))
        largest = max(choice.keys, key=lambda key: key.size)
        return choice.call(), Storage(
            format=self.format.name,
            samples=max(sum(key.lengths) for key in choice.keys if key.is_framed or key is largest),
            compression=", ".join(compressors(largest.usual.filters)),
            decodes_images=any(key.images for key in choice.keys),
            has_blocks=any(key.over_read(0) > 1 for key in choice.keys),
            over_read=choice.over_read,
            slow_keys=[key.name for key in choice.keys if not key.is_fast],
        )

    @staticmethod
    def cpu_bottleneck(storage: Storage, busy: str) -> tuple[str, str]:
        if storage.slow_keys:
            return (
                f"h5py, which reads {listing(storage.slow_keys)} one read at a time: {busy}.",
                "crossfeed convert SRC DST rewrites arrays for parallel reading. For strings and "
                "variable-length rows, convert to TFRecord.",
            )
        if not storage.compression:
            return f"Copying bytes: {busy}. The data is stored as well as it can be.", ""
        remedy = "Use more CPUs, or spend disk: crossfeed convert SRC DST --compression none"
        faster = " (or lz4)" if storage.compression == "gzip" else ""
        return f"Decompressing {storage.compression}: {busy}.", f"{remedy}{faster}."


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


def _notes(choice: selection.Choice) -> Iterator[str]:
    if slow := [key.name for key in choice.keys if not key.is_fast]:
        yield f"Read through h5py, one read at a time: {listing(slow)}."
    if (ratio := choice.over_read) >= WASTE_TO_WARN_OF:
        yield (
            f"A uniform shuffle would decode {ratio:.0f} times the bytes that it delivers. The "
            'call has shuffle="blocks"; `crossfeed convert` rechunks the files.'
        )
    if any(key.convention == "MATLAB" for key in choice.keys):
        yield "The table has the stored order of axes. The call gives MATLAB's, its reverse."
    if any(key.convention == "netCDF" for key in choice.keys):
        yield "The table has the stored types. The call unpacks the values, as netCDF does."
    if not choice.data.wanted and choice.left_out:
        yield "The call has the largest key and those that pair with it. Choose with --key."
        if len(choice.keys) == 1 and choice.keys[0].is_framed:
            yield "If each dataset is one sample, pass --axis none."


def _times(ratio: float) -> str:
    return f"{ratio:,.{int(1.05 <= ratio < 9.95)}f}x"


def _may_be_picture(key: Any, request: preview.Request) -> bool:
    is_complex = key.convention == "MATLAB" and key.dtype.names == ("real", "imag")
    if request.shape:
        is_flat = len(key.sample_shape) < 2
        holds_many = dtypes.is_text(key.dtype) or key.dtype.hasobject
        return is_flat and (holds_many or key.sample_shape == (math.prod(request.shape),))
    is_number = key.dtype.kind in "biufc" or is_complex
    return is_number and pictures.arrangement(key.sample_shape) is not None


def _is_label(key: Any) -> bool:
    is_plain = dtypes.is_text(key.dtype) or key.dtype.kind in "biuf"
    return is_plain and not key.images and key.sample_shape in ((), (1,))


def _read_attributes(item: Any) -> None:
    for name in item.attrs:
        try:
            item.attrs[name]
        except (TypeError, OSError) as error:
            # A type that NumPy lacks is no damage.
            if isinstance(error, OSError) and "conversion path" not in str(error):
                raise
