"""Fuzz the framing, the inflater and the survey with atheris. `nox -s fuzz` runs this."""

import contextlib
import gzip
import json
import sys
import zlib

import atheris

with atheris.instrument_imports(include=["crossfeed"]):
    from crossfeed.errors import DataError
    from crossfeed.loaders.tfrecord.compression import detect, inflated
    from crossfeed.loaders.tfrecord.parsing.inference import feature_names, infer
    from crossfeed.loaders.tfrecord.parsing.survey import Survey

from tests.loaders.tfrecord.reference import actual_split, cut, expected_split, frame


def changed(content, provider):
    content = bytearray(content)
    for _ in range(provider.ConsumeIntInRange(0, 2) if content else 0):
        content[provider.ConsumeIntInRange(0, len(content) - 1)] ^= provider.ConsumeUInt(1)
    return bytes(content[: len(content) - provider.ConsumeIntInRange(0, len(content))])


def one_input(data):
    provider = atheris.FuzzedDataProvider(data)
    size, count = provider.ConsumeIntInRange(1, 300), provider.ConsumeIntInRange(0, 4)
    # Framing the records gets the fuzzer past checksums that it could never guess.
    records = [provider.ConsumeBytes(provider.ConsumeIntInRange(0, 80)) for _ in range(count)]
    sound = b"".join(map(frame, records))
    for content in (data, changed(sound, provider)):
        assert actual_split(cut(content, size)) == expected_split(content)

    compress = zlib.compress if provider.ConsumeBool() else lambda raw: gzip.compress(raw, mtime=0)
    packed = changed(compress(sound), provider)
    if compression := detect(packed[:12]):
        found, damage = actual_split(inflated(lambda: cut(packed, size), compression))
        assert all(record in records for record, _, _ in found)
        assert damage or [record for record, _, _ in found] == records

    with contextlib.suppress(DataError):
        survey = Survey()
        for number, record in enumerate(records):
            survey.add((record, "", number, 0))
        cached = Survey.from_json(json.loads(json.dumps(survey.to_json())))
        for key in feature_names(survey).values():
            assert infer(survey, key) == infer(cached, key)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
