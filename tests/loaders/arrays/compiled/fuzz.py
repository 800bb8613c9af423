"""Fuzz the compiled loop with atheris, under the sanitizers. `nox -s fuzz_loop` runs this.

Any arguments may be refused or given up on. None may touch memory outside the arrays, and a chunk
that the loop accepts must hold what the NumPy path decodes.
"""

import contextlib
import os
import sys
import tempfile

import atheris
import numpy as np

from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.storage import codecs
from tests.loaders.arrays.compiled.test_loop import FILTERS, REAL, copy, stored_chunk

VALUES = (np.arange(300) % 7).astype("u2")
CHUNKS = [
    stored_chunk(VALUES, {**options, "shuffle": shuffle, "fletcher32": checksum})
    for options in FILTERS.values()
    for shuffle in (False, True)
    for checksum in (False, True)
]
FILE = tempfile.NamedTemporaryFile()  # noqa: SIM115


def save(content):
    os.pwrite(FILE.fileno(), content, 0)
    os.truncate(FILE.fileno(), len(content))


def damaged_chunk(provider):
    codes, mask, stored = provider.PickValueInList(CHUNKS)
    stored = bytearray(stored[: len(stored) - provider.ConsumeIntInRange(0, 4) ** 2] or b"\0")
    for _ in range(provider.ConsumeIntInRange(0, 4)):
        stored[provider.ConsumeIntInRange(0, len(stored) - 1)] = provider.ConsumeUInt(1)
    save(stored)
    mask ^= provider.PickValueInList([0, 0, 0, 0, 1, 2, 3, 4])
    size = provider.PickValueInList([len(stored), -1])
    out, plain = np.zeros_like(VALUES), bytearray(VALUES.nbytes)
    more = {"chunks": [[0, size, mask]], "encoding": (loop.filters_for(codes), 600, b"")}
    if copy([FILE.name], [0], [2], out, loop.kernel_for(out.dtype), **more):
        codecs.decode(memoryview(stored), codes, mask, 2, memoryview(plain))
        assert out.tobytes() == plain


def any_boxes(provider):
    def numbers(count, most):
        return [
            provider.ConsumeInt(8) if provider.ConsumeUInt(1) > 250 else small(most)
            for _ in range(count)
        ]

    def small(most):
        return provider.ConsumeIntInRange(0, most)

    stored, count, rank = np.dtype(provider.PickValueInList(REAL)), small(4), small(3)
    converts, flags = provider.ConsumeBool(), [provider.ConsumeBool() for _ in range(3)]
    kind = loop._TYPES.index(stored.str[1:]) * converts
    kernel = kind, stored.itemsize, not stored.isnative, *flags, -1e30, 1e30, 1, 2, 3, 4
    if provider.ConsumeBool():
        kernel += b"", (provider.ConsumeBool(), provider.ConsumeBool(), 1, 2, 0, 300, 0.5, 7)
    shape = [small(4) for _ in range(small(2))] + [small(40) for _ in range(rank)]
    out = np.zeros(shape, "f4" if converts else stored)[
        (slice(None, None, -1),) * small(len(shape))
    ]
    memory, more = np.ones(small(20_000), np.uint8), {}
    save(memory.data)
    if provider.ConsumeBool():
        more["chunks"] = [numbers(2, 2000) + numbers(1, 3) for _ in range(count)]
        for chunk in more["chunks"]:
            chunk[1] = provider.PickValueInList([chunk[1], chunk[1], -1, 0])
        filters = bytes(small(len(loop._FILTERS) - 1) for _ in range(small(2)))
        more["encoding"] = filters, small(2000), bytes(stored.itemsize * small(1))
    with contextlib.suppress(ValueError):
        copy(
            [FILE.name, memory],
            numbers(count, 2000),
            numbers(rank, provider.PickValueInList([8, 300, 10_000])),
            np.asarray(out),
            kernel,
            which=numbers(count, 1),
            rows=numbers(count, 4) if provider.ConsumeBool() else None,
            parts=numbers(2 * rank * count, 20) if provider.ConsumeBool() else None,
            **more,
        )


def any_entries(provider):
    def numbers(count, dtype, most=12):
        wild = (provider.ConsumeUInt(1) > 250 for _ in range(count))
        found = [provider.ConsumeInt(8) if w else provider.ConsumeIntInRange(0, most) for w in wild]
        return np.array(found, np.int64).astype(dtype)

    entries, rows, columns, height, kept = numbers(5, "u1") % 13
    out = np.zeros((height, kept), provider.PickValueInList(["u1", "i2", "f4", "i8", "f8"]))
    indices = numbers(entries, provider.PickValueInList(["i4", "i8"]))
    places = numbers(columns, "u4") if provider.ConsumeBool() else None
    width = int(numbers(1, "i8")[0] if provider.ConsumeBool() else columns)
    stored = np.ones(entries, out.dtype), out.dtype.kind == "f", indices, indices.itemsize
    with contextlib.suppress(ValueError):
        loop.extension.scatter(
            *stored, numbers(rows, "i8", 3), numbers(rows, "i8"), places, width, out
        )


def one_input(data):
    provider = atheris.FuzzedDataProvider(data)
    loop.extension.instruction_set(provider.PickValueInList(["baseline", "AVX2"]))
    provider.PickValueInList([damaged_chunk, any_boxes, any_entries])(provider)


if __name__ == "__main__":
    loop.description()  # It links every filter.
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
