"""Each validation study runs at a tiny size, and prints its tables."""

from importlib import import_module
from pathlib import Path

import pytest

from validation import cohorts, defaults
from validation.common import Settings

pytestmark = pytest.mark.usefixtures("scratch")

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
def test_a_study_runs(name, brief_sampling, tmp_path, capsys):
    subjects, cases, expected, file = STUDIES[name]
    import_module(f"validation.{name}").run(Settings(2, subjects, tmp_path, cases=cases))
    printed = capsys.readouterr().out
    assert [text for text in expected if text not in printed] == []
    assert printed.count(" failed") == printed.count(" 0 failed")
    assert (tmp_path / file).stat().st_size > 100


def test_a_few_cohorts_of_the_sweep_converge_and_ignore_their_priors(tmp_path, capsys):
    """At full length: the age scale twice, once with a wild covariate, and an ordinal marker in days."""
    defaults.run(Settings(0, 0, tmp_path, cases=["2", "7", "12"]))
    printed = capsys.readouterr().out
    assert "0 failed; 0 default and 0 wide ones missed" in printed
    assert "0 identified ones moved" in printed


def test_the_sweep_has_every_option_and_shares_no_code():
    kinds = [cohorts.kind_of(number) for number in range(150)]
    for name, options in cohorts.OPTIONS.items():
        assert {getattr(kind, name) for kind in kinds} == set(options)
    assert "pmjoint" not in Path(cohorts.__file__).read_text(encoding="utf-8")
