"""Each recipe runs as it is written, after the first block of its part of the page."""

import re
import runpy

import h5py
import numpy as np
import pytest
from scipy.ndimage import uniform_filter

from tests.docs import data
from tests.support import ROOT


def code_in(text):
    (code,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    return code


def recipes():
    for part in (ROOT / "docs/topics/recipes.md").read_text().split("\n## "):
        preamble, *sections = part.split("\n### ")
        for section in sections:
            yield section.partition("\n")[0], code_in(preamble) + code_in(section)


RECIPES = dict(recipes())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    data.write_for_recipes(folder)
    return folder


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    def run(title):
        path = tmp_path / "recipe.py"  # AutoGraph reads functions from their file.
        path.write_text(RECIPES[title])
        return runpy.run_path(str(path))

    monkeypatch.chdir(folder)
    return run


@pytest.mark.parametrize("title", RECIPES)
def test_recipe(title, run, capsys):
    run(title)
    expected = re.findall(r"# -> (.*)", RECIPES[title])
    assert expected
    assert capsys.readouterr().out.splitlines()[-len(expected) :] == expected


def test_the_stitched_prediction_is_that_of_the_whole_volume(run):
    with h5py.File("volumes/0.h5") as file:
        whole = uniform_filter(file["image"][()], 3, mode="mirror")
    np.testing.assert_allclose(run("Volumes")["prediction"], whole, rtol=1e-6)
