"""The fast paths on their own, since the general path would hide it if they gave up."""

import os
import resource

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.geometry import cut
from crossfeed.loaders.arrays.storage.fast_path import (
    ChunkFastPath,
    ContiguousFastPath,
    open_fast_path,
)
from crossfeed.loaders.arrays.storage.layouts import Lookup
from crossfeed.loaders.files import kernel_reads
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.hdf5.index import index_files
from tests.support import assert_same, counting, write_h5

VALUES = counting(40, 20, 3, 5, dtype="int16")
CONTIGUOUS = {}
CHUNKED = {"chunks": (1, 3, 5), "compression": "gzip", "shuffle": True, "fletcher32": True}
both_layouts = pytest.mark.parametrize("storage", [CONTIGUOUS, CHUNKED], ids=["plain", "chunked"])


def write(folder, storage, count=1):
    return [write_h5(folder / f"{n}.h5", {"x": VALUES[n]}, **storage) for n in range(count)]


def fast_path_of(paths, reused=False, **cutting):
    open_files = OpenFiles(2)
    sources = [LocalFile(str(path), open_files) for path in paths]
    files, _ = index_files(sources, [Lookup("dataset", ("x",))], open_files)
    found = [(file.source, file.record[0][0].found) for file in files]
    field = Field("x", **cutting)
    return open_fast_path([(*each, cut(field, each[1].shape, False)) for each in found], reused)


def read(fast_path, segments, cells):
    out = np.zeros((len(segments), 3, 5), VALUES.dtype)
    return out if fast_path.read(np.array(segments), np.array(cells), out) else None


@pytest.fixture(scope="module", params=[CONTIGUOUS, CHUNKED], ids=["plain", "chunked"])
def fast_path(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSFEED_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        return fast_path_of(write(tmp_path_factory.mktemp("files"), request.param, len(VALUES)))


@given(
    st.sampled_from([1, 2, 16, 17, 40]),
    st.sampled_from([1, 11, 12, 60, 600]),
    st.integers(1, 4),
    st.integers(0, 2**16),
)
def test_any_cells_of_any_files(fast_path, files, runs, run_length, seed):
    generator = np.random.default_rng(seed)
    segments = generator.integers(0, files, runs).repeat(run_length)
    cells = (generator.integers(0, 17, (runs, 1)) + np.arange(run_length)).ravel()
    assert_same(read(fast_path, segments, cells), VALUES[segments, cells])


def test_following_cells_of_two_files_are_not_one_read(fast_path):
    assert_same(read(fast_path, [0, 1, 1], [3, 4, 5]), VALUES[[0, 1, 1], [3, 4, 5]])


def test_a_system_without_batched_reads(fast_path, monkeypatch):
    monkeypatch.setattr(kernel_reads, "_available", False)
    assert_same(read(fast_path, [1] * 20, range(19, -1, -1)), VALUES[1, ::-1])


def test_few_files_are_held_under_a_low_limit(tmp_path, monkeypatch):
    paths = write(tmp_path, CONTIGUOUS, len(VALUES))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (128, 128))
    fast_path, counts, real_open = fast_path_of(paths), [], os.open

    def counting_open(*arguments):
        counts.append(len(os.listdir("/dev/fd")))
        return real_open(*arguments)

    monkeypatch.setattr(os, "open", counting_open)
    segments, cells = np.divmod(np.random.default_rng(0).permutation(800), 20)
    assert_same(read(fast_path, segments, cells), VALUES[segments, cells])
    assert max(counts) - counts[0] <= 4


@pytest.mark.parametrize(
    ("storage", "options", "kind"),
    [
        (CONTIGUOUS, {"reused": True}, ContiguousFastPath),
        (CONTIGUOUS, {"iterate": (1,)}, ContiguousFastPath),
        (CHUNKED, {}, ChunkFastPath),
        (CHUNKED, {"reused": True}, type(None)),
        (CONTIGUOUS, {"axis": 1}, type(None)),
        (CONTIGUOUS, {"select": {2: slice(1, 4)}}, type(None)),
        (CONTIGUOUS, {"select": {1: slice(None, None, -1)}}, type(None)),
        ({"chunks": (2, 3, 5)}, {}, type(None)),
        ({"chunks": (1, 3, 4)}, {}, type(None)),
        ({"chunks": (1, 3, 5), "scaleoffset": 0}, {}, type(None)),
    ],
)
def test_which_layouts_it_takes(tmp_path, storage, options, kind):
    assert type(fast_path_of(write(tmp_path, storage), **options)) is kind


def test_mixed_layouts_are_left_to_the_general_path(tmp_path):
    assert fast_path_of(write(tmp_path / "a", CONTIGUOUS) + write(tmp_path / "b", CHUNKED)) is None


@both_layouts
@pytest.mark.parametrize("cells", [[19], range(19, -1, -1)])
@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 100)])
def test_it_gives_up_on_a_lost_or_truncated_file(tmp_path, storage, cells, harm):
    (path,) = write(tmp_path, storage)
    fast_path = fast_path_of([path])
    harm(path)
    assert read(fast_path, [0] * len(cells), cells) is None


def test_it_gives_up_on_a_damaged_or_unwritten_chunk(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (3, 3, 5), VALUES.dtype, **CHUNKED)
        dataset[0] = VALUES[0, 0]
        dataset.id.write_direct_chunk((1, 0, 0), b"not what gzip writes")
    fast_path = fast_path_of([tmp_path / "a.h5"])
    assert_same(read(fast_path, [0], [0]), VALUES[0, :1])
    assert read(fast_path, [0], [1]) is None
    assert read(fast_path, [0], [2]) is None
