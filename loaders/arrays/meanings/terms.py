"""Compare what a field means in sources that were opened apart, which no decoder can reconcile."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from crossfeed.errors import DataError, DataWarning, callers_level, printable
from crossfeed.loaders.arrays.conventions.convention import Convention, unpack
from crossfeed.loaders.arrays.meanings import axes, units
from crossfeed.loaders.arrays.meanings.categories import check_members, common_codes
from crossfeed.loaders.arrays.meanings.decoding import ConflictError
from crossfeed.loaders.core.conversion import Rescale, Scaling


@dataclass(frozen=True, eq=False)
class FieldTerms:
    """The `Terms` in which one source delivers a field."""

    where: str
    convention: Convention
    """What the delivered values follow, so it has a scale only if that was not applied."""
    labelled: axes.Labelled
    may_vary: bool
    codes: frozenset[int]
    scalings: tuple[object, ...] = ()
    """Units and gains are compared only where these agree, as the caller may have evened them."""
    codes_differ: bool = False
    columns_differ: bool = False
    """The files are delivered as stored, so the first one's names do not hold for all."""
    remedy = (
        "Open the files in one call with conventions=True, and divide them with subset. "
        "To join them as they are stored, open them with conventions=False."
    )

    def after(self, scaling: Scaling) -> "FieldTerms":
        numbers = (
            (scaling.source, scaling.target)
            if isinstance(scaling, Rescale)
            else (scaling.mean.tobytes(), scaling.std.tobytes())
        )
        return replace(self, codes=frozenset(), scalings=(*self.scalings, numbers))

    def categories(self) -> dict[int, Any] | None:
        if not self.convention.categories or self.scalings:
            return None
        if self.codes_differ:
            raise self._disagreement("categories")
        return dict(unpack(self.convention.categories))

    def column_names(self) -> list[Any] | None:
        named, _, geometry = self.labelled
        if not (named and geometry.fixed and (labels := named[geometry.fixed[-1]].labels)):
            return None
        if self.columns_differ:
            raise self._disagreement("columns")
        names = unpack(labels)
        return [names[index] for index in geometry.selection[-1]]

    def _disagreement(self, subject: str) -> DataError:
        return DataError(
            f"The {subject} of {self.where} are not those of all other files. Pass "
            "conventions=True to bring them into common terms, or open the files apart."
        )

    def conflict(self, others: Sequence["FieldTerms"]) -> str | None:
        everyone = [self, *others]
        for says, check in _CHECKS:
            firsts: dict[object, FieldTerms] = {}
            for own in filter(says, everyone):
                first = firsts.setdefault(check in _OF_SCALE and own.scalings, own)
                try:
                    if own is not first:
                        check(own, first)
                except units.UnknownUnitsError as error:
                    message = (
                        f"{own.where} {error} as {first.where} is. Convert one with map if "
                        "those differ, or open it with conventions=False if they do not."
                    )
                    warnings.warn(printable(message), DataWarning, stacklevel=callers_level())
                    break
                except ConflictError as error:
                    return f"{own.where} {error}, unlike {first.where}"
        return _clash_of_codes([each for each in everyone if each.convention.categories])


def _check_packing(own: FieldTerms, first: FieldTerms) -> None:
    def packing(of: Convention) -> tuple[object, ...]:
        scale = of.scale if len(set(of.scale)) > 1 else (*of.scale, 1)[0]
        return scale, of.offset or 0

    if packing(own.convention) != packing(first.convention):
        raise ConflictError("has another gain or offset")


def _check_units(own: FieldTerms, first: FieldTerms) -> None:
    if units.conversion(own.convention, first.convention):
        raise ConflictError(f"is in {own.convention.units!r}, not {first.convention.units!r}")


def _clash_of_codes(known: list[FieldTerms]) -> str | None:
    """Looks at all at once, since two may contradict each other and yet agree with a third."""
    if not common_codes([each.convention for each in known]).changes:
        return None
    meant: dict[int, tuple[Any, str]] = {}
    coded: dict[Any, tuple[int, str]] = {}
    for each in known:
        for code, name in unpack(each.convention.categories):
            other_name, one = meant.setdefault(code, (name, each.where))
            other_code, another = coded.setdefault(name, (code, each.where))
            if other_name != name:
                return f"{code} is {name!r} in {each.where}, but {other_name!r} in {one}"
            if other_code != code and another != each.where:
                return f"{name!r} is {code} in {each.where}, but {other_code} in {another}"
    return None


_OF_SCALE = _check_packing, _check_units
# Each check is between the sources that say anything of its subject.
_CHECKS: list[tuple[Callable[[FieldTerms], Any], Callable[[FieldTerms, FieldTerms], None]]] = [
    (lambda terms: True, _check_packing),
    (
        lambda terms: terms.convention.members,
        lambda a, b: check_members(a.convention, b.convention),
    ),
    (
        lambda terms: terms.labelled.axes,
        lambda a, b: axes.check_cells(a.labelled, b.labelled, a.may_vary or b.may_vary),
    ),
    (lambda terms: terms.convention.units, _check_units),
]
