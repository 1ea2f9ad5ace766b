"""The code in the README, the manual, the notebooks and the demo runs as written."""

import json
import re
import runpy
from pathlib import Path

import pytest

import pmjoint as pj

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("examples/*.ipynb"))

pytestmark = pytest.mark.usefixtures("scratch")


def run(path, prose, code):
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", prose):
        assert (path.parent / link).exists(), link
    exec(compile("\n".join(code), path.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, request):
    if page.name != "README.md":  # which must run with no warning at full length
        request.getfixturevalue("brief_sampling")
    text = page.read_text(encoding="utf-8")
    run(page, BLOCK.sub("", text), BLOCK.findall(text))


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.stem)
@pytest.mark.filterwarnings("ignore::pmjoint.errors.DataWarning")  # so few have few events
def test_a_notebook_runs_and_was_saved_with_its_outputs(notebook, brief_sampling, monkeypatch):
    fewer = [table[table["id"] <= 130] for table in pj.datasets.pbc()]
    monkeypatch.setattr(pj.datasets, "pbc", lambda: [table.copy() for table in fewer])
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    prose, code = ([c for c in cells if c["cell_type"] == kind] for kind in ("markdown", "code"))
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    # A warning would also put somebody's file paths in the notebook.
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
    run(
        notebook, "".join("".join(c["source"]) for c in prose), ["".join(c["source"]) for c in code]
    )


def test_the_reference_lists_every_public_name():
    listed = set((ROOT / "docs" / "api.rst").read_text(encoding="utf-8").split())
    names = {
        f"{part}.{name}" for part in ("plots", "datasets") for name in getattr(pj, part).__all__
    }
    assert (names | set(pj.__all__)) - listed == {"plots", "datasets"}


def test_the_demo_reports_the_gain_and_saves_a_figure(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["demo"])
    runpy.run_path(ROOT / "examples" / "pbc_unknown_causes.py")
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("hidden", "hr_lower", "ΔDIC", "sequential", "elpd"))
    assert Path("output/pbc_unknown_causes.png").stat().st_size > 10_000
