"""What all commands share: finding files, errors, streams and signals."""

import os
import pty
import signal
import subprocess
import sys
import termios

import h5py
import numpy as np
import pytest

import crossfeed as cf
from crossfeed.cli.main import main
from crossfeed.loaders.files import atomic_write
from tests.cli.common import encoded_image, write_examples
from tests.support import counting, run_python, write_h5

COMMAND = [sys.executable, "-m", "crossfeed"]


def test_the_format_comes_from_the_content(run, tmp_path):
    with h5py.File(tmp_path / "block.tfrecord", "w", userblock_size=2048) as file:
        file["x"] = [1]
    write_examples(tmp_path / "records.h5", [{"x": [1]}], "ZLIB")
    cf.write_tfrecord("set/train", [{"x": 1}] * 3, num_shards=2)
    (tmp_path / "set/README").write_text("notes")
    expected = {"block.tfrecord": "hdf5", "records.h5": "tfrecord", "set/train@2": "tfrecord"}
    expected |= {"set": "tfrecord", "set/tr*": "tfrecord"}
    assert {path: run("inspect", path, "--json").json["format"] for path in expected} == expected


def test_a_mixed_folder_needs_a_format(run, refusal, tmp_path):
    write_h5(tmp_path / "a.h5", {"x": [1]})
    write_examples(tmp_path / "a.tfrecord", [{"x": [1]}])
    assert "--format hdf5" in refusal("verify", ".")
    assert run("verify", ".", "--format=tfrecord").out.startswith("1 TFRecord file")


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["a.h5", "a.tfrecord", "records"])
def test_other_formats_give_way_to_hdf5_and_tfrecord(run, tmp_path, name):
    path = tmp_path / name
    write_h5(path, {"x": [1]}) if name == "a.h5" else write_examples(path, [{"x": [1]}])
    (tmp_path / "grid.png").write_bytes(encoded_image(np.zeros((4, 4), np.uint8)))
    assert run("verify", ".").err == ""
    np.save("mean.npy", [1])
    result = run("inspect", ".", "--json")
    assert result.json["files"] == [str(path)]
    assert "For the NumPy ones, pass --format npy." in result.err


@pytest.mark.one_backend
def test_the_newer_formats_are_named_and_not_converted(run, refusal, tmp_path):
    np.save("a.npy", [1])
    for name in ("cat", "dog", "a.zarr"):
        (tmp_path / name).mkdir()
    (tmp_path / "cat/a.png").touch()
    assert run("verify", ".").out.startswith("1 NumPy file")
    (tmp_path / "dog/a.png").touch()
    (tmp_path / "a.zarr/zarr.json").touch()
    assert "Zarr, NumPy and image files" in refusal("inspect", ".")
    assert run("verify", ".", "--format=npy").out.startswith("1 NumPy file")
    assert "convert reads only HDF5 and TFRecord" in refusal("convert", "a.npy", "a.h5")
    write_h5(tmp_path / "a.h5", {"x": [1]})
    assert "converted to HDF5 or TFRecord" in refusal("convert", "a.h5", "b.zarr")


@pytest.mark.parametrize(
    ("arguments", "message", "status"),
    [
        ("inspect gone", "'gone' does not exist", 1),
        ("inspect empty", "no files under 'empty'", 1),
        ("inspect pointer", "it is a Git LFS pointer. Run `git lfs pull`", 1),
        ("inspect pipe.h5", "a pipe or a device", 1),
        ("inspect bad", "2 files cannot be loaded: ", 1),
        ("bench a.h5 -k y", "no dataset 'y'. The keys are: 'x'", 1),
        ("bench a.h5 --axis=3 -k x", "no axis 3", 1),
        ("bench a.h5 --seconds=nan", "not a positive number", 2),
        ("inspect a.h5 --axis=last", "neither an integer nor 'none'", 2),
        ("preview a.h5", "'--output'. See `crossfeed preview --help`", 2),
        ("inspekt", "No such command", 2),
    ],
)
def test_an_error_is_one_line(refusal, tmp_path, arguments, message, status):
    write_h5(tmp_path / "a.h5", {"x": [1]})
    for folder in ("empty", "bad"):
        (tmp_path / folder).mkdir()
    for name in ("pointer", "bad/a.h5", "bad/b.h5"):
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    os.mkfifo(tmp_path / "pipe.h5")
    assert message in refusal(*arguments.split(), status=status)


@pytest.mark.one_backend
def test_commands_on_arrays_and_images_import_no_framework(tmp_path):
    code = """
        import os, sys
        from crossfeed.cli.main import main
        os.chdir(sys.argv[1])
        assert main(["inspect", "a.h5"]) == 0
        assert "ml_dtypes" not in sys.modules  # It alone takes a second.
        commands = "verify a.h5", "preview a.h5 -o a.png", "convert a.h5 b.h5"
        commands += "bench a.npy --seconds=0.01", "bench pets --seconds=0.01"
        assert [main(command.split()) for command in commands] == [0] * 5
        assert not {"tensorflow", "keras", "jax", "torch"} & set(sys.modules)
    """
    write_h5(tmp_path / "a.h5", {"x": counting(2, 8, 8)})
    np.save(tmp_path / "a.npy", [1])
    (tmp_path / "pets/cat").mkdir(parents=True)
    (tmp_path / "pets/cat/a.png").write_bytes(encoded_image(np.zeros((4, 4), np.uint8)))
    assert run_python(code, tmp_path).stderr == ""  # No progress bar goes into a pipe.


@pytest.mark.one_backend
def test_tensorflow_is_imported_in_silence(tmp_path):
    path = write_examples(tmp_path / "a.tfrecord", [{"x": [1]}])
    environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    command = [*COMMAND, "convert", path, tmp_path / "a.h5"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_bar_and_perhaps_style(tmp_path, monkeypatch, no_color):
    path = write_h5(tmp_path / "a.h5", {"x": [1]})
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 80))
    with open(device, "w") as terminal, open(screen, "rb", 0) as shown, monkeypatch.context() as on:
        on.setattr(sys, "stdout", terminal)
        on.setattr(sys, "stderr", terminal)
        assert main(["verify", str(path)]) == 0
        text = b""
        while b"No damage" not in text:
            text += shown.read(4096)
    assert b"Verifying" in text
    assert (b"\x1b[" in text) == (not no_color)


@pytest.mark.one_backend
def test_a_closed_pipe_and_a_plain_locale_cause_no_noise(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"\u732b": [1]})
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    result = subprocess.run([*COMMAND, "inspect", path], capture_output=True, env=environment)
    assert b'"\\u732b"' in result.stdout
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*COMMAND, "inspect", path], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert result.stderr == b""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_removes_the_drafts(tmp_path, monkeypatch, number):
    path = write_h5(tmp_path / "a.h5", {"x": [1]}, chunks=True)
    monkeypatch.setattr(atomic_write, "sync", lambda _: signal.raise_signal(number))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            sys.exit(main(["convert", str(path), str(tmp_path / "b.h5")]))
    finally:
        signal.signal(signal.SIGINT, before)
    assert list(tmp_path.iterdir()) == [path]
