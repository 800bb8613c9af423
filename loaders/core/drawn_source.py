"""`DrawnSource`: samples that are drawn anew in each epoch, and so have no numbers."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from crossfeed.loaders.core.ordering.order import Order
from crossfeed.loaders.core.plan import Plan

if TYPE_CHECKING:
    from crossfeed.loaders.core.source import Source

_NEED_NUMBERS = ("balanced", "folds", "read", "split", "statistics", "subset", "values", "weighted")


class DrawnSource:
    """Draws samples anew in each epoch. `weighted`, `balanced` and `mixture` return one.

    Its length is the number of draws in an epoch, over all shards. It can be mapped, rescaled,
    mixed and batched, as a `Source` is. Its order is random whatever `shuffle` says. It cannot be
    indexed or split, so do that first.

        train, held_out = source.split([0.9, 0.1], stratify=1)
        batches = Batches(train.balanced(1), "torch", batch_size=64, seed=0)
    """

    def __init__(self, draws: "Source") -> None:
        self._draws = draws

    def __len__(self) -> int:
        return len(self._draws)

    @property
    def spec(self) -> Any:
        """The `shape` and `dtype` of each part of a sample, structured like a sample."""
        return self._draws.spec

    def map(self, function: Callable[..., Any], **options: Any) -> "DrawnSource":
        """Does what `Source.map` does. Each draw of a sample gets random numbers of its own."""
        return DrawnSource(self._draws.map(function, **options))

    def rescale(self, *ranges: Sequence[float], **options: Any) -> "DrawnSource":
        """Does what `Source.rescale` does."""
        return DrawnSource(self._draws.rescale(*ranges, **options))

    def standardize(self, statistics: Any, **options: Any) -> "DrawnSource":
        """Does what `Source.standardize` does."""
        return DrawnSource(self._draws.standardize(statistics, **options))

    def dataset(self, **order: Any) -> Any:
        """Does what `Source.dataset` does."""
        return self._draws.dataset(**order)

    def __repr__(self) -> str:
        return repr(self._draws).replace("<Source", "<DrawnSource", 1)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(_no_numbers("indexed"))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            hint = f" {_no_numbers('read, split or drawn from')}" * (name in _NEED_NUMBERS)
            raise AttributeError(f"A DrawnSource has no attribute {name!r}.{hint}")

    def _plan(self, order: Order, repeats: int = 1) -> Plan:
        return self._draws._plan(order, repeats)


def _no_numbers(done: str) -> str:
    return (
        f"Samples that are drawn anew in each epoch cannot be {done}. Do that before weighted, "
        "balanced or mixture, and iterate the result with Batches or dataset."
    )
