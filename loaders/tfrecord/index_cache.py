"""Encode the scan of a TFRecord file for the index store, as JSON values and two int64 arrays."""

from typing import Any

import numpy as np

from crossfeed.loaders.tfrecord.framing import Damage, Place
from crossfeed.loaders.tfrecord.parsing.survey import Survey
from crossfeed.loaders.tfrecord.scan import Losses, Scan


def encoded(scan: Scan) -> tuple[Any, bytes]:
    record = [
        [scan.compression, scan.count, scan.total_bytes, scan.largest],
        [scan.losses.records, scan.losses.file_ends, scan.losses.examples],
        scan.survey and scan.survey.to_json(),
        len(scan.edges),
    ]
    return record, np.concatenate([scan.edges, scan.skipped], dtype="<i8").tobytes()


def decoded(record: Any, tables: bytes) -> Scan:
    (compression, count, total_bytes, largest), lost, survey, edge_count = record
    records, file_ends, examples = lost
    losses = Losses(records, file_ends, [Damage(Place(*place), *rest) for place, *rest in examples])
    edges, skipped = np.split(np.frombuffer(tables, "<i8"), [edge_count])
    survey = survey and Survey.from_json(survey)
    return Scan(compression, count, total_bytes, largest, losses, survey, edges, skipped)
