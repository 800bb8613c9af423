"""The variable at the start of a pipeline that tells each pass its seed, deal and epoch.

Its dataset has one element, which holds a `PassKey`. Left alone, the variable gives each new
iterator the next epoch. A `Loader` finds its dataset's variables, and binds them before each pass.
"""

import collections
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from crossfeed.loaders.core.ordering.order import Seed, Start
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.epoch_watch import EpochWatch
from crossfeed.loaders.tfdata.raw_ops import flat_map_directly, map_directly
from crossfeed.loaders.tfdata.stateless_random import fold_in, key_from

# Tracing through AutoGraph is slow, and these functions have no Python control flow to convert.
plain_function = tf.autograph.experimental.do_not_convert


class PassStart(NamedTuple):
    """Follows the `PassKey` in an element of `EpochVariable.dataset(with_start=True)`."""

    restarts: Any
    """How many times this iterator has repeated the variable. A `Start` applies while it is 0."""
    position: Any
    samples_left: Any
    start_index: Any
    """The place of the whole `Start` in `EpochVariable.starts`."""


KEY_SIZE = 4
FRESH_START = PassStart(0, 0, -1, 0)


@dataclass(eq=False)
class EpochBinding:
    """Holds the deal and epoch that one pass wants from a variable, and counts who took them."""

    deal: int
    epoch: int
    branches: int
    """How many readers of the variable the pass has."""
    live: bool = True
    seed: int | None = None
    """A seed to use in place of the one that the variable drew."""
    start: Start = field(default_factory=Start)
    claims: int = 0
    conflicts: set["EpochBinding"] = field(default_factory=set, repr=False)
    """Other epochs that were bound while this pass or theirs had yet to reach the variable."""

    @property
    def request(self) -> tuple[object, ...]:
        return self.deal, self.epoch, self.seed, self.start

    @property
    def unclaimed(self) -> int:
        return max(self.branches - self.claims, 0) if self.live else 0

    @property
    def was_mixed_up(self) -> bool:
        """Says whether a conflicting pass has taken this binding, or this pass another's."""
        if self.unclaimed:
            return any(conflict.claims > conflict.branches for conflict in self.conflicts)
        return bool(self.conflicts) and self.claims > self.branches


class EpochVariable(Seed):
    """Counts the epochs of one plan or random step, in a variable that its graph reads."""

    def __init__(self, seed: int | None, *, random: bool = True) -> None:
        super().__init__(seed, random=random)
        self.starts = [Start()]
        self.watch = EpochWatch()
        self.lock = threading.RLock()
        """A pass holds this from binding until the pass has its element."""
        self.bound_for: EpochBinding | None = None
        self._bindings: weakref.WeakSet[EpochBinding] = weakref.WeakSet()
        self._counted = 0
        with tf.init_scope(), tf.device("CPU:0"):
            self._bound = unshared_variable([1, self.value, 0, 0, 0, *FRESH_START])
            self._claims = unshared_variable(0)

    def dataset(self, with_start: bool = False) -> tf.data.Dataset:
        """Yields one int64 vector per pass: a `PassKey`, and then a `PassStart` if asked."""
        options = tf.data.Options()
        # Any graph rewrite gives each branch of a `zip` a table of its own (see `_key`).
        options.experimental_optimization.noop_elimination = True
        keys = map_directly(
            tf.data.Dataset.range(1),
            lambda _: self._key() if with_start else self._key()[:KEY_SIZE],
        )
        return lineage.annotate(keys.with_options(options), self)

    def bind(self, binding: EpochBinding) -> None:
        """Give this epoch to the next `branches` readers; later ones count on from it."""
        self.count_claims()
        readers = binding.branches
        for other in self._bindings:
            if other is binding or not other.unclaimed:
                continue
            if other.request == binding.request:
                readers += other.unclaimed
            else:
                other.conflicts.add(binding)
                binding.conflicts.add(other)
        self._bindings.add(binding)
        self.watch.exempt(readers if binding.live else 0)
        seed, start = self.value if binding.seed is None else binding.seed, binding.start
        if start not in self.starts:
            self.starts.append(start)
        entry = PassStart(0, start.position, start.samples_left, self.starts.index(start))
        self._bound.assign([readers, seed, binding.deal, binding.epoch, start.repeat, *entry])
        self._claims.assign(0)
        self.bound_for, self._counted = binding, 0

    def count_claims(self) -> None:
        """Bring the current binding's `claims` up to date."""
        if self.bound_for is not None:
            claims = int(self._claims.numpy())
            self.bound_for.claims += claims - self._counted
            self._counted = claims

    def _key(self) -> tf.Tensor:
        """Claim a key when an iterator first arrives, and count its repeats after that.

        A table with no shared name belongs to its kernel, and each iterator has its own kernels.
        That makes the table the one place where tf.data keeps state per iterator, across
        `repeat`. Live iterators therefore never disturb each other.
        """
        table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.int64)
        one_more = tf.constant([0, 0, 0, 1, *PassStart(1, 0, 0, 0)], tf.int64)
        slots = tf.constant([*range(one_more.shape[0])], tf.int64)
        last = tf.raw_ops.LookupTableFindV2(
            table_handle=table, keys=slots, default_value=tf.constant(-1, tf.int64)
        )
        key = tf.cond(last[3] < 0, self._claim, lambda: last + one_more)
        stored = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=slots, values=key)
        with tf.control_dependencies([stored]):
            return tf.ensure_shape(key, one_more.shape)

    def _claim(self) -> tf.Tensor:
        branches, *bound = tf.unstack(self._bound.read_value())
        seed, deal, epoch = bound[:3]
        earlier = tf.raw_ops.ResourceCountUpTo(
            resource=self._claims.handle, limit=2**62, T=tf.int64
        )
        later = [seed, deal, epoch + earlier - branches + 1]
        fresh = tf.concat([later, tf.constant([0, *FRESH_START], tf.int64)], 0)
        return tf.where(earlier < branches, tf.stack(bound), fresh)


def start_of(element: tf.Tensor) -> PassStart:
    """Returns the `PassStart` in a variable's element, or a fresh one in a later repeat."""
    entry = element[KEY_SIZE:]
    fresh = tf.constant(FRESH_START, tf.int64)
    return PassStart(*tf.unstack(tf.where(entry[0] == 0, entry, fresh)))


def endless_by_position(variable: EpochVariable, of_pass: Any) -> tf.data.Dataset:
    """Returns the dataset that `of_pass(element)` makes, which must begin at its `Start`."""
    values = flat_map_directly(variable.dataset(with_start=True), of_pass)
    values = values.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    return lineage.annotate(values, annotations.ByPosition(variable))


def unshared_variable(value: Any) -> tf.Variable:
    """Makes a plain variable, even inside a `tf.distribute` scope, which would mirror it."""
    made: list[tf.Variable] = []

    def make() -> None:  # Strategy scopes are per thread.
        with tf.device("CPU:0"):
            made.append(tf.Variable(value, dtype=tf.int64, trainable=False))

    if tf.distribute.has_strategy():
        thread = threading.Thread(target=make)
        thread.start()
        thread.join()
    else:
        make()
    return made[0]


def find_epoch_variables(dataset: tf.data.Dataset) -> dict[EpochVariable, int]:
    """Finds each variable of a pipeline, with the number of branches that read it."""
    return collections.Counter(
        variable for node in lineage.ancestors(dataset) for variable in own_variables(node)
    )


def own_variables(node: tf.data.Dataset) -> tuple[EpochVariable, ...]:
    if planned := lineage.annotation(node, annotations.Planned):
        return planned.variables
    variable = lineage.annotation(node, EpochVariable)
    return (variable,) if variable else ()


def random_variables(dataset: tf.data.Dataset) -> list[EpochVariable]:
    """Lists the variables whose seed matters, in the same order for equally built pipelines."""
    return [variable for variable in find_epoch_variables(dataset) if variable.random]


def with_random_keys(
    dataset: tf.data.Dataset, seed: int | None, stream: tuple[int, ...]
) -> tf.data.Dataset:
    """Pair each element with a key for stateless random operations.

    The key depends on the seed, the epoch, the repeat, the element's position and `stream`,
    which keeps apart the steps and shards that share a seed. Threads and global seeds play no part.
    """

    def keys_of_pass(pass_key: tf.Tensor) -> tf.data.Dataset:
        key = key_of_pass(pass_key, stream)
        positions = tf.data.Dataset.range(start_of(pass_key).position, 2**62)
        return map_directly(positions, lambda position: fold_in(key, position))

    return tf.data.Dataset.zip(dataset, endless_by_position(EpochVariable(seed), keys_of_pass))


def with_draw_numbers(
    dataset: tf.data.Dataset, seed: int | None, stream: tuple[int, ...]
) -> tf.data.Dataset:
    """Pair each element with an int64 from which `draw_key` makes keys.

    The number depends on what a key of `with_random_keys` depends on. It is a random start plus
    the position, so no function runs per element, which matters for unbatched data.
    """

    def numbers_of_pass(pass_key: tf.Tensor) -> tf.data.Dataset:
        # The first half of a folded key depends on all numbers but the last.
        start = key_of_pass(pass_key, (*stream, 0))[0] % 2**62
        return tf.data.Dataset.range(start + start_of(pass_key).position, 2**63 - 1)

    return tf.data.Dataset.zip(dataset, endless_by_position(EpochVariable(seed), numbers_of_pass))


def key_of_pass(pass_key: tf.Tensor, stream: tuple[int, ...]) -> tf.Tensor:
    """Derives a random key from `stream` and the seed, epoch and repeat in a variable's element."""
    pass_seed, _, epoch, repeat = tf.unstack(pass_key[:KEY_SIZE])
    return key_from(pass_seed, epoch, repeat, *stream)
