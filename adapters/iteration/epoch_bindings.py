"""Gives each live pass its own epoch, although passes share the variables of their pipeline.

A variable tells an iterator whatever is bound when the iterator first arrives. Most are reached
for the first element, but those in the later parts of a `concatenate` or a mixture are not. A pass
with such late variables therefore binds and locks them for every fetch. tf.data's own threads take
no lock, so the claims are counted too, and one that went to another pass is an error.
"""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from crossfeed.adapters.iteration.pass_record import PassRecord
from crossfeed.loaders.core.ordering.order import Start
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis.determinism import users_nodes
from crossfeed.loaders.tfdata.analysis.operations import Property, has
from crossfeed.loaders.tfdata.epoch_variable import EpochBinding, EpochVariable

MIXED_UP = (
    "Two live passes read one concatenated or mixed dataset, and tf.data's read-ahead gave a part "
    "of it the other pass's epoch. Build the dataset anew for each loop, or use prefetch=0 and no "
    "prefetch or parallel map after the parts are joined."
)


def binding_for(
    record: PassRecord, variable: EpochVariable, branches: int, live: bool = True
) -> EpochBinding:
    seed, start = record.seeds.get(variable), record.starts.get(variable, Start())
    return EpochBinding(record.deal, record.epoch, branches, live, seed, start)


def bind_for_graphs(variables: dict[EpochVariable, int], record: PassRecord) -> None:
    """Sets the epoch for consumers that take the graph and never call `iter`, as tf.distribute."""
    for variable, branches in variables.items():
        with variable.lock:
            variable.bind(binding_for(record, variable, branches, live=False))


class EpochBindings:
    """Binds the variables of a dataset for one pass."""

    def __init__(
        self, dataset: tf.data.Dataset, variables: dict[EpochVariable, int], record: PassRecord
    ) -> None:
        self._dataset = dataset
        # Every pass locks in the same order.
        self._bindings = {
            variable: binding_for(record, variable, variables[variable])
            for variable in sorted(variables, key=id)
        }
        self._late: dict[EpochVariable, EpochBinding] | None = None
        """The variables that the first element did not reach."""

    def bind(self) -> None:
        for variable, binding in self._bindings.items():
            with variable.lock:
                if variable.bound_for is not binding:
                    variable.bind(binding)

    @property
    def needs_holding(self) -> bool:
        if self._late is None or self._late:
            return True
        return any(variable.bound_for is not own for variable, own in self._bindings.items())

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other passes from binding while one element is fetched."""
        with contextlib.ExitStack() as stack:
            for variable in self._bindings:
                stack.enter_context(variable.lock)
            self.bind()
            yield
            for variable, binding in (self._bindings if self._late is None else self._late).items():
                if self._late is None or binding.conflicts:
                    variable.count_claims()
                    if binding.was_mixed_up and (
                        not binding.unclaimed or self._any_stage(Property.JOINS)
                    ):
                        raise RuntimeError(MIXED_UP)
            if self._late is None:
                self._late = {
                    v: binding for v, binding in self._bindings.items() if binding.unclaimed
                }

    def check_end(self) -> None:
        """Raises if a pass that has read every part claimed one under another pass's binding."""
        for variable, binding in (self._late or {}).items():
            with variable.lock:
                variable.count_claims()
                suspect = binding.unclaimed and any(other.claims for other in binding.conflicts)
            if suspect and self._any_stage(Property.JOINS) and self._reads_every_part():
                raise RuntimeError(MIXED_UP) from None

    def _any_stage(self, wanted: Property) -> bool:
        return any(has(node, wanted) for node in users_nodes(self._dataset))

    def _reads_every_part(self) -> bool:
        captures = (lineage.annotation(n, annotations.Captured) for n in users_nodes(self._dataset))
        return not (self._any_stage(Property.MAY_SKIP_INPUT) or any(captures))

    def release(self) -> None:
        """Records that the pass's threads have ended. Finalizers call it, so it takes no lock."""
        for binding in self._bindings.values():
            binding.live, binding.conflicts = False, set()
