"""docs/recipes.md and the example run as they are written."""

import re
import runpy
import sys

import pytest

import crossfeed as cf
from tests.support import KERAS_BACKEND, ROOT, trains

PREAMBLE, *SECTIONS = (ROOT / "docs" / "recipes.md").read_text().split("\n## ")


def code_in(text):
    (code,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    return code


@pytest.mark.parametrize("section", SECTIONS, ids=[text.partition("\n")[0] for text in SECTIONS])
def test_recipe(section, tmp_path, capsys):
    path = tmp_path / "recipe.py"  # AutoGraph reads functions from their file.
    path.write_text(code_in(PREAMBLE) + code_in(section))
    runpy.run_path(str(path))
    expected = re.findall(r"# -> (.*)", section)
    assert expected
    assert capsys.readouterr().out.splitlines()[-len(expected) :] == expected


@trains
def test_the_jpeg_example_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jpeg_tfrecord.py", "--epochs=3", f"--cache={tmp_path}"])
    runpy.run_path(str(ROOT / "examples" / "jpeg_tfrecord.py"), run_name="__main__")
    printed = capsys.readouterr().out
    accuracy = re.search(rf"Held-out accuracy: ([\d.]+)% \(backend: {KERAS_BACKEND}\)", printed)
    assert float(accuracy[1]) > 80
    assert len(cf.steps.list_caches(tmp_path)) == 2
