"""Programs in parts, lines of nodes, and tilts."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import integrate, special, stats

import pmjoint as pj
from pmjoint.integration import planning
from pmjoint.integration.refining import quadrature_bias
from pmjoint.kernel import likelihood as kernel
from pmjoint.kernel import writer
from pmjoint.kernel.calls import NONE, gradient, pointwise
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import DENSE, FAINT, LATTICE, SAMPLED, Tilt
from pmjoint.kernel.units import likelihood_units
from pmjoint.pilot.setup import prepare
from pmjoint.posterior import scores
from pmjoint.posterior.fit import Fit
from pmjoint.quadrature.effects import dense_rule, effect_rule, n_dense, n_rules
from tests.cases import FITS
from tests.fabricate import planned_of
from tests.study import spec_of, study

QUIET = {"random_seed": 1, "progressbar": False}


@pytest.fixture(scope="module")
def delayed():
    setup = prepare(spec_of(), study(delayed=True).data())
    units = likelihood_units(setup.design, setup.cohort)
    return Likelihood(setup.design, setup.cohort, units), setup.pilot


def in_small_parts(monkeypatch, size):
    monkeypatch.setattr(kernel, "_LIGHT_UNITS", size)
    monkeypatch.setattr(kernel, "_HEAVY_UNITS", size)


@pytest.mark.parametrize("level", [SAMPLED, 1])
def test_parts_give_what_one_program_does(delayed, monkeypatch, level):
    likelihood, pilot = delayed
    plan, count = likelihood.sited((4, 4, 1), pilot.parameters, 1), likelihood.units.count
    plan.levels[likelihood.units.sign > 0] = level
    effects = np.random.default_rng(1).standard_normal((len(likelihood.cohort), 2))
    effects = effects if level == SAMPLED else NONE
    whole = likelihood.program(plan)
    in_small_parts(monkeypatch, 25)
    parts = likelihood.program(plan)
    assert (len(whole), len(parts)) == (1, 5)
    for point in pilot.points:
        for found, expected in zip(
            [*gradient(parts, point, effects), *pointwise(parts, count, point, effects)],
            [*gradient(whole, point, effects), *pointwise(whole, count, point, effects)],
            strict=True,
        ):
            np.testing.assert_allclose(found, expected, 1e-7, 1e-7)


@pytest.mark.parametrize("level", [FAINT, 0, 2, LATTICE, DENSE + 3])
def test_lines_give_what_separate_nodes_do(delayed, monkeypatch, level):
    likelihood, pilot = delayed
    plan = likelihood.sited((4, 4, 1), pilot.parameters, level)
    lined = gradient(likelihood.program(plan), pilot.points[0])
    monkeypatch.setattr(writer, "_lines", lambda rule: (rule[0], np.arange(len(rule) + 1)))
    apart = gradient(likelihood.program(plan), pilot.points[0])
    assert lined[0] == pytest.approx(apart[0], abs=1e-8)
    np.testing.assert_allclose(lined[1], apart[1], 1e-8, 1e-8)


@pytest.mark.parametrize("q", [2, 3, 4, 5])
def test_the_finest_lattices_integrate_a_logistic_curve_in_any_direction(q):
    exact = integrate.quad(lambda x: stats.norm.pdf(x) * special.expit(x - 1), -9, 9)[0]
    directions = np.r_[np.eye(q), np.random.default_rng(q).standard_normal((20, q))]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    rules = [dense_rule(q, n_dense(q) - 1, 3), *([effect_rule(q, n_rules(q) - 1)] if q < 4 else [])]
    for rule in rules:
        found = np.exp(rule[:, -1]) @ special.expit(rule[:, :-1] @ directions.T - 1)
        np.testing.assert_allclose(found, exact, atol=2e-4)


def test_a_corrected_unit_keeps_its_own_rule_among_finer_ones(delayed):
    likelihood, pilot = delayed
    plan, count = likelihood.sited((4, 4, 1), pilot.parameters, 0), likelihood.units.count
    levels = np.random.default_rng(3).choice([FAINT, 0, 1, 3], count)
    corrected = plan._replace(levels=levels, corrections=np.zeros(count))
    found = likelihood.values(corrected, pilot.points)
    for level in np.unique(levels):
        alone = likelihood.values(plan.at(level), pilot.points)
        np.testing.assert_allclose(found[:, levels == level], alone[:, levels == level], 0, 1e-7)


def test_a_tilt_adds_its_quadratic_once(delayed, monkeypatch):
    likelihood, pilot = delayed
    rng, size = np.random.default_rng(2), len(pilot.parameters)
    slope, directions = rng.standard_normal(size), rng.standard_normal((3, size))
    tilt = Tilt(LATTICE, pilot.parameters, slope, directions, np.array([0.5, -0.2, 0.1]))
    plan, point = likelihood.sited((4, 4, 1), pilot.parameters, 0), pilot.points[0]
    in_small_parts(monkeypatch, 50)
    plain, tilted = (
        gradient(likelihood.program(p), point) for p in (plan, plan._replace(tilt=tilt))
    )
    move = point - pilot.parameters
    hessian = directions.T * tilt.curvatures @ directions
    assert tilted[0] - plain[0] == pytest.approx(slope @ move + move @ hessian @ move / 2, abs=1e-8)
    np.testing.assert_allclose(tilted[1] - plain[1], slope + hessian @ move, 1e-7, 1e-7)


def counts(masking=0.0):
    """A cohort that is large enough for a tilt."""
    markers = [pj.Marker("y", pj.Linear(), family=pj.Poisson())]
    spec = pj.JointSpec(markers, [pj.Hazard(c, pj.Exponential(), "", pj.Value("y")) for c in "ab"])
    truth = {
        "y_coef": [0.5, 0.1], "effect_sd": [0.8, 0.15], "effect_corr": 0.2, "a_association": 0.3,
        "a_baseline": 0.05, "b_association": -0.3, "b_baseline": 0.05,
    }  # fmt: skip
    options = {"visits": range(6), "censoring": 6, "masking": masking, "random_seed": 1}
    return spec, pj.simulate(spec, 1_200, truth, **options).data


def test_there_is_no_tilt_where_causes_may_swap_or_the_user_added_a_term():
    assert planned_of(pj.build_model(*counts(masking=0.97))).plan.tilt is None
    with pm.Model() as model:
        setup = pj.add_data(*counts())
        term = pm.Normal("trend") * np.linspace(-1, 1, len(setup.ids))
        pj.add_likelihood(setup, pj.add_parameters(setup), hazard_terms={"a": term})
    assert planned_of(model).plan.tilt is None


def test_a_tilted_fit_has_the_posterior_of_fine_rules_and_a_wrong_tilt_is_caught():
    spec, data = counts()
    model = pj.build_model(spec, data)
    likelihood, plan, _ = planned_of(model)
    assert plan.tilt is not None
    fit = pj.sample(model, **QUIET, log_likelihood=False)
    assert not fit.posterior.attrs["problems"]

    draws = Fit(fit).spread(40)
    exact = likelihood.totals(plan._replace(orders=plan.accurate_orders).at(6), draws)
    assert np.std(likelihood.totals(plan, draws) - exact) < planning.MAX_BIAS
    wrong = plan._replace(tilt=plan.tilt._replace(slope=-plan.tilt.slope))
    assert quadrature_bias(likelihood, wrong, likelihood.program(wrong), draws) > planning.MAX_BIAS


@pytest.mark.parametrize("effects", ["integrated", "sampled"])
def test_a_seed_gives_one_fit_on_any_number_of_cores(monkeypatch, fits, effects):
    usual = pj.summary(fits("masked"))
    in_small_parts(monkeypatch, 120)
    monkeypatch.setattr(scores, "_CHUNK", 1_000)

    def fit(cores):
        model = pj.build_model(*FITS["masked"](), effects, cores=cores)
        with pytest.warns(pj.ConvergenceWarning):
            return pj.sample(model, 40, tune=40, chains=2, target_accept=0.8, cores=cores, **QUIET)

    one, many = fit(1), fit(6)
    for group in "posterior", "log_likelihood", "log_likelihood_conditional":
        xr.testing.assert_equal(one[group].to_dataset(), many[group].to_dataset())
    assert ((pj.summary(one)["mean"] - usual["mean"]).abs() < usual["sd"]).all()
