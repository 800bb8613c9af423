"""The column behind `Source.rescale`, which converts parsed values as arrays are converted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders.core.conversion import Rescale, UnfitValueError
from crossfeed.loaders.tfdata.python_call import call_python
from crossfeed.loaders.tfrecord.framing import Place
from crossfeed.loaders.tfrecord.parsing.columns import Column, Parsed
from crossfeed.loaders.tfrecord.parsing.survey import Key, Survey


@dataclass(frozen=True)
class RescaledColumn(Column):
    column: Column
    name: str
    conversion: Rescale
    file_names: Sequence[str]

    needs_places = True

    @property
    def is_dense(self) -> bool:
        return self.column.is_dense

    def specs(self) -> dict[Key, Any]:
        return self.column.specs()

    def check(self, survey: Survey) -> None:
        self.column.check(survey)

    def batch(self, parsed: Parsed) -> Any:
        return self._converted(self.column.batch(parsed), parsed.places, batched=True)

    def sample(self, parsed: Parsed) -> Any:
        return self._converted(self.column.sample(parsed), parsed.places, batched=False)

    def _converted(self, values: Any, places: tf.Tensor, batched: bool) -> Any:
        """`places` has a row for each row of a batch, or one row for a sample."""
        if not isinstance(values, tf.Tensor):
            if batched:
                is_sparse = isinstance(values, tf.SparseTensor)
                rows = values.indices[:, 0] if is_sparse else values.value_rowids()
                places = tf.gather(places, rows)
            return values.with_values(self._converted(values.values, places, batched))

        def convert(stored: NDArray[Any], places: NDArray[np.int64]) -> NDArray[Any]:
            out = np.empty(np.shape(stored), self.conversion.dtype)
            try:
                self.conversion(np.array(stored), out)
            except UnfitValueError as error:
                file, record, offset = places[error.row * batched].tolist()
                place = Place(self.file_names[file], record, offset)
                raise DataError(f"{place}: the feature {self.name!r} {error}") from None
            return out

        (converted,) = call_python(convert, [values, places], [tf.float32])
        return tf.ensure_shape(converted, values.shape)
