"""Read one file through, to count its records, check them and survey their features."""

import array
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.tfrecord.compression import Compression, compression_of, content
from crossfeed.loaders.tfrecord.framing import FRAME_BYTES, Damage, split_records
from crossfeed.loaders.tfrecord.parsing.survey import Survey

_MAX_DAMAGE_KEPT = 10


@dataclass
class Losses:
    """Counts the damage that was passed over, and keeps examples of it."""

    records: int = 0
    file_ends: int = 0
    examples: list[Damage] = field(default_factory=list)

    def add(self, damage: Damage) -> None:
        self.file_ends += damage.ends_file
        self.records += not damage.ends_file
        if damage.ends_file or len(self.examples) < _MAX_DAMAGE_KEPT:
            self.examples.append(damage)


@dataclass
class Scan:
    compression: Compression
    count: int
    """The number of sound records."""
    total_bytes: int
    largest: int
    losses: Losses
    survey: Survey | None
    edges: NDArray[np.int64]
    """For a plain file: where each frame starts, and where the last sound one ends."""
    skipped: NDArray[np.int64]
    """For a plain file: the numbers of the damaged frames among those."""


def scan_file(
    source: SourceFile,
    size: int,
    *,
    most_bytes: int,
    with_survey: bool,
    skip_damaged: bool,
    on_read: Callable[[int], None],
) -> Scan:
    compression = compression_of(source, size)
    survey = Survey() if with_survey else None
    losses = Losses()
    edges, skipped = array.array("q"), array.array("q")
    count = total_bytes = largest = end = frames = 0

    def on_damage(damage: Damage) -> None:
        if not skip_damaged:
            raise damage.error()
        losses.add(damage)
        if not compression:
            edges.append(damage.place.offset)
            skipped.append(damage.place.number)

    pieces = content(source, size, compression, on_read)
    for record in split_records(pieces, source.name, most_bytes, on_damage):
        length = len(record[0])
        count += 1
        total_bytes += length
        if length > largest:
            largest = length
        if not compression:
            edges.append(record[3])
            frames, end = record[2] + 1, record[3] + length + FRAME_BYTES
        if survey is not None:
            survey.add(record)

    del edges[frames:]
    edges.append(end)
    numbers = np.array(skipped, np.int64)
    places = np.array(edges, np.int64), numbers[numbers < frames]
    return Scan(compression, count, total_bytes, largest, losses, survey, *places)
