"""Estimates and tables that need no model."""

import numpy as np
import pytest

import pmjoint as pj
from tests.accuracy.cohorts import outcomes


def test_figures_of_scikit_survival(pbc):
    # scikit-survival 0.28: cumulative_incidence_competing_risks.
    found = pj.observed_incidence(pbc, [2, 5, 10])
    assert found["death"].tolist() == pytest.approx([0.105769231, 0.282773708, 0.487329492])
    assert found["transplant"].tolist() == pytest.approx([0.003205128, 0.048252891, 0.103413659])


def test_worked_example_with_ties_late_entry_and_an_unknown_cause():
    # At time 2 four are at risk: the one censored then is, the one who enters then is not.
    data = outcomes(
        [2, 2, 3, 4, 5], ["a", "none", "b", "?", "none"], entry=[0, 0, 0, 2, 1], unknown="?"
    )
    expected = np.array([[0, 0], [2, 0], [2, 2], [3, 3]]) / 8
    np.testing.assert_allclose(pj.observed_incidence(data), expected)
    with pytest.raises(pj.SpecError, match="end of follow-up, 5"):
        pj.observed_incidence(data, [6])


def test_truth_is_recovered_when_causes_and_masking_both_change_with_time():
    rng, n, times = np.random.default_rng(0), 60_000, np.array([1.0, 2, 4, 6])
    latent = np.array([8 * rng.weibull(0.7, n), 5 * rng.weibull(3, n), rng.exponential(15, n)])
    time, cause = latent.min(axis=0), np.array(["a", "b", "c"])[latent.argmin(axis=0)]
    truth = [[np.mean((time <= t) & (cause == k)) for k in "abc"] for t in times]
    entry, hide = np.maximum(rng.uniform(-2, 3, n), 0), rng.random(n)
    limit = entry + rng.exponential(8, n)
    label = np.where(hide < np.where(time < 2, 0.1, 0.5), "?", cause)
    label = np.where((hide > 0.8) & (cause != "c"), "ab", label)
    exit, label, seen = np.minimum(time, limit), np.where(time < limit, label, "none"), time > entry
    data = outcomes(exit[seen], label[seen], entry[seen], {"?": list("abc"), "ab": list("ab")})
    np.testing.assert_allclose(pj.observed_incidence(data, times), truth, atol=0.01)


def test_covariate_table(pbc):
    table, subjects = pj.covariate_table(pbc, ["age", "sex"]), pj.datasets.pbc()[1]
    assert table.loc["subjects", "n"].to_dict() == {
        "alive": "143",
        "death": "140",
        "transplant": "29",
    }
    dead = subjects[subjects["status"] == "death"]
    assert (
        table["death"]["age", "mean (SD)"] == f"{dead['age'].mean():.2f} ({dead['age'].std():.2f})"
    )
    men = (dead["sex"] == "male").sum()
    assert table["death"]["sex", "male, n (%)"] == f"{men} ({men / 1.4:.1f})"
