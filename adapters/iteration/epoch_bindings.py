"""Give each live pass its own epoch, although passes share the roots of their pipeline.

A root tells an iterator whatever is pinned when the iterator first arrives. Most roots are reached
for the first element, but the later parts of a `concatenate` or a mixture are not. A pass with such
late roots therefore pins and locks them for every fetch. tf.data's own threads take no lock, so
the claims are counted too, and one that went to another pass is an error.
"""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from crossfeed.adapters.iteration.epochs import PassRecord
from crossfeed.loaders.core.order import Start
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis.determinism import users_nodes
from crossfeed.loaders.tfdata.analysis.operations import (
    Property,
    has,
)
from crossfeed.loaders.tfdata.epoch_variable import EpochBinding, EpochVariable

MIXED_UP = (
    "Two live passes read one concatenated or mixed dataset, and tf.data's read-ahead gave a part "
    "of it the other pass's epoch. Build the dataset anew for each loop, or use prefetch=0 and no "
    "prefetch or parallel map after the parts are joined."
)


def binding_for(
    record: PassRecord, root: EpochVariable, branches: int, live: bool = True
) -> EpochBinding:
    seed, start = record.seeds.get(root), record.starts.get(root, Start())
    return EpochBinding(record.deal, record.epoch, branches, live, seed, start)


class EpochBindings:
    """The pins of one pass."""

    def __init__(
        self, dataset: tf.data.Dataset, roots: dict[EpochVariable, int], record: PassRecord
    ) -> None:
        self._dataset = dataset
        # Every pass locks in the same order.
        self._bindings = {
            root: binding_for(record, root, roots[root]) for root in sorted(roots, key=id)
        }
        self._late: dict[EpochVariable, EpochBinding] | None = None
        """The roots that the first element did not reach."""

    def bind(self) -> None:
        for root, binding in self._bindings.items():
            with root.lock:
                if root.bound_for is not binding:
                    root.bind(binding)

    @property
    def needs_holding(self) -> bool:
        if self._late is None or self._late:
            return True
        return any(root.bound_for is not binding for root, binding in self._bindings.items())

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other passes from pinning while one element is fetched."""
        with contextlib.ExitStack() as stack:
            for root in self._bindings:
                stack.enter_context(root.lock)
            self.bind()
            yield
            for root, binding in (self._bindings if self._late is None else self._late).items():
                if self._late is None or binding.conflicts:
                    root.count_claims()
                    if binding.was_mixed_up and (
                        not binding.unclaimed or self._any_stage(Property.JOINS)
                    ):
                        raise RuntimeError(MIXED_UP)
            if self._late is None:
                self._late = {
                    root: binding for root, binding in self._bindings.items() if binding.unclaimed
                }

    def check_end(self) -> None:
        """A pass that has read every part must have claimed each under its own pin."""
        for root, binding in (self._late or {}).items():
            with root.lock:
                root.count_claims()
                suspect = binding.unclaimed and any(
                    conflict.claims for conflict in binding.conflicts
                )
            if suspect and self._any_stage(Property.JOINS) and self._reads_every_part():
                raise RuntimeError(MIXED_UP) from None

    def _any_stage(self, wanted: Property) -> bool:
        return any(has(node, wanted) for node in users_nodes(self._dataset))

    def _reads_every_part(self) -> bool:
        captures = (lineage.annotation(n, annotations.Captured) for n in users_nodes(self._dataset))
        return not (self._any_stage(Property.MAY_SKIP_INPUT) or any(captures))

    def release(self) -> None:
        """The pass's threads have ended. Called from finalizers too, so it takes no lock."""
        for binding in self._bindings.values():
            binding.live, binding.conflicts = False, set()
