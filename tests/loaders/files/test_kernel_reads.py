import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossfeed.loaders.files import kernel_reads
from crossfeed.loaders.files.kernel_reads import read_many
from tests.support import run_python

CONTENT = np.random.default_rng(0).bytes(10_000)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("reads") / "content"
    path.write_bytes(CONTENT)
    return path


@pytest.fixture(scope="module")
def descriptor(path):
    with path.open("rb") as file:
        if read(file.fileno(), [0], [1]) is None:
            pytest.skip("this system has no io_submit")
        yield file.fileno()


def read(descriptor, offsets, sizes):
    """The ranges joined, or None if the plain way must be used."""
    out, sizes = bytearray(sum(sizes)), np.array(sizes)
    descriptors, starts = np.full(len(sizes), descriptor), sizes.cumsum() - sizes
    done = read_many(descriptors, np.array(offsets), starts, sizes, memoryview(out))
    return bytes(out) if done else None


@given(st.sampled_from([1, 5, 255, 256, 257, 700]), st.integers(0, 2**16))
def test_any_ranges_equal_slices_of_the_file(descriptor, count, seed):
    generator = np.random.default_rng(seed)
    offsets, sizes = generator.integers(0, 9_900, count), generator.integers(1, 101, count)
    expected = b"".join(CONTENT[at : at + size] for at, size in zip(offsets, sizes, strict=True))
    assert read(descriptor, offsets, sizes) == expected


@pytest.mark.parametrize("offset", [9_995, 20_000, -1])
@pytest.mark.parametrize("sound_reads", [0, 300])
def test_a_short_or_failed_read_is_reported_and_leaves_no_trace(descriptor, offset, sound_reads):
    assert read(descriptor, [0] * sound_reads + [offset, 0], [10] * (sound_reads + 2)) is None
    assert read(descriptor, [7, 2], [3, 4]) == CONTENT[7:10] + CONTENT[2:6]


def test_a_descriptor_that_cannot_be_read(descriptor, path):
    with path.open("ab") as file:
        assert read(file.fileno(), [0], [4]) is None


@pytest.mark.parametrize("start", [5, -1])
def test_nothing_is_written_outside_the_buffer(descriptor, start):
    memory = bytearray(24)
    ranges = np.array([[descriptor], [0], [start], [4]])
    assert not read_many(*ranges, memoryview(memory)[8:16])
    assert not any(memory)


def test_a_system_that_refuses_the_call_is_asked_once(descriptor, monkeypatch):
    calls = []
    monkeypatch.setattr(kernel_reads, "_available", True)
    monkeypatch.setattr(kernel_reads, "_idle", [])
    monkeypatch.setattr(kernel_reads, "_system_call", lambda *call: calls.append(call) or -1)
    assert [read(descriptor, [0], [1]), read(descriptor, [0], [1])] == [None, None]
    assert len(calls) == 1


def test_threads_and_a_forked_child_read_at_once(descriptor, path):
    code = """
        import os, sys, numpy as np
        from concurrent.futures import ThreadPoolExecutor
        from crossfeed.loaders.files.kernel_reads import read_many
        file = open(sys.argv[1], "rb")
        content = np.frombuffer(file.read(), "u1")
        def is_right(seed):
            offsets, out = np.random.default_rng(seed).permutation(300), np.zeros(300, "u1")
            ones = np.ones(300, int)
            done = read_many(ones * file.fileno(), offsets, np.arange(300), ones, out.data)
            return done and (out == content[offsets]).all()
        assert is_right(0)
        child = os.fork()
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(is_right, range(200)))
        assert not child or os.wait()[1] == 0
    """
    run_python(code, os.fspath(path))
