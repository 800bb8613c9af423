"""Columns of JPEG and PNG images."""

import threading
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from crossfeed.errors import DataWarning, callers_level, printable
from crossfeed.loaders.arrays.reading.encoded_images import ImageError, decode_image, has_palette
from crossfeed.loaders.tfdata.epoch_variable import plain_function
from crossfeed.loaders.tfdata.python_call import call_python
from crossfeed.loaders.tfrecord.framing import Place, Record
from crossfeed.loaders.tfrecord.parsing.columns import Column, Parsed, Shaped, Values, map_strings
from crossfeed.loaders.tfrecord.parsing.expectations import unfit
from crossfeed.loaders.tfrecord.parsing.features import EncodedImage
from crossfeed.loaders.tfrecord.parsing.survey import Key, Survey
from crossfeed.loaders.tfrecord.protos import strings_of

_DEEP_PNG = r"\CPNG\C{20}\x10"  # The signature, and the header up to a bit depth of 16.


@dataclass(frozen=True)
class ImageDecoder:
    """Decodes in Python where the records' places are known, so that an error can name one."""

    strings: Values
    image: EncodedImage
    file_names: Sequence[str]
    max_bytes: int
    _unwarned: threading.Lock = field(default_factory=threading.Lock, compare=False, repr=False)
    """Whichever thread first meets a palette takes this for good, and warns."""

    def decode(self, parsed: Parsed) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the pixels of all images in one vector, and each image's shape."""
        strings = self.strings.batch(parsed)
        owners = tf.range(parsed.rows)
        while isinstance(strings, tf.RaggedTensor):
            owners, strings = tf.repeat(owners, strings.row_lengths()), strings.values
        owners = tf.repeat(owners, strings.shape[1:].num_elements())
        strings = tf.reshape(strings, [-1])
        if parsed.places is None:
            return self._decode_in_graph(strings)
        inputs = [strings, tf.gather(parsed.places, owners)]
        values, shapes = call_python(self._decode, inputs, [self.image.dtype, tf.int64])
        return tf.ensure_shape(values, [None]), tf.ensure_shape(shapes, [None, 3])

    def _decode(self, strings: NDArray[Any], places: NDArray[np.int64]) -> list[NDArray[Any]]:
        images = []
        for data, (file, number, offset) in zip(strings, places.tolist(), strict=True):
            try:
                images.append(self._decode_one(data))
            except ImageError as error:
                place = Place(self.file_names[file], number, offset)
                problem = f"is not the image asked for: {printable(error)}"
                remedy = "Correct the EncodedImage, or write the record again."
                raise unfit(place, self.strings.key, problem, remedy) from None
            self._warn_of_palette(data, self.file_names[file], number)
        values = np.concatenate([np.empty(0, self.image.dtype), *(each.ravel() for each in images)])
        return [values, np.array([each.shape for each in images], np.int64).reshape(-1, 3)]

    def look_for_palettes(self, records: Iterable[Record]) -> None:
        """Warns if these records would lose a mask's classes, which a graph could not do."""
        key = self.strings.key
        for data, file, number, _ in records if self.image.channels == 1 else ():
            for image in strings_of(data, key.name, key.in_lists):
                self._warn_of_palette(image, file, number)

    def _warn_of_palette(self, image: bytes, file: str, number: int) -> None:
        if self.image.channels == 1 and has_palette(image) and self._unwarned.acquire(False):
            message = (
                f"The {self.strings.key} of record {number} in {file!r} has a palette, and "
                "channels=1 gives the brightness of its colours. Pass channels='index' for the "
                "classes of a mask, or else channels=3, and then use tf.image.rgb_to_grayscale."
            )
            warnings.warn(printable(message), DataWarning, stacklevel=callers_level())

    def _decode_one(self, data: bytes) -> NDArray[Any]:
        pixels = decode_image(data, self.image.channels, self.max_bytes)
        if pixels.dtype != self.image.dtype:
            raise ImageError(f"it is {pixels.dtype}, not {self.image.dtype}")
        if self.image.size not in (None, pixels.shape[:2]):
            raise ImageError(f"its size is {pixels.shape[:2]}, not {self.image.size}")
        return pixels

    def _decode_in_graph(self, strings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        channels, dtype = self.image.shape[-1], tf.as_dtype(self.image.dtype)
        if self.image.channels == "index":
            raise ValueError(
                f"TensorFlow cannot decode the {self.strings.key} with channels='index'. Read "
                "without graph_only and tf.data service, or store grey masks and pass channels=1."
            )

        @plain_function
        def decode(data: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            # TensorFlow would rescale an image of the other depth.
            is_deep = tf.strings.regex_full_match(tf.strings.substr(data, 0, 25), _DEEP_PNG)
            tf.debugging.assert_equal(
                is_deep, dtype == tf.uint16, f"An image of {self.strings.key} is not {dtype.name}."
            )
            if dtype == tf.uint16:
                pixels = tf.io.decode_png(data, channels, dtype)
            else:  # This operation reads PNG too.
                pixels = tf.io.decode_jpeg(data, channels, dct_method="INTEGER_ACCURATE")
            pixels = tf.ensure_shape(pixels, self.image.shape)
            return tf.reshape(pixels, [-1]), tf.shape(pixels, tf.int64)

        signature = tf.RaggedTensorSpec([None], dtype, ragged_rank=0), tf.TensorSpec([3], tf.int64)
        rows, shapes = tf.map_fn(decode, strings, fn_output_signature=signature)
        return rows.values, shapes


class _Images(Column):
    needs_places = True

    def __init__(self, decoder: ImageDecoder) -> None:
        self._decoder, self._strings = decoder, decoder.strings
        self.shape = decoder.image.shape

    def specs(self) -> dict[Key, Any]:
        return self._strings.specs()

    def check(self, survey: Survey) -> None:
        self._strings.check(survey)

    def check_contents(self, records: Iterable[Record]) -> None:
        self._decoder.look_for_palettes(records)


class ImagesOfOneSize(_Images):
    """Decodes an image from each string, however many strings a record has."""

    @property
    def is_dense(self) -> bool:
        return self._strings.is_dense

    def batch(self, parsed: Parsed) -> Any:
        pixels, _ = self._decoder.decode(parsed)
        return map_strings(self._strings.batch(parsed), lambda _: pixels, self.shape)


class ImagesOfAnySize(_Images, Shaped):
    """Decodes one image from each record."""

    def flat(self, parsed: Parsed) -> tuple[tf.Tensor, tf.Tensor]:
        return self._decoder.decode(parsed)
