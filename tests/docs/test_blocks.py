"""Each page's code runs as it is written, from top to bottom, and prints what the page says."""

import re
import runpy
import shlex
import shutil

import pytest

from crossfeed.cli.main import main
from tests.docs import data
from tests.docs.pages import PAGES, blocks_of, name_of
from tests.support import KERAS_BACKEND, needs

_BUILDS_A_LOADER = re.compile(r"(Loader|Batches|make_dataloader)\(|crossfeed (bench|preview)")


def commands_in(block):
    """Each `crossfeed` command, with the output that is shown for it."""
    if block.language == "console":
        return re.findall(r"(?ms)^\$ crossfeed ([^\n]*)\n(.*?)(?=^\$ |\Z)", block.text)
    lines = re.findall(r"(?m)^crossfeed (.*)", block.text) if block.language == "sh" else []
    return [(line, None) for line in lines]


def runs():
    """A page runs once for each framework that some block needs, without those of the other."""
    for page in PAGES:
        blocks = [
            each for each in blocks_of(page) if each.language == "python" or commands_in(each)
        ]
        if blocks:
            for needed in sorted({block.framework for block in blocks} - {None}) or [None]:
                chosen = [block for block in blocks if block.framework in (None, needed)]
                marks = [needs(needed or "tensorflow")]
                if not any(_BUILDS_A_LOADER.search(block.text) for block in chosen):
                    marks.append(pytest.mark.one_backend(needed or "tensorflow"))
                yield pytest.param(page, chosen, marks=marks, id=f"{name_of(page)}-{needed}")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    data.write_all(folder)
    return folder


@pytest.mark.parametrize(("page", "blocks"), list(runs()))
def test_page(page, blocks, files, tmp_path, monkeypatch, capsys):
    if KERAS_BACKEND == "numpy" and any("model.fit(" in block.text for block in blocks):
        pytest.skip("Keras cannot train on NumPy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    names = {}
    for block in blocks:
        capsys.readouterr()
        for command, shown in commands_in(block):
            assert main(shlex.split(command, comments=True)) == 0, capsys.readouterr().err
            printed = capsys.readouterr().out
            assert shown in (None, printed), printed
        if block.language == "python":
            # AutoGraph reads functions from their file. Its lines are numbered as the page's.
            path = tmp_path / f"{page.stem}_{block.line}.py"
            path.write_text("\n" * block.line + block.text)
            names = runpy.run_path(str(path), names, "__main__")
            if expected := re.findall(r"# -> (.*)", block.text):
                assert capsys.readouterr().out.splitlines()[-len(expected) :] == expected
