"""The one table of what is known about TensorFlow's operations.

An operation that the table lacks has no property, which is the cautious answer everywhere.
"""

import enum
import functools
import operator
import re
from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata import lineage


class Property(enum.Flag):
    """What an operation does. Those that look alike differ for a reason, given with each."""

    NONE = 0

    ONE_TO_ONE = enum.auto()
    """Element i comes from element i of each input alone, so a pass can start anywhere."""
    KEEPS_POSITIONS = enum.auto()
    """Elements stay in place, but the operation may have to see all of them."""
    KEEPS_COUNT = enum.auto()
    """As many elements come out as go in, in any order."""
    KEEPS_SHUFFLE = enum.auto()
    """`steps.prepare` adds no shuffle buffer if only these follow a shuffled loader. Seeded
    batches depend on that, so no operation may gain or lose this property."""
    HANDS_ON = enum.auto()
    """Elements that come out are the very tensors that went in."""
    KEEPS_BATCHING = enum.auto()
    """Elements have a batch axis if those of the first input do."""
    BATCHES = enum.auto()
    """It copies a fixed number of elements into a new one."""
    SETS_BATCH_SIZE = enum.auto()
    """It has a batch size, though its input may be batches already."""
    GIVES_SAMPLES = enum.auto()
    HOLDS_ARRAYS = enum.auto()
    SERVES_AGAIN = enum.auto()
    """The same memory comes out in a later pass."""
    JOINS = enum.auto()
    """It reads its inputs in turns, so that some start late."""
    MAY_SKIP_INPUT = enum.auto()
    """A whole pass may leave an input unread."""
    ENDS_EARLY = enum.auto()
    ENDS_WITH_SHORTEST = enum.auto()
    FLATTENS = enum.auto()
    """Its function returns datasets, which only the serialized graph shows."""
    HAS_NUMBERS = enum.auto()
    """Its arguments move samples, so they belong in a fingerprint."""
    FITS_A_SHARE = enum.auto()
    """A worker of tf.data service may apply it to its own share of the data."""
    DIVISIBLE = enum.auto()
    """tf.data service divides it among the workers by itself."""

    CALLS_PYTHON = enum.auto()
    USERS_PYTHON = enum.auto()
    """It calls Python that may keep state. This package's readers use the stateless call."""
    DRAWS = enum.auto()
    """It draws from a generator, although it has no `seed2` attribute to show that."""
    WRITES_VARIABLE = enum.auto()
    KEEPS_STATE = enum.auto()
    HOLDS_RESOURCE = enum.auto()
    """Its last input is its own memory or seed counter."""

    READS_FILES = enum.auto()
    """Its first input names the files that it reads."""
    READS_OUTSIDE = enum.auto()
    """Its result depends on something that the graph does not name."""
    KEEPS_FIRST_TEXT = enum.auto()
    """Any string that comes out is one of its first input's."""
    KEEPS_ALL_TEXT = enum.auto()
    """Any string that comes out is one of its inputs'."""
    CALLS_WITH_INPUTS = enum.auto()
    """It gives its functions nothing but its own inputs, whereas a loop feeds results back."""
    RETURNS_RESULTS = enum.auto()
    """What comes out is what its functions return."""
    VIEW = enum.auto()
    """Its result may share the memory of its first input."""


_IN_PLACE = "keeps_positions keeps_count"
_ONE_TO_ONE = f"one_to_one {_IN_PLACE}"
_HANDS_ON = "hands_on keeps_batching keeps_first_text"
_CALLS = "calls_with_inputs returns_results"

# Operations are named as in a graph, without "Parallel" and, unless it matters, their version.
_TABLE = {
    "AssertCardinalityDataset": f"{_IN_PLACE} {_HANDS_ON} keeps_shuffle",
    "BatchDataset": "batches sets_batch_size fits_a_share keeps_first_text",
    "CacheDataset": f"{_IN_PLACE} keeps_batching serves_again may_skip_input keeps_first_text",
    "CacheDatasetV2 RandomDatasetV2 ShuffleDatasetV3": "holds_resource",
    "ConcatenateDataset": "joins keeps_all_text",
    "DenseToRaggedDataset RestructuredDataset": _ONE_TO_ONE,
    "DirectedInterleaveDataset": "joins may_skip_input ends_with_shortest",
    "FilterDataset": f"{_HANDS_ON} fits_a_share calls_with_inputs",
    "FlatMapDataset InterleaveDataset": f"flattens fits_a_share {_CALLS}",
    "GroupByWindowDataset IgnoreErrorsDataset": "fits_a_share",
    "MapDataset": f"{_ONE_TO_ONE} keeps_batching keeps_shuffle fits_a_share {_CALLS}",
    "OptionsDataset PrefetchDataset": f"{_ONE_TO_ONE} {_HANDS_ON} keeps_shuffle fits_a_share",
    "PaddedBatchDataset": "batches sets_batch_size fits_a_share",
    "RandomDataset WindowDataset": "has_numbers",
    "RangeDataset": "has_numbers divisible keeps_all_text",
    "RebatchDataset": "sets_batch_size has_numbers fits_a_share",
    "RepeatDataset SkipDataset": f"{_HANDS_ON} has_numbers",
    "ShardDataset": _HANDS_ON,
    "ShuffleDataset": f"{_HANDS_ON} keeps_count has_numbers",
    "TakeDataset": f"{_HANDS_ON} has_numbers ends_early may_skip_input",
    "TakeWhileDataset": "ends_early may_skip_input",
    "TensorDataset": "holds_arrays serves_again divisible keeps_all_text",
    "TensorSliceDataset": "holds_arrays serves_again divisible keeps_all_text gives_samples",
    "UnbatchDataset": "gives_samples fits_a_share keeps_first_text",
    "WrapperDataset": f"{_ONE_TO_ONE} {_HANDS_ON} keeps_shuffle",
    "ZipDataset": f"{_ONE_TO_ONE} hands_on keeps_batching ends_with_shortest keeps_all_text",
    "EagerPyFunc GeneratorDataset PyFunc": "calls_python users_python",
    "PyFuncStateless": "calls_python",
    "RngReadAndSkip RngSkip": "draws",
    # A Keras layer draws by counting up a variable.
    "AssignAddVariableOp AssignSubVariableOp AssignVariableOp": "writes_variable keeps_state",
    "LookupTableInsert ResourceCountUpTo": "keeps_state",
    "IteratorGetNext": "keeps_state reads_outside",
    "CSVDataset FixedLengthRecordDataset ReadFile TFRecordDataset TextLineDataset": "reads_files",
    "DataServiceDataset LMDBDataset LoadDataset MatchingFilesDataset SqlDataset": "reads_outside",
    "SnapshotChunkDataset SnapshotDataset SnapshotDatasetReader Restore": "reads_outside",
    "ImmutableConst InitializeTableFromTextFile MatchingFiles": "reads_outside",
    "Placeholder ReaderRead Timestamp": "reads_outside",
    "EnsureShape ExpandDims Identity Reshape Squeeze": "view keeps_first_text",
    "Gather StridedSlice Unpack": "keeps_first_text",
    "Pack": "keeps_all_text",
    "Case If PartitionedCall StatefulPartitionedCall StatelessCase StatelessIf": _CALLS,
    "LegacyParallelInterleaveDataset": _CALLS,
}
_PROPERTIES = {
    name: functools.reduce(operator.or_, (Property[word] for word in words.upper().split()))
    for names, words in _TABLE.items()
    for name in names.split()
}


def has(subject: tf.data.Dataset | str, wanted: Property) -> bool:
    """Says whether a dataset's last operation, or a graph's operation, has any of `wanted`."""
    name = subject if isinstance(subject, str) else f"{lineage.operation(subject)}Dataset"
    return bool(_properties(name) & wanted)


def unversioned(name: str) -> str:
    return re.sub(r"V\d$", "", name)


def draws_from_state(node: Any) -> bool:
    """Says whether a graph's node gives other values each time that it runs."""
    return "seed2" in node.attr or has(node.op, Property.DRAWS)


@functools.lru_cache(maxsize=4096)
def _properties(name: str) -> Property:
    general = unversioned(name).removeprefix("Parallel" * ("Dataset" in name))
    return _PROPERTIES.get(name, Property.NONE) | _PROPERTIES.get(general, Property.NONE)
