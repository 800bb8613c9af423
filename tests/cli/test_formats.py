"""The table of formats. This module is also the whole code of a toy format: JSON of pictures."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from crossfeed.cli.commands import inspect, verify
from crossfeed.cli.data import Data
from crossfeed.cli.formats import FORMATS, Format
from crossfeed.loaders.files.finding.find import find_files
from tests.support import ROOT, counting, run_python, write_h5

pytestmark = pytest.mark.one_backend

SIGNATURE = b"TOY\n"


def find(paths, open_files):
    return find_files(paths, [".toy"], open_files)


def has_name(name):
    return name.endswith(".toy")


def has_content(file):
    return False


def read(file):
    return np.array(json.loads(Path(file.local_path).read_bytes().removeprefix(SIGNATURE)))


class ToyChecker(verify.Checker):
    def __str__(self):
        return f"{self.count} toys"

    def problems(self, source, advance):
        try:
            self.count += len(read(source))
        except ValueError:
            yield "It is broken."


class ToyData(Data):
    checker = ToyChecker
    workload = cpu_bottleneck = None

    @property
    def pictures(self):
        return np.concatenate([read(file) for file in self.files])

    def report(self):
        key = {"key": "x", "sample_shape": self.pictures.shape[1:], "dtype": "int", "images": None}
        return {"keys": [key], "differences": [], "problems": [], "notes": [], "call": "play()"}

    def row(self, key):
        return {"key": key["key"], **inspect.shape_and_type(key)}

    def samples(self, request):
        return ["x"], ((n, [self.pictures[n]]) for n in request.numbers(len(self.pictures)))


@pytest.fixture
def toys(monkeypatch, tmp_path):
    row = Format(
        name="toy",
        title="Toy",
        suffix=".toy",
        signature=SIGNATURE,
        detection=__name__,
        commands=f"{__name__}:ToyData",
    )
    monkeypatch.setitem(FORMATS, row.name, row)
    (tmp_path / "toys").mkdir()
    for name in ("toys/a.toy", "toys/b.toy", "unnamed"):
        (tmp_path / name).write_bytes(SIGNATURE + json.dumps(counting(3, 4, 5).tolist()).encode())
    return tmp_path / "toys"


def test_a_new_row_is_inspected(run, toys):
    out = run("inspect", toys).out
    assert out.startswith("2 Toy files, ")
    assert out.endswith("\n\nkey  shape   type\nx    (4, 5)  int\n\nTo load it\nplay()\n")
    assert run("inspect", "unnamed", "--json").json["format"] == "toy"


def test_a_new_row_is_previewed(run, toys):
    assert "5 samples of x: " in run("preview", toys, "-o", "grid.png", "-n", 5, "--seed", 0).out
    with Image.open("grid.png") as grid:
        assert grid.format == "PNG"


def test_a_new_row_is_verified(run, toys):
    assert run("verify", toys).out.endswith(": 6 toys\nNo damage found.\n")
    (toys / "b.toy").write_bytes(SIGNATURE)
    assert "toys/b.toy\n  It is broken.\n" in run("verify", toys, status=1).out


def test_messages_name_a_new_row(refusal, toys):
    assert "and SRC holds Toy files." in refusal("convert", toys, "a.h5")
    write_h5(toys / "c.h5", {"x": [1]})
    assert "both HDF5 and Toy files" in refusal("inspect", toys)
    Path("notes").write_text("notes")
    assert re.search("neither HDF5 nor TFRecord nor .* Toy", refusal("inspect", "notes"))


def test_the_general_modules_name_no_format():
    """The commands' help may, and so may imports of helpers that serve any format."""
    helpers = {"recognise", "NUMBERS"}
    names = re.compile("|".join({*FORMATS, "h5"} - {"images"}), re.IGNORECASE)
    folder = ROOT / "crossfeed" / "cli"
    paths = {*folder.glob("*.py"), *folder.glob("commands/*.py")} - {folder / "formats.py"}
    assert len(paths) > 10
    found = []
    for path in paths:
        text = path.read_text()
        allowed = set()
        for node in ast.walk(ast.parse(text)):
            is_helper = isinstance(node, ast.ImportFrom) and {n.name for n in node.names} <= helpers
            is_text = isinstance(node, ast.Constant) and " " in str(node.value)
            if is_helper or (is_text and path.name in ("main.py", "options.py")):
                allowed.update(range(node.lineno, node.end_lineno + 1))
        lines = (line for n, line in enumerate(text.split("\n"), 1) if n not in allowed)
        found += [f"{path.name}: {line}" for line in lines if names.search(line)]
    assert found == []


def test_only_the_format_at_hand_is_imported(tmp_path):
    code = """
        import sys
        from crossfeed.cli.main import main
        assert not [name for name in sys.modules if "hdf5" in name or name == "numpy"]
        assert main(["inspect", sys.argv[1]]) == main(["inspect", sys.argv[1] + "/a.h5"]) == 0
        assert not [name for name in sys.modules if "tfrecord" in name or name == "tensorflow"]
    """
    for name in ("a.h5", "b.h5"):
        write_h5(tmp_path / "data" / name, {"x": [1]})
    run_python(code, tmp_path / "data")
