"""Says what to write in place of the keywords of torch's `DataLoader`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_SAMPLERS = (
    "Choose samples with a source's subset, weighted or balanced, and shard with num_shards."
)
_MAP = "Use source.map(function) for your own code."
_REMEDIES = {
    "drop_last": "Write drop_remainder= beside batch_size instead.",
    "num_workers": "Reading needs no workers, as it runs on threads. To run your own code in "
    "processes, use source.map(function, workers=n).",
    "persistent_workers": "Leave it out: the workers of source.map stay by themselves.",
    "worker_init_fn": "Leave it out: the workers of source.map are seeded for each sample.",
    "pin_memory": "Pass device= to Batches or Loader, which then pin what they copy.",
    "prefetch_factor": "Pass prefetch= to Batches or Loader.",
    "timeout": "Leave it out: a worker of source.map that dies raises an error.",
    "multiprocessing_context": "Leave it out: the workers of source.map always start afresh.",
    "in_order": "Leave it out: batches always come in order.",
    "generator": "Write seed= instead.",
    "sampler": _SAMPLERS,
    "batch_sampler": _SAMPLERS,
    "collate_fn": f"{_MAP} For samples of varying size, pass shapes='pad' or shapes='ragged'.",
    "transform": _MAP,
}


def translating_torch_keywords(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function that takes none of those keywords refuse them with a remedy."""

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        if given := [name for name in keywords if name in _REMEDIES]:
            called = function.__qualname__.removesuffix(".__init__")
            raise TypeError(" ".join(f"{called} takes no {n}=. {_REMEDIES[n]}" for n in given))
        return function(*arguments, **keywords)

    return checked
