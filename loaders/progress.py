"""Progress bars that appear only once work turns out to be slow."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

DELAY_SECONDS = 2.0


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm would otherwise leave a watcher thread behind.
    is_hidden = False


@contextlib.contextmanager
def hidden_bars() -> Iterator[None]:
    """Keeps progress bars from appearing, in any thread, until the block ends."""
    before, _Bar.is_hidden = _Bar.is_hidden, True
    try:
        yield
    finally:
        _Bar.is_hidden = before


def progress_bar(description: str, total: int, unit: str, *, at_once: bool = False) -> Any:
    return _Bar(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=math.inf if _Bar.is_hidden else 0 if at_once else DELAY_SECONDS,
        leave=False,
    )
