"""The README's chart shows the figures that the docs' tables hold."""

from xml.etree import ElementTree

import pytest

from benchmarks import chart, marked
from benchmarks.harness import table

pytestmark = pytest.mark.one_backend


def test_the_chart_is_up_to_date():
    """If this fails, run `python -m benchmarks.page chart`."""
    drawn = [text.text for text in ElementTree.parse(chart.CHART).iterfind(".//{*}text")]
    for heading, ratios in chart.groups():
        expected = [text for name, ratio in ratios.items() for text in (name, f"{ratio}×")]
        start = drawn.index(heading) + 1
        assert drawn[start : start + len(expected)] == expected


def test_a_workload_is_held_against_its_best_peer(tmp_path, monkeypatch):
    monkeypatch.setattr(marked, "DOCS", tmp_path)
    marks = (f"<!-- {part} -->\n<!-- end -->\n" for part in chart.PARTS)
    (tmp_path / "page.md").write_text("".join(marks))
    rows = [("States", "a", "12.0"), ("States", "b", "9.0"), ("Cameras", "a", "0.5")]
    marked.rewrite("demonstrations", table(["Files", "Peer", "× the peer"], rows))
    assert chart.groups() == [("Robot episodes", {"States": "9.0", "Cameras": "0.5"})]
