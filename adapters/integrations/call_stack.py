"""Finds the framework objects that are calling a loader, since none of them announces itself."""

import weakref
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def methods_in(frame: FrameType | None, *modules: str) -> Iterator[tuple[Any, FrameType]]:
    """Yields `self` and the frame of each running method of these modules, innermost first."""
    while frame is not None:
        if module_of(frame) in modules and "self" in frame.f_locals:
            yield frame.f_locals["self"], frame
        frame = frame.f_back


class Watch:
    """Reads some attributes of an object without keeping it alive, and keeps their last values.

    A loop that was left by `break` drops its iterator, whose workers must then end.
    """

    def __init__(self, watched: object, *names: str) -> None:
        self.values: Mapping[str, Any] = vars(watched)
        myself = weakref.ref(self)

        def keep_values(_: object) -> None:
            if (watch := myself()) is not None:
                watch.values = {name: watch.values[name] for name in names}

        self._reference = weakref.ref(watched, keep_values)

    @property
    def is_alive(self) -> bool:
        return self._reference() is not None
