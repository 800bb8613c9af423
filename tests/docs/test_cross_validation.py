"""The example with folds, balanced classes and augmentation survives being killed."""

import re
import runpy
import subprocess
import sys

from tests.support import ROOT, eventually, needs

EXAMPLE = str(ROOT / "examples" / "cross_validation.py")


@needs("torch")
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, monkeypatch, capsys):
    import torch

    def run(folder):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, str(tmp_path / folder), "--folds=2"])
        runpy.run_path(EXAMPLE, run_name="__main__")
        saved = [torch.load(tmp_path / folder / f"fold-{fold}.pt") for fold in range(2)]
        return capsys.readouterr().out, [each["network"] for each in saved], saved[0]["step"]

    with subprocess.Popen([sys.executable, EXAMPLE, tmp_path / "killed", "--folds=2"]) as child:
        try:
            eventually((tmp_path / "killed" / "fold-0.pt").exists)
        finally:
            child.kill()
    (printed, resumed, steps), (_, unbroken, _) = run("killed"), run("unbroken")
    assert 0 < int(re.search(r"fold-0 goes on from step (\d+)", printed)[1]) < steps
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert min(map(float, re.findall(r"accuracy ([\d.]+)%", printed))) > 90
