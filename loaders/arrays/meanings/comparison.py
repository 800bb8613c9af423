"""Compare what each field means in all files, and apply that or warn of it.

It knows no convention by name. `terms.py` makes the same comparisons between sources.
"""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from crossfeed.errors import DataError, DataWarning, callers_level, printable
from crossfeed.loaders.arrays.conventions.convention import Convention, pack, unpack
from crossfeed.loaders.arrays.cutting.segments import Part, Segment
from crossfeed.loaders.arrays.cutting.table import SampleTable
from crossfeed.loaders.arrays.meanings import axes, decoding, units
from crossfeed.loaders.arrays.meanings.categories import CommonCodes, check_members, common_codes
from crossfeed.loaders.arrays.meanings.decoding import ConflictError
from crossfeed.loaders.arrays.meanings.terms import FieldTerms
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, Meaning

_AS_STORED = "conventions=False to get the stored values without this"


def meant_shape(layout: DatasetLayout, file_name: str) -> Meaning:
    """Returns the shape that a dataset means, from which samples are numbered, or refuses it."""
    if (convention := layout.convention) is None:
        return Meaning(layout.shape, layout.dtype)
    if convention.refusal:
        raise DataError(
            f"{layout.name!r} in {file_name!r} {convention.refusal}, or pass {_AS_STORED} error."
        )
    shape = layout.shape[::-1] if convention.reversed_axes else layout.shape
    shape = (0,) * len(shape) if convention.is_empty else shape
    return Meaning(shape, layout.dtype, convention.reversed_axes)


def settle_meanings(table: SampleTable, apply: bool | None, may_vary: bool) -> None:
    """Gives each part of the table the meaning with which it is delivered.

    With `apply`, that is what its convention says, in the terms of the first file. Otherwise the
    values stay as stored, and with None there is one warning if they mean something else.
    """
    once = threading.Lock()  # Gaps may turn up while several threads read.

    def warn(message: str) -> None:
        if apply is not False and once.acquire(blocking=False):
            warnings.warn(printable(message), DataWarning, stacklevel=callers_level())

    for index, (_, lookup) in enumerate(table.fields):
        if segments := [each for each in table.segments if each.found(lookup).convention]:
            _Comparison(table, index, segments, may_vary, warn).settle(apply)


class _Comparison:
    """Compares one field in those `segments` where it follows a convention."""

    def __init__(
        self,
        table: SampleTable,
        index: int,
        segments: list[Segment],
        may_vary: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._table, self._index, self._segments = table, index, segments
        self._may_vary, self._warn = may_vary, warn
        self._field, self._lookup = table.fields[index]
        self._conventions: list[Convention] = [s.found(self._lookup).convention for s in segments]
        # Where one file's integers become floats, those of the others must too.
        types = {c.dtype for c in self._conventions if c.dtype and not c.may_have_gaps}
        asked = self._field.dtype is not None and any(c.may_have_gaps for c in self._conventions)
        types |= {np.dtype(self._field.dtype).name} if asked else set()
        self._wants_floats = any(np.dtype(each).kind == "f" for each in types)
        # What several files share is worked out once, and their geometries stay one object.
        self._alignments: dict[Any, axes.Alignment | None] = {}
        self._first_labelled = self._labelled(self._first_with("axes"))

    def settle(self, apply: bool | None) -> None:
        try:
            parts, codes, difference = self._in_common_terms()
        except DataError as error:
            if apply:
                raise DataError(printable(f"{error}, or pass {_AS_STORED} error.")) from None
            self._warn(f"{error}, or pass {_AS_STORED} warning.")
            parts, codes, difference = [], None, ""
        if not apply and difference:
            self._warn(
                f"{difference}, and loads as it is stored. Pass conventions=True to get what it "
                f"means, or {_AS_STORED} warning."
            )
        terms = None if apply is False else self._terms(codes, bool(apply))
        for number, segment in enumerate(self._segments):
            meaning, geometry = parts[number] if apply else segment.parts[self._index]
            convention = self._conventions[number]
            if convention.may_have_gaps and apply is not False:
                meaning = self._minding_gaps(number, meaning, bool(apply))
            segment.parts[self._index] = Part(dataclasses.replace(meaning, terms=terms), geometry)

    def _minding_gaps(self, number: int, meaning: Meaning, apply: bool) -> Meaning:
        """Makes NaN of the gaps that may turn up, if that is asked for, or else reports them."""
        convention = self._conventions[number]
        report = functools.partial(self._report_gap, number)
        fills = apply and meaning.dtype.kind == "f"
        if meaning.decode is None:
            gaps = decoding.rare_gaps(convention, None if fills else report)
            return dataclasses.replace(meaning, gaps=gaps)
        watch = decoding.watcher(convention, meaning.decode, report)
        return meaning if fills else dataclasses.replace(meaning, decode=watch)

    def _terms(self, codes: CommonCodes | None, apply: bool) -> FieldTerms:
        """Says what is delivered. Files that disagree have had their warning; the first tells."""
        first, measured = self._conventions[0], self._conventions[self._first_with("units")]
        categories = self._conventions[self._first_with("categories")].categories
        if codes and codes.names and (apply or not codes.changes):
            categories = pack(codes.names.items())
        delivered = dataclasses.replace(
            Convention(name=first.name, members=first.members) if apply else first,
            units=measured.units,
            calendar=measured.calendar,
            categories=categories,
            is_ordered=False,
        )
        texts = {each.categories for each in self._conventions}
        if "" in texts or len(self._segments) < len(self._table.segments):
            texts = set()  # Any number may be a class in a file that lists none.
        elif apply:
            texts = {categories}
        known = frozenset(code for text in texts for code, _ in unpack(text))
        return FieldTerms(
            self._where(0),
            delivered,
            self._first_labelled,
            self._may_vary,
            known,
            codes_differ=not texts or (len(texts) > 1 and not (codes and not codes.changes)),
            columns_differ=self._columns_differ(is_aligned=apply),
        )

    def _columns_differ(self, is_aligned: bool) -> bool:
        """Says whether some file gives other names than the first along a frame's last axis."""
        first = self._first_labelled
        if not (first.axes and first.geometry.fixed):
            return False
        last, wanted = first.geometry.fixed[-1], first.geometry.selection[-1]
        own = first.axes[last]
        texts = {each.axes[last].labels if each.axes[last:] else "" for each in self._conventions}
        if len(self._segments) < len(self._table.segments) or "" in texts:
            return True
        if len(texts) == 1 or (is_aligned and own.is_strict and not own.direction):
            return False
        if is_aligned:  # Coordinates are aligned only where they are the same set.
            return len({frozenset(unpack(text)) for text in texts}) > 1
        chosen = ([names[i] for i in wanted if i < len(names)] for names in map(unpack, texts))
        return len(set(map(tuple, chosen))) > 1

    def _in_common_terms(self) -> tuple[list[Part], CommonCodes, str]:
        """Returns each segment's part, the codes, and the first way in which any is not stored."""
        parts, differences, number = [], [], 0
        try:
            codes = common_codes(self._conventions)
            first, linears = self._first_with("units"), []
            for number in range(len(self._segments)):
                linears.append(self._conversion(number, first))
            has_times = any(linears)
            for number, linear in enumerate(linears):
                part, found = self._part(number, codes, (linear or (1, 0)) if has_times else None)
                if linear:
                    found.append(f"counts time in other units than {self._where(first)}")
                parts.append(part)
                differences += [f"{self._where(number)} {each}" for each in found[:1]]
        except ConflictError as error:
            unlike = f", unlike {self._where(0)}. Load them apart" if number else ". Change that"
            raise DataError(f"{self._where(number)} {error}{unlike}") from None
        return parts, codes, next(iter(differences), "")

    def _conversion(self, number: int, first: int) -> tuple[float, float] | None:
        try:
            return units.conversion(self._conventions[number], self._conventions[first])
        except units.UnknownUnitsError as error:
            self._warn(
                f"{self._where(number)} {error} as {self._where(first)} is. Load them apart if "
                f"those differ, or pass {_AS_STORED} warning."
            )
            return None

    def _part(
        self, number: int, codes: CommonCodes, linear: tuple[float, float] | None
    ) -> tuple[Part, list[str]]:
        segment, convention = self._segments[number], self._conventions[number]
        meaning, geometry = segment.parts[self._index]
        self._check(number)
        differences = [f"follows the {convention.name} convention"] * convention.changes_values
        if convention.refusal:
            raise DataError(f"{self._where(number)} {convention.refusal}")
        if alignment := self._alignment(number):
            geometry = alignment.geometry
            meaning = dataclasses.replace(meaning, cell_order=alignment.cell_order)
            differences.append(f"{alignment.difference}, unlike {self._where(0)}")
        dtype = self._decoded_type(convention, meaning.dtype)
        if changes := codes.changes.get(convention.categories):
            differences.append("numbers its categories unlike the other files")
            dtype = np.promote_types(dtype or meaning.dtype, np.min_scalar_type(-len(codes.names)))
        if linear:
            dtype = np.dtype(np.float64)
        is_only_gaps = convention.may_have_gaps and not (changes or linear)
        if dtype is not None and not (is_only_gaps and dtype.name == meaning.dtype.name):
            where = self._where(number)
            decode = decoding.decoder(convention, geometry, dtype, where, changes, linear)
            meaning = dataclasses.replace(meaning, dtype=dtype, decode=decode)
        return Part(meaning, geometry), differences

    def _decoded_type(self, convention: Convention, stored: np.dtype[Any]) -> np.dtype[Any] | None:
        if stored.kind in "iu" and self._wants_floats:
            return np.result_type(np.float32, convention.dtype or stored)
        if stored.kind in "iu" and convention.may_have_gaps:
            # Labels and counts stay integers, since most have no gap. One that has is reported.
            unsigned = decoding.packed_type(stored, True).newbyteorder("=")
            return unsigned if convention.unsigned else None
        return np.dtype(convention.dtype) if convention.dtype else None

    def _check(self, number: int) -> None:
        """Raises for what no decoder can mend."""
        segment, convention = self._segments[number], self._conventions[number]
        loaded = (segment.found(lookup).name for _, lookup in self._table.fields)
        if (mask := convention.mask) and mask not in loaded:
            where = self._where(number)
            raise DataError(f"{where} has missing values, which {mask!r} marks. Load that too")
        for _, lookup in self._table.fields if convention.cells else ():
            other = segment.found(lookup)
            if other.convention and other.convention.cells not in ("", convention.cells):
                raise DataError(
                    f"{self._where(number)} is of other cells than {other.name!r}, or has them in "
                    "another order. Write the file again with the same cells in each modality"
                )
        check_members(convention, self._conventions[self._first_with("members")])

    def _alignment(self, number: int) -> axes.Alignment | None:
        own, first = self._labelled(number), self._first_labelled
        if not own.axes or own.axes == first.axes:
            return None
        is_sparse = self._segments[number].found(self._lookup).composite is not None
        if (key := (*own[:2], is_sparse)) not in self._alignments:
            self._alignments[key] = axes.aligned(self._field, own, first, self._may_vary, is_sparse)
        return self._alignments[key]

    def _labelled(self, number: int) -> axes.Labelled:
        segment = self._segments[number]
        shape, geometry = segment.found(self._lookup).shape, segment.parts[self._index].geometry
        return axes.Labelled(self._conventions[number].axes, shape, geometry)

    def _report_gap(self, number: int) -> None:
        is_float = self._segments[number].found(self._lookup).dtype.kind == "f"
        floats = "" if is_float else " and dtype='float32'"
        self._warn(
            f"{self._where(number)}, or a file stored like it, has values that stand for missing "
            f"ones. Pass conventions=True{floats} to get NaN, or {_AS_STORED} warning."
        )

    def _first_with(self, fact: str) -> int:
        return next((n for n, each in enumerate(self._conventions) if getattr(each, fact)), 0)

    def _where(self, number: int) -> str:
        return self._segments[number].describe(self._lookup)
