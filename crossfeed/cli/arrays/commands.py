"""The part of `inspect`, `preview` and `bench` that all formats of arrays share."""

import dataclasses
import math
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

from crossfeed.cli import calls
from crossfeed.cli.arrays import selection
from crossfeed.cli.arrays.contents import Contents, Lister, compressors, list_contents, sample_cost
from crossfeed.cli.arrays.keys import Key, type_text
from crossfeed.cli.commands import inspect, pictures, preview
from crossfeed.cli.commands.bench import Storage
from crossfeed.cli.data import Data, Report
from crossfeed.cli.terminal import counted, short_path, size_text
from crossfeed.cli.watchdog import working_on
from crossfeed.errors import DataWarning, listing, report_all
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.locality import WASTE_TO_WARN_OF
from crossfeed.loaders.arrays.opening import ArrayFiles
from crossfeed.loaders.limits import Limits


class ArrayData(Data):
    """Each format of arrays subclasses this with a listing of its datasets."""

    lister: ClassVar[type[Lister]]
    has_file_filter: ClassVar[bool] = False
    fallback: ClassVar[str]  # The library that reads what cannot be read directly.
    rechunking: ClassVar[str] = "chunks shaped like a sample would suit a uniform one"

    def contents(self) -> Contents:
        """Lists the datasets of the files, with samples along `axis`."""
        return list_contents(self.files, self.lister(), self.axis)

    @abstractmethod
    def array_files(self, paths: Sequence[str]) -> ArrayFiles:
        """Returns what the format's `open_*` makes of these paths."""

    def stable_call(self, choice: selection.Choice) -> calls.Call:
        """Returns the JSON's "call", on which scripts may rely, unlike on the printed one."""
        return choice.suggestion()

    def report(self) -> Report:
        contents = self.contents()
        keys = contents.find(self.wanted) or [*contents.keys.values()]
        refused = [f"{key.name} cannot be loaded: {key.obstacle}." for key in keys if key.obstacle]
        call, program, notes = None, None, list[str]()
        if not refused if self.wanted else selection.loadable(contents):
            choice = self._choose(contents)
            call, program = map(calls.program, [self.stable_call(choice), choice.suggestion()])
            notes += self.notes(choice)
        if doubles := [*map(short_path, contents.doubles)]:
            notes.append(f"Not counted, as their values come with other files: {listing(doubles)}.")
        differences = [line for key in keys for line in key.differences(contents.files_for(key))]
        problems = [*self.stopped, *contents.unopened, *contents.problems, *refused]
        gaps = contents.gaps(keys)
        return {
            "keys": [_dataset(key) for key in keys],
            "attributes": contents.attributes,
            "differences": differences,
            "problems": [*problems, *map(str, gaps)],
            "notes": notes if contents.keys else ["There is no dataset that can be loaded."],
            "call": call,
            "program": program,
            **({"unwritten": [each.as_json() for each in gaps]} if gaps else {}),
        }

    def notes(self, choice: selection.Choice) -> Iterator[str]:
        if slow := [key.name for key in choice.keys if not key.is_fast]:
            yield f"Read through {self.fallback}, one read at a time: {listing(slow)}."
        if (ratio := choice.over_read) >= WASTE_TO_WARN_OF:
            yield (
                f"A uniform shuffle would decode {ratio:.0f} times the bytes that it delivers. The "
                f'call has shuffle="blocks"; {self.rechunking}.'
            )
        if any(key.convention == "MATLAB" for key in choice.keys):
            yield "The table has the stored order of axes. The call gives MATLAB's, its reverse."
        if any(key.convention == "netCDF" for key in choice.keys):
            yield "The table has the stored types. The call unpacks the values, as netCDF does."
        if choice.cache_bytes > Limits().cache_bytes:
            held = listing([key.name for key in choice.keys if key.min_cache])
            yield (
                f"{held} can be shuffled only in memory, so the call has a cache of "
                f"{size_text(choice.cache_bytes)}. Stored by sample and in small parts, as in a "
                "CSR matrix or an uncompressed .npz, the data would need none."
            )
        if any(key.suits_float32 for key in choice.keys):
            yield "The call turns float64 into float32, as models expect. Without dtype it stays."
        if split := choice.split:
            yield (
                f"The call takes the {counted(split.samples, 'sample')} of the groups that "
                f"{split.key} lists. Pass another list as groups, or none for all of them."
            )
            if split.lacking:
                yield (
                    f"The file lacks {split.lacking:,} of those groups, so groups="
                    f"{calls.source(split.key)} would be refused. The call names the others."
                )
        elif listed := choice.listed_split:
            yield (
                f"The call takes all groups, the held-out ones too, since groups="
                f"{calls.source(listed.key)} names {listed.lacking:,} that are not there. Pass a "
                "list of names as groups."
            )
        first = choice.keys[0]
        if first.is_framed and (choice.listed_split or "time" in (first.axis_name or "").lower()):
            yield (
                "Each sample is one step. For windows of n, pass frames=n to the call, or to each "
                "Field if it has any. With shift=1 in the call, they overlap."
            )
        if sparse := [key.name for key in choice.keys if key.is_sparse]:
            yield f"The call makes the rows of {listing(sparse)} dense. select= picks columns."
        if not self.wanted and choice.left_out:
            yield "The call has the largest key and those that pair with it. Choose with --key."
            if len(choice.keys) == 1 and choice.keys[0].is_framed and not choice.keys[0].axis_name:
                yield "If each dataset is one sample, pass --axis none."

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
        contents = self.contents()
        self._warn_of_unread(contents)
        candidates = selection.loadable(contents)
        keys = list(self._choose(contents).keys)
        if not self.wanted:
            shown = [key for key in candidates if key.images or _may_be_picture(key, request)]
            shown = shown or [key for key in candidates if _is_row_of_genes(key)]
            if not shown:
                raise preview.nothing_to_show({key.name: key.sample_shape for key in candidates})
            keys = shown[:1]
        if len(keys) == 1:
            others = selection.with_companions(keys[0], candidates)[1:]
            labels = {key.name: key for key in others if _is_label(key)}
            categoricals = [name for name, key in labels.items() if key.is_categorical]
            keys += [labels[name] for name in preview.best_labels(list(labels)) or categoricals[:1]]
        choice = selection.Choice(self._without_stopped(contents), contents, keys)
        return [key.name for key in keys], _samples(choice, request)

    def workload(self) -> tuple[calls.Call, Storage]:
        contents = self.contents()
        self._warn_of_unread(contents)
        choice = self._choose(contents)
        largest = max(choice.keys, key=lambda key: key.size)
        total = max(sum(key.lengths) for key in choice.keys if key.is_framed or key is largest)
        return choice.suggestion(), Storage(
            format=self.format.name,
            samples=choice.split.samples if choice.split else total,
            compression=", ".join(compressors(largest.usual.filters)),
            decodes_images=any(key.images for key in choice.keys),
            has_blocks=any(key.over_read(0) > 1 for key in choice.keys),
            over_read=choice.over_read,
            slow_keys=[key.name for key in choice.keys if not key.is_fast],
            sample_bytes=sample_cost(choice.keys),
        )

    def _choose(self, contents: Contents) -> selection.Choice:
        return selection.choose(self._without_stopped(contents), contents)

    def _without_stopped(self, contents: Contents) -> Self:
        """Lists the files one by one if any has stopped a child, since no loader can skip that."""
        paths = [*map(short_path, contents.files)] if self.stopped else self.paths
        return dataclasses.replace(self, paths=paths)

    def _warn_of_unread(self, contents: Contents) -> None:
        for unread in filter(None, [self.stopped, contents.unopened]):
            warnings.warn(str(report_all(unread)), DataWarning, stacklevel=2)

    @staticmethod
    def cpu_bottleneck(storage: Storage, busy: str) -> tuple[str, str]:
        if storage.slow_keys:
            return (
                f"The format's own library, which reads {listing(storage.slow_keys)}: {busy}.",
                "Store numbers, and compress them with zstd, Blosc or gzip, or not at all.",
            )
        if not storage.compression:
            return f"Copying bytes: {busy}. The data is stored as well as it can be.", ""
        remedy = "Use more CPUs, or spend disk and store the data without compression."
        return f"Decompressing {storage.compression}: {busy}.", remedy


def _samples(choice: selection.Choice, request: preview.Request) -> preview.Samples:
    with working_on(size=sample_cost(choice.keys)):
        reader = choice.reader()
        numbers = request.numbers(reader.size)
        samples = selection.read_samples(reader, numbers, 1)  # Only a few frames of each are kept.
        is_folded = _is_row_of_genes(choice.keys[0]) and not request.shape
        for number, sample in zip(numbers, samples, strict=True):
            first, *labels = (sample[name] for name in choice.names)
            yield number, [pictures.folded(first) if is_folded else first, *labels]


def _dataset(key: Key) -> Report:
    usual, chunks = key.usual, key.usual.stored.chunks
    return {
        "key": key.name,
        "files": len(key.holders),
        "datasets": len(key.members),
        "samples": sum(key.lengths),
        "sample_shape": key.sample_shape,
        "dtype": "mixed" if key.dtype is None else type_text(key.dtype),
        "images": key.images and key.images._asdict(),
        "bytes": None if usual.stored.dtype.hasobject else key.size,
        "layout": usual.layout,
        "chunks": chunks and chunks[:: -1 if usual.stored.reversed_axes else 1],
        "filters": usual.filters,
        "convention": key.convention,
        "fast_path": key.is_fast,
        "over_read": round(key.over_read(Limits().cache_bytes), 2),
        "over_read_uncached": round(key.over_read(0), 2),
    }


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


def _is_row_of_genes(key: Key) -> bool:
    return (key.is_sparse or key.is_main_matrix) and len(key.sample_shape or ()) == 1


def _is_label(key: Any) -> bool:
    is_plain = dtypes.is_text(key.dtype) or key.dtype.kind in "biuf"
    return is_plain and not key.images and key.sample_shape in ((), (1,))
