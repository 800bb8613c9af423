"""The example of a whole pipeline runs as it is written."""

import re
import runpy
import sys

import crossfeed as cf
from tests.support import KERAS_BACKEND, ROOT, trains


@trains
def test_the_jpeg_example_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jpeg_tfrecord.py", "--epochs=3", f"--cache={tmp_path}"])
    runpy.run_path(str(ROOT / "examples" / "jpeg_tfrecord.py"), run_name="__main__")
    printed = capsys.readouterr().out
    accuracy = re.search(rf"Held-out accuracy: ([\d.]+)% \(backend: {KERAS_BACKEND}\)", printed)
    assert float(accuracy[1]) > 80
    assert len(cf.steps.list_caches(tmp_path)) == 2
