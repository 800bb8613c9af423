import re
import runpy
import sys

from tests.support import ROOT, needs


@needs("jax")
@needs("sklearn")
def test_the_jax_loop_learns_on_a_mesh(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["jax_loop.py", "--epochs=4"])
    runpy.run_path(str(ROOT / "examples" / "jax_loop.py"), run_name="__main__")
    last = capsys.readouterr().out.splitlines()[-1]
    assert float(re.fullmatch(r".*: ([\d.]+)% of 360 images, on 4 device\(s\)", last)[1]) > 90


def test_the_recipes_print_what_they_say(capsys):
    path = ROOT / "examples" / "tfdata_recipes.py"
    runpy.run_path(str(path))
    expected = re.findall(r"# -> (.*)", path.read_text())
    # Keras prints its progress between them.
    assert [line for line in capsys.readouterr().out.splitlines() if line in expected] == expected


def test_the_parity_test_passes(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "test_parity.py"))
    example["test_every_framework_gets_the_same_batches"](tmp_path)
    example["test_a_missing_seed_would_be_noticed"](tmp_path)
