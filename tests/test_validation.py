"""Each validation study runs at a tiny size, and prints its tables."""

from importlib import import_module

import pytest

from validation.common import Settings

pytestmark = pytest.mark.usefixtures("brief_sampling", "scratch")

# Subjects, cases, some of what it prints, and its files.
STUDIES = {
    "sheikh": (200, [], ["| θ2 | 1.000 |", "Table 3, printed", "| unrelated | ΔWAIC |"], "sheikh.png"),
    "masking": (200, ["27%"], ["| 27% | dropped |", "| 27% | censored |"], "masking-0.27-200.db"),
    "trial": (1_500, [], ["Table 7", "high − low", "| low_coef[age] |", "sequential"], "trial.png"),
    "priors": (60, ["weak", "wrong"], ["| λ | weak |", "| α | wrong |"], "priors-60.db"),
    "calibration": (40, ["value-spline"], ["| value-spline | 2 | 14 |"], "calibration.png"),
    "peers": (0, ["pbc-value-spline"], ["| 1.328 (0.093) | JMbayes2 |"], "peers.csv"),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::pmjoint.errors.DataWarning")  # some levels have no events
@pytest.mark.parametrize("name", STUDIES)
def test_a_study_runs(name, tmp_path, capsys):
    subjects, cases, expected, file = STUDIES[name]
    import_module(f"validation.{name}").run(Settings(2, subjects, tmp_path, cases=cases))
    printed = capsys.readouterr().out
    assert [text for text in expected if text not in printed] == []
    assert printed.count(" failed") == printed.count(" 0 failed")
    assert (tmp_path / file).stat().st_size > 100
