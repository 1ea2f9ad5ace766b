"""Models that the user has added to or changed, and the route that each takes."""

import warnings

import numpy as np
import pymc as pm
import pytest

import pmjoint as pj
from pmjoint.design.reporting import reported_variables
from pmjoint.design.variables import named_variables
from pmjoint.model.built import Inventory
from pmjoint.sampling.starts import starting_point, unpacked
from pmjoint.sampling.target import Target
from tests.cases import CAUSES, FITS
from tests.graphs import evaluate_model
from tests.study import spec_of, study

QUIET = {"random_seed": 1, "progressbar": False, "cores": 1, "log_likelihood": False}
RICH = spec_of(
    baseline=pj.SplineHazard(5),
    association=[pj.Value("w"), pj.SharedEffects("y")],
    markers=[pj.Marker("w", pj.Intercept())],
)


def composed(spec, data, given=lambda: {}, after=lambda model: None):
    with pm.Model() as model:
        setup = pj.add_data(spec, data)
        pj.add_likelihood(setup, pj.add_parameters(setup, given=given()), "sampled")
        after(model)
    return model


def at_start(target):
    return {
        name: values[0]
        for name, values in target.variables(
            unpacked(target, starting_point(target, None)[None])
        ).items()
    }


def assert_the_kernel_sees_the_models_parameters(model):
    target = Target(model)
    values = at_start(target) | {"effects": np.zeros((60, 3))}
    names = [name for name in target.public.read if name != "effect_chol"]

    def outputs(plain):
        return plain.replace_rvs_by_values(
            [Inventory(plain).read[n] for n in [*names, "effect_chol"]]
        )

    *own, factor = evaluate_model(model, values, outputs)
    vector = target.parameters(unpacked(target, starting_point(target, None)[None]))[0]
    seen = named_variables(target.design, vector)
    for name, value in zip([*names, "effect_chol"], [*own, factor], strict=True):
        np.testing.assert_allclose(seen[name], value, 1e-8, 1e-12, err_msg=name)
    assert target.route == "kernel"
    return reported_variables(target.design, vector)


@pytest.fixture(scope="module")
def rich():
    model = composed(RICH, study().data())
    return model, at_start(Target(model))


@pytest.mark.parametrize(
    "name",
    [
        "y_coef", "y_sigma", "a_coef", "a_association", "a_association_star", "a_baseline",
        "b_baseline", "a_smoothing", "effect_sd", "effect_corr", "effect_chol",
    ],
)  # fmt: skip
def test_any_parameter_can_be_held_or_given(rich, name):
    model, start = rich
    wanted = 0.8 * start[name]

    def own():
        return {name: wanted * pm.LogNormal("own", -0.5, 1)}  # which starts at one

    for changed in pm.do(model, {name: wanted}), composed(RICH, study().data(), own):
        seen = assert_the_kernel_sees_the_models_parameters(changed)
        if name in seen:
            np.testing.assert_allclose(seen[name], wanted, 1e-8)


def test_a_parameter_can_be_tied_to_another_or_to_itself(rich):
    model, start = rich
    tied = pm.do(model, {"b_baseline": model["c_baseline"]})
    seen = assert_the_kernel_sees_the_models_parameters(tied)
    assert seen["b_baseline"] == pytest.approx(start["c_baseline"])
    with pytest.warns(UserWarning, match="do_a_baseline"):
        halved = pm.do(model, {"a_baseline": model["a_baseline"] / 2})
    seen = assert_the_kernel_sees_the_models_parameters(halved)
    np.testing.assert_allclose(seen["a_baseline"], start["a_baseline"] / 2)


def test_a_change_that_does_nothing_at_the_start_is_still_followed(rich):
    model, start = rich
    cap = 2 * start["y_sigma"]
    with pytest.warns(UserWarning, match="do_y_sigma"):
        target = Target(pm.do(model, {"y_sigma": pm.math.minimum(model["y_sigma"], cap)}))
    far = unpacked(target, starting_point(target, None)[None] + 3)
    assert target.variables(far)["y_sigma"] == pytest.approx(cap)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: {"a_coeff": 0}, "'a_coef'"),
        (lambda: {"a_coef": pm.Normal("own", shape=3)}, r"one value for each of \['age', 'dose'\]"),
        (lambda: {"a_coef": {"age": 0, "dose": 1}}, "in the order of"),
        (lambda: {"effect_sd": np.ones(3), "effect_chol": np.eye(3)}, "'effect_sd'.*no effect"),
        (lambda: {"effect_chol": np.triu(np.ones((3, 3)))}, "not lower triangular"),
        (lambda: {"effect_corr": 2 * np.eye(3)}, "not a correlation matrix"),
    ],
)
def test_a_given_parameter_that_cannot_be_used_is_refused(given, message):
    with pytest.raises(pj.SpecError, match=message):
        composed(RICH, study().data(), given)


@pytest.mark.parametrize(
    "held",
    [{"y_sigma": -0.3}, {"effect_sd": [1, -1, 1]}, {"effect_sd": [1, 0, 1]}, {"effect_corr": 1.5}],
)
def test_an_impossible_held_value_is_named(held):
    with pytest.raises(pj.FitError, match=f"'{next(iter(held))}' cannot be held at"):
        Target(composed(RICH, study().data(), lambda: held))


def test_an_intervention_on_pmjoints_own_variables_is_followed(rich):
    model, _ = rich
    floor = pm.math.maximum(2 * model["effect_corr_partial"] - 1, -0.99)
    assert Inventory(pm.do(model, {"effect_corr": floor})).changed == [
        "effect_chol",
        "a_association",
    ]
    assert Inventory(model.copy()).changed == []


def test_given_data_can_be_set_and_own_initial_values_are_used():
    def given():
        own = pm.Normal("own", initval=0.25)
        return {"a_coef": pm.Data("mine", [0.01, 0.2]), "b_coef": own}

    model = composed(RICH, study().data(), given)
    pm.set_data({"mine": [0.02, 0.4]}, model=model)
    start = at_start(Target(model))
    np.testing.assert_allclose([*start["a_coef"], *start["b_coef"]], [0.02, 0.4, 0.25])


def test_a_series_in_another_order_and_a_held_common_term_are_refused():
    tables = study()
    with pm.Model(), pytest.raises(pj.SpecError, match=r"series\[setup.ids\]"):
        setup, age = pj.add_data(RICH, tables.data()), tables.subjects.set_index("id")["age"]
        pj.add_likelihood(setup, pj.add_parameters(setup), hazard_terms={"a": age.sort_values()})
    model = pj.build_model(RICH.replace(common=["dose"]), tables.data())
    with pytest.raises(pj.FitError, match="common to the causes"):
        Target(pm.do(model, {"b_coef": np.zeros(1)}))


def test_priors_can_be_checked_under_delayed_entry():
    model = pj.build_model(spec_of(baseline=pj.Weibull()), study(delayed=True).data())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pj.DataWarning)  # few are at risk at first
        assert pj.check_incidence(model, draws=40)["replicated"].notnull().any()


def test_a_hierarchical_prior_pulls_the_causes_together(fits):
    def given():
        mean = pm.Normal("mean_coef", 0, 1, dims="death_coef_term")
        spread = pm.HalfNormal("spread", 0.002)
        pm.Deterministic("is_harmful", mean[0] > 0)
        return {
            f"{cause}_coef": mean + spread * pm.Normal(f"{cause}_z", dims="death_coef_term")
            for cause in CAUSES
        }

    fit = pj.sample(composed(*FITS["masked"](), given), **QUIET)
    assert fit.posterior.attrs["route"] == "kernel"
    gaps = [pj.contrast(f, *CAUSES).at["coef[age]", "mean"] for f in (fit, fits("masked"))]
    assert abs(gaps[0]) < 0.1 * abs(gaps[1])
    assert {"spread", "mean_coef[age]"} < set(pj.summary(fit).index)
    description = repr(pj.describe(fit))
    assert "~ HalfNormal(0, 0.002)" in description and "\n  age " not in description
    assert pj.power_scaling(fit, ["spread"]).at["spread", "diagnosis"]


def with_own_visits(spec, data):
    """A measurement of each random intercept, too noisy to move the posterior."""
    first = np.random.default_rng(0).normal(size=data.n_subjects)

    def after(model):
        pm.Normal("extra", model["effects"][:, 0], 30.0, observed=first, dims="subject")

    return composed(spec, data, after=after)


def assert_same_posterior(fit, usual):
    found, usual = pj.summary(fit), pj.summary(usual)
    error = np.sqrt(found["sd"] ** 2 / found["ess_bulk"] + usual["sd"] ** 2 / usual["ess_bulk"])
    assert ((found["mean"] - usual["mean"]).abs() / error).max() < 4
    np.testing.assert_allclose(found["sd"], usual["sd"], rtol=0.2)


def test_a_variable_that_reads_the_effects_takes_the_general_route_and_keeps_them(fits):
    fit = pj.sample(with_own_visits(*FITS["masked"]()), **QUIET)
    assert fit.posterior.attrs["route"] == "general"
    assert_same_posterior(fit, fits("masked"))
    stored = fit.posterior["effects"]
    np.testing.assert_array_equal(pj.subject_effects(fit, draws=10**6), stored)
    usual = pj.subject_effects(fits("masked"), random_seed=1)
    gaps = (stored.mean(["chain", "draw"]) - usual.mean(["chain", "draw"])) / usual.std(
        ["chain", "draw"]
    )
    assert abs(gaps).max() < 0.3
    assert "extra" in fit.log_likelihood_added and ", observed" in repr(pj.describe(fit))


def test_jax_runs_the_models_own_graph(fits):
    fit = pj.sample(pj.build_model(*FITS["masked"]()), backend="jax", **QUIET)
    assert fit.posterior.attrs["route"] == "general" and "effects" not in fit.posterior
    assert_same_posterior(fit, fits("masked"))
