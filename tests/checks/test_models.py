"""Checks pass for the model that made the data, and fail for a wrong one."""

import numpy as np
import pytest
from scipy import stats

import pmjoint as pj
from tests.accuracy.known import TRUTH, spec, study
from tests.fabricate import fit_at

DRAWS = 30


@pytest.fixture(scope="module")
def simulation():
    entry = np.maximum(np.random.default_rng(0).uniform(-2, 2, 1_500), 0)
    return study(1_500, 1, entry=entry)


@pytest.fixture(scope="module")
def truth(simulation):
    return fit_at(spec(), simulation.data, TRUTH, draws=40)


def misses(check):
    """The largest distance of the data from the replicates, in their standard deviations."""
    spread = check["replicated"].std("draw")
    return (abs(check["observed"] - check["mean"]) / spread.where(spread > 0)).max("time")


def test_incidence_check_passes_the_true_model(simulation, truth):
    check = pj.check_incidence(truth, [1, 3, 6], draws=DRAWS)
    np.testing.assert_allclose(
        check["observed"].T, pj.observed_incidence(simulation.data, [1, 3, 6])
    )
    assert (misses(check) < 3.5).all()


def test_incidence_check_fails_a_fitted_constant_baseline_when_the_hazard_rises():
    changes = {"a_baseline": [0.02, 0.3], "b_baseline": [0.06, 0.06]}
    data = study(1_000, 1, pj.Piecewise(cuts=[3]), changes).data
    model = pj.build_model(spec(), data)
    fit = pj.sample(model, random_seed=1, progressbar=False, cores=1, log_likelihood=False)
    check = pj.check_incidence(fit, draws=DRAWS).sel(cause="a")
    assert misses(check) > 5
    assert (check["observed"] < check["lower"]).mean() > 0.25
    assert check["p_value"] == pytest.approx(1 / (DRAWS + 1))


def test_marker_check_allows_for_dropout(simulation, truth):
    check = pj.check_marker(truth, draws=DRAWS)
    assert (misses(check) < 4).all()
    # Those still followed late are far below the population's curve.
    last = check.sel(quantile=0.5).isel(time=-1)
    assert last["upper"] < 1 + 0.3 * last["time"] - 0.5
    no_dropout = TRUTH | {"a_association": [0, 0], "b_association": [0, 0]}
    wrong = pj.check_marker(fit_at(spec(), simulation.data, no_dropout), draws=DRAWS)
    assert (misses(wrong) > 4).all()


def test_marker_residuals(simulation, truth):
    table = pj.marker_residuals(truth)
    assert table.index.tolist() == simulation.visits["id"].tolist()
    assert table["observed"].tolist() == simulation.visits["y"].tolist()
    assert stats.kstest(table["standardised"], "norm").pvalue > 0.001
    effects = simulation.effects.loc[table.index].to_numpy()
    curves = 1 + effects[:, 0] + (0.3 + effects[:, 1]) * table["time"]
    assert np.sqrt(np.mean((table["fitted"] - curves) ** 2)) < 0.75 * TRUTH["y_sigma"]


def test_event_residuals_of_the_true_model(simulation, truth):
    table, data = pj.event_residuals(truth), simulation.data
    np.testing.assert_allclose(table.groupby("id")["event"].sum(), data.is_event)
    for cause, rows in table.groupby("cause"):
        assert (rows["event"][data.outcome == cause] == 1).all()
        assert abs(rows["martingale"].sum()) < 3 * rows["event"].sum() ** 0.5
    # The causes' residuals add up to a censored unit exponential.
    total = table.groupby("id")["cox_snell"].sum()
    curve = stats.ecdf(stats.CensoredData.right_censored(total, ~data.is_event)).sf
    at = np.array([0.25, 0.5, 1])
    np.testing.assert_allclose(curve.evaluate(at), np.exp(-at), atol=0.05)


def test_event_residuals_without_markers_are_exact(simulation):
    data = simulation.data
    values = {name: TRUTH[name] for name in ("a_coef", "a_baseline", "b_coef", "b_baseline")}
    fit = fit_at(spec().survival_only(), data, values)
    table = pj.event_residuals(fit).query("cause == 'a'")
    x = simulation.subjects["x"].to_numpy()
    a, b = 0.1 * np.exp(0.5 * x), 0.06 * np.exp(-0.3 * x)
    event = np.where(data.is_unknown, a / (a + b), data.outcome == "a")
    np.testing.assert_allclose(table["cox_snell"], a * (data.exit - data.entry))
    np.testing.assert_allclose(table["martingale"], event - a * (data.exit - data.entry))
    with pytest.raises(pj.SpecError, match="marker"):
        pj.check_marker(fit)
