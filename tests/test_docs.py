"""The code in the README and the manual runs as written, and so does the demo."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", BLOCK.sub("", text)):
        assert (page.parent / link).exists(), link
    exec(compile("\n".join(BLOCK.findall(text)), page.name, "exec"), {"__name__": "__main__"})


def test_the_demo_reports_the_gain_and_saves_a_figure(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["demo"])
    runpy.run_path(ROOT / "examples" / "pbc_unknown_causes.py")
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("hidden", "hr_lower", "ΔDIC", "sequential", "elpd"))
    assert Path("output/pbc_unknown_causes.png").stat().st_size > 10_000
