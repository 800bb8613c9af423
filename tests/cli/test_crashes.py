"""Files on which libhdf5 crashes or hangs, full disks, and the child process that bears them."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import psutil
import pytest

import crossfeed as cf
from crossfeed.cli.isolation import StoppedError, isolated
from crossfeed.cli.watchdog import working_on
from tests.cli.test_rechunk import everything
from tests.loaders.files.servers import Web, serving
from tests.support import SAMPLES, counting, eventually, needs, needs_samples, write_h5

one_backend = pytest.mark.one_backend
has_the_bugs = pytest.mark.skipif(
    h5py.version.hdf5_version_tuple > (1, 14, 6), reason="a later HDF5 may refuse these files"
)
preview_and_bench = pytest.mark.parametrize(
    "command", [pytest.param("preview d -o a.png", marks=one_backend), "bench d --seconds=0.01"]
)
STRING_TYPE = bytes.fromhex("1901010010000000")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("CROSSFEED_STALL_SECONDS", "1")


def sound(name):
    return write_h5(Path(name), {"images": counting(3, 8, 8), "label": ["a", "bc", "d"]})


def crashing(name):
    """Its strings are of an unknown kind."""
    path = sound(name)
    path.write_bytes(path.read_bytes().replace(STRING_TYPE, b"\x19\xfe" + STRING_TYPE[2:]))


def spoil_heap(path):
    """Gives the first entry of the last heap of strings no size, so that HDF5 never leaves it."""
    content = bytearray(path.read_bytes())
    start = content.rindex(b"GCOL") + 16
    content[start : start + 16] = bytes(16)
    path.write_bytes(content)


def blocking(name):
    """It links to a pipe, on which any version of HDF5 waits for ever."""
    os.mkfifo(pipe := os.path.abspath("pipe"))
    with h5py.File(sound(name), "a") as file:
        file["far"] = h5py.ExternalLink(pipe, "x")


@pytest.fixture
def folder(run):
    """Two files that crash libhdf5, each between sound ones."""
    for name, write in zip("abcde", [sound, crashing] * 2 + [sound], strict=True):
        write(f"d/{name}.h5")


def named(text):
    return [name for name in "abcde" if f"/d/{name}.h5' crashed (" in text]


@one_backend
@has_the_bugs
@pytest.mark.parametrize("options", [[], ["--key=label"]])
def test_verify_goes_on_after_a_crash(run, folder, options):
    result = run("verify", "d", *options, status=1)
    assert (named(result.out), result.err) == (["b", "d"], "")
    assert f": {3 if options else 6} datasets read" in result.out
    assert "Reading 'label' in " in result.out


@one_backend
@has_the_bugs
def test_inspect_suggests_only_the_files_that_load(run, refusal, folder):
    report = run("inspect", "d", "--json").json
    assert named(" ".join(report["problems"])) == ["b", "d"]
    assert [key["samples"] for key in report["keys"]] == [9, 9]
    assert '["d/a.h5", "d/c.h5", "d/e.h5"]' in report["call"]
    assert named(refusal("inspect", "d/b.h5")) == ["b"]


@one_backend
@has_the_bugs
@pytest.mark.parametrize("target", ["new", "new.tfrecord"])
def test_convert_names_every_file_and_keeps_nothing(refusal, folder, target):
    assert named(refusal("convert", "d", target)) == ["b", "d"]
    assert os.listdir() == ["d"]


@has_the_bugs
@preview_and_bench
def test_preview_and_bench_use_the_other_files(run, folder, command):
    result = run(*command.split())
    assert named(result.err) == ["b", "d"]
    assert "9 samples" in result.out


@has_the_bugs
@preview_and_bench
def test_a_hang_deep_in_the_values_is_traced_to_its_file(run, impatient, command):
    for name in "ab":
        with h5py.File(write_h5(Path(f"d/{name}.h5"), {}), "w") as file:
            file["images"] = counting(3, 8, 8)
            labels = file.create_dataset("label", (3,), h5py.string_dtype())
            for row in range(3):
                labels[row] = "x" * 70_000  # Each needs a heap of its own.
    spoil_heap(Path("d/b.h5"))
    assert run("inspect", "d", "--json").json["problems"] == []
    result = run(*command.split())
    assert "b.h5' hung" in result.err
    assert "3 samples" in result.out


@one_backend
def test_a_wait_that_never_ends_is_a_hang(run, impatient):
    blocking("d/a.h5")
    sound("d/b.h5")
    out = run("verify", "d", status=1).out
    assert f"Reading 'far' in {os.path.abspath('d/a.h5')!r} hung" in out
    assert out.endswith("1 of 2 files.\n")


@one_backend
def test_nothing_is_replaced_if_the_links_of_the_input_are_unknown(refusal, impatient):
    blocking("a.h5")
    Path("b.h5").write_text("mine")
    assert "a.h5' hung" in refusal("convert", "a.h5", "b.h5", "--overwrite")
    assert Path("b.h5").read_text() == "mine"


@one_backend
@has_the_bugs
def test_a_damaged_file_in_the_target_folder_stays(run, impatient):
    sound("old/a.h5")
    with h5py.File(write_h5(Path("new/b.h5"), {}), "a") as file:
        file.attrs["__crossfeed__"] = "{}"
    spoil_heap(Path("new/b.h5"))
    assert "'new/b.h5'. They stay" in run("convert", "old", "new", "--overwrite").err


@one_backend
@needs_samples
def test_the_damaged_samples(run, impatient):
    out = run("verify", SAMPLES / "damaged", status=1).out
    assert all(path.name in out for path in (SAMPLES / "damaged").iterdir())


@one_backend
def test_only_a_lack_of_progress_is_limited(impatient):
    def work(pauses, size=0):
        sleep = ctypes.PyDLL(None).usleep  # It keeps the GIL, as most of h5py does.
        with working_on("a.h5", size=size):
            return [sleep(int(pause * 1e6)) for pause in pauses]

    assert isolated(lambda: work([0.01] * 150)) == [0] * 150
    assert isolated(lambda: work([1.5], size=10**9)) == [0]
    assert isolated(lambda: time.sleep(1.5)) is None
    with pytest.raises(StoppedError, match=r"'a\.h5' hung"):
        isolated(lambda: work([100]))


@one_backend
@pytest.mark.parametrize("limit", ["soon", "0", "nan"])
def test_a_bad_limit_is_refused(refusal, monkeypatch, limit):
    monkeypatch.setenv("CROSSFEED_STALL_SECONDS", limit)
    assert "must be a positive number" in refusal("verify", sound("a.h5"))


@one_backend
@pytest.mark.parametrize(
    ("kill", "number", "status"),
    [
        (os.killpg, signal.SIGINT, 130),
        (os.kill, signal.SIGTERM, 143),
        (os.kill, signal.SIGKILL, -9),
    ],
)
def test_the_child_ends_with_the_command(run, monkeypatch, kill, number, status):
    blocking("a.h5")
    monkeypatch.setenv("CROSSFEED_STALL_SECONDS", "inf")
    # Background jobs ignore Ctrl-C.
    code = "import signal, runpy; signal.signal(2, signal.default_int_handler); "
    command = [sys.executable, "-c", code + "runpy.run_module('crossfeed')", "verify", "a.h5"]
    with psutil.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as parent:

        def is_ready(child):
            with contextlib.suppress(psutil.Error):  # Imports start programs of their own.
                return any(each.path.endswith("a.h5") for each in child.open_files())

        try:
            eventually(lambda: any(map(is_ready, parent.children())))
            (child,) = parent.children()
        finally:
            kill(parent.pid, number)
        assert (parent.wait(), parent.stderr.read().strip()) == (status, b"")

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(has_ended)


@one_backend
@has_the_bugs
@needs("aiohttp")
def test_a_child_reads_from_a_web_server(run, folder, tmp_path):
    with serving(Web, tmp_path / "d") as server:
        urls = [f"{server.url}/{name}.h5" for name in "abc"]
        assert "1 of 3 files" in run("verify", *urls, status=1).out
        assert "6 samples" in run("preview", *urls, "-o", "a.png").out
        run("convert", urls[0], "a.h5")
    assert everything(tmp_path / "a.h5") == everything(tmp_path / "d/a.h5")


def refusal_with_room(size, refusal, *arguments):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # Python would keep a file cut short.
            return refusal(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param("a.h5 b.h5", marks=one_backend),
        pytest.param("a.h5 b.h5 --compression=gzip", marks=one_backend),
        "a.h5 b.tfrecord",
        "a.tfrecord b.h5 --compression=lzf",
    ],
)
def test_a_full_disk_is_an_error_wherever_it_fills(run, refusal, arguments):
    values = np.random.default_rng(0).random((20, 500))
    with h5py.File(write_h5(Path("a.h5"), {"x": values}, chunks=(2, 50)), "a") as file:
        file["plain"], file["text"] = values, ["text" * 100] * 20
        file.attrs["large"] = values[0]
    cf.write_tfrecord("a.tfrecord", ({"x": row, "text": b"text" * 100} for row in values))
    source, target, *options = arguments.split()
    run("convert", source, target, *options)
    size = os.path.getsize(target)
    os.remove(target)
    for room in np.linspace(0, size - 1, 3 if "tfrecord" in arguments else 9, dtype=int).tolist():
        line = refusal_with_room(room, refusal, "convert", source, target, *options)
        assert f"{target!r} cannot be written: File too large" in line
        assert sorted(os.listdir()) == ["a.h5", "a.tfrecord"]


@one_backend
def test_groups_may_be_nested_deeper_than_pythons_stack(run):
    key = "g/" * 1100 + "x"
    write_h5(Path("a.h5"), {key: [1, 2, 3]})
    (found,) = run("inspect", "a.h5", "--json").json["keys"]
    assert (found["key"], found["samples"]) == (key, 3)
