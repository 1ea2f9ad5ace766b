"""Associations that the visits hardly measure: their prior, their rules, and reweighting."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import integrate, stats

import pmjoint as pj
from pmjoint.design.record import RECORD, decode
from pmjoint.integration import loose
from pmjoint.model.graphs import PYTHON
from pmjoint.posterior.fit import Fit
from pmjoint.quadrature.effects import dense_rule
from pmjoint.sampling.nuts import Run
from pmjoint.sampling.reweighting import resampled
from tests.cases import pbc_data
from tests.fabricate import planned_of
from validation import cohorts
from validation.defaults import spec_and_data

QUIET = {"random_seed": 1, "progressbar": False, "log_likelihood": False, "cores": 1}
FEW_VISITS = 94  # a cohort whose hazard reads a slope, with at most three visits each


def limits(model):
    found = [row[-1] for row in decode(model[RECORD].data)["limits"]]
    assert repr(pj.describe(model)).count("tapering off") == len(found)
    return found


@pytest.fixture(scope="module")
def loose_fit():
    model = pj.build_model(*spec_and_data(cohorts.draw(FEW_VISITS)))
    with pytest.warns(pj.DataWarning, match=r"do not bound a_association\[α\* of y: time\]"):
        return model, pj.sample(model, **QUIET)


def test_a_loose_association_converges_inside_its_limit_and_is_reported(loose_fit):
    model, fit = loose_fit
    assert not fit.posterior.attrs["problems"] and fit.posterior.attrs["unbounded"]
    assert np.abs(fit.posterior["a_association_star"][..., 1]).max() < limits(model)[-1] < 3


def test_dense_lattices_hold_over_a_loose_posterior(loose_fit):
    model, fit = loose_fit[0], Fit(loose_fit[1])
    likelihood, plan, _ = planned_of(model)
    chosen = loose.loose_plan(likelihood, plan.orders, fit.centre, fit.spread(30), 0.025)
    draws = fit.spread(11)
    # Lattices of 1,500 nodes, placed anew for each draw.
    exact = [likelihood.totals(likelihood.sited(plan.orders, d, 8), d[None])[0] for d in draws]
    assert np.std(likelihood.totals(chosen, draws) - exact) < 0.05


def test_a_well_measured_value_and_a_users_prior_have_no_limit():
    marker, data = pj.Marker("log_bili", pj.Linear()), pbc_data(one_event=True)

    def limits_of(link, **priors):
        hazard = pj.Hazard("event", pj.Weibull(), "age", link, priors=priors)
        return limits(pj.build_model(pj.JointSpec([marker], [hazard]), data))

    assert not limits_of(pj.Value("log_bili"))
    assert limits_of(pj.Slope("log_bili"))
    assert not limits_of(pj.Slope("log_bili"), association=pj.Prior("Normal", sigma=30))


def test_the_tapered_prior_is_as_flat_as_the_normal_one_until_near_its_limit():
    model = pj.build_model(*spec_and_data(cohorts.draw(FEW_VISITS)))
    variate, shares = model["a_association_star_untapered"], np.array([0, 0.25, 0.5, 0.75, 0.99])
    points = np.outer(np.arctanh(shares) * limits(model)[-1], [0, 1])
    stars = np.array(
        [model["a_association_star"].eval({variate: x}, mode=PYTHON)[1] for x in points]
    )
    found = pm.logp(variate, points).eval(mode=PYTHON)[:, 1] - np.log(1 - shares**2)
    ratio = np.exp(found - found[0]) / np.exp(-((stars / 2.5) ** 2) / 2)
    np.testing.assert_allclose(stars / stars[-1], shares / shares[-1], atol=1e-9)
    assert (ratio[:3] > 0.95).all() and ratio[3] > 0.7 and ratio[4] < 0.01


@pytest.mark.parametrize("q", [1, 2])
def test_dense_rules_integrate_a_steep_survival_curve(q):
    def survival(x):
        return np.exp(-np.exp(2 * x - 1))

    rule = dense_rule(q, 4, 0)
    exact = integrate.quad(lambda x: stats.norm.pdf(x) * survival(x), -9, 4)[0]
    found = np.exp(rule[:, -1]) @ survival(rule[:, :-1].sum(axis=1) / np.sqrt(q))
    assert found == pytest.approx(exact, abs=1e-4)


def normal_run(n_draws):
    points = np.random.default_rng(0).standard_normal((4, n_draws, 1))
    return Run(points, xr.Dataset({"x": (("chain", "draw"), points[..., 0])}), 0.0, 0, False)


def test_resampling_moves_draws_to_the_tilted_distribution_and_keeps_their_statistics():
    run = normal_run(20_000)
    x = run.points[..., 0]
    moved = resampled(run, 0.3 * x - 0.125 * x**2, np.random.default_rng(1))
    assert (moved.points.mean(), moved.points.var()) == pytest.approx((0.24, 0.8), abs=0.015)
    np.testing.assert_array_equal(moved.stats["x"], moved.points[..., 0])


def test_equal_weights_change_nothing_and_a_heavy_one_is_refused():
    run, weights = normal_run(500), np.zeros((4, 500))
    np.testing.assert_array_equal(
        resampled(run, weights, np.random.default_rng(1)).points, run.points
    )
    weights[2, 7] = 3
    assert resampled(run, weights, np.random.default_rng(1)) is None
