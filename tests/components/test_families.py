"""Each family against scipy, with the one random effect integrated on a dense grid."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

import pmjoint as pj
from pmjoint.kernel.calls import gradient
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import SAMPLED
from pmjoint.kernel.units import whole
from pmjoint.posterior.fit import Fit
from tests.fabricate import fit_at


def censored(y, m, n):
    inside = stats.norm.logpdf(y, m, 0.6)
    return np.where(
        y <= -0.5,
        stats.norm.logcdf(-0.5, m, 0.6),
        np.where(y >= 1.5, stats.norm.logsf(1.5, m, 0.6), inside),
    )


def ordinal(y, m, n):
    cuts = np.array([-np.inf, 0, 0.8, 2.1, np.inf])
    return np.log(expit(cuts[y.astype(int)] - m) - expit(cuts[y.astype(int) - 1] - m))


def student(y, m, n):
    return stats.t.logpdf(y, 4, m, 0.6)


def negative(y, m, n):
    return stats.nbinom.logpmf(y, 2.5, 2.5 / (2.5 + np.exp(m)))


def gamma(y, m, n):
    return stats.gamma.logpdf(y, 3, scale=np.exp(m) / 3)


def beta(y, m, n):
    return stats.beta.logpdf(y, 9 * expit(m), 9 * expit(-m))


FAMILIES = {
    "censored": (pj.Normal(lower=-0.5, upper=1.5), {"y_sigma": 0.6}, censored),
    "student": (pj.StudentT(), {"y_sigma": 0.6, "y_nu": 4}, student),
    "bernoulli": (pj.Bernoulli(), {}, lambda y, m, n: stats.bernoulli.logpmf(y, expit(m))),
    "binomial": (pj.Bernoulli(trials="n"), {}, lambda y, m, n: stats.binom.logpmf(y, n, expit(m))),
    "poisson": (pj.Poisson(), {}, lambda y, m, n: stats.poisson.logpmf(y, np.exp(m))),
    "negative": (pj.NegativeBinomial(), {"y_shape": 2.5}, negative),
    "gamma": (pj.Gamma(), {"y_shape": 3}, gamma),
    "beta": (pj.Beta(), {"y_precision": 9}, beta),
    "ordinal": (pj.Ordinal([1, 2, 3, 4]), {"y_gaps": [0.8, 1.3]}, ordinal),
}  # fmt: skip
GRID = np.linspace(-7, 7, 561)


def spec_of(family):
    hazards = [pj.Hazard(cause, pj.Exponential(), association=pj.Value("y")) for cause in "ab"]
    return pj.JointSpec([pj.Marker("y", pj.Linear(random=0), family=family)], hazards)


def simulated(name, n, times=(0, 1, 2, 3)):
    family, extras, _ = FAMILIES[name]
    truth = {"y_coef": [0.2, 0.1], "effect_sd": 0.9, "a_association": 0.7, "a_baseline": 0.1}
    truth |= {"b_association": -0.4, "b_baseline": 0.05} | extras
    visits = pd.DataFrame(
        {"id": np.repeat(np.arange(n) + 1, len(times)), "time": np.tile(times, n)}
    )
    visits["n"] = 1 + np.arange(len(visits)) % 7
    return truth, pj.simulate(
        spec_of(family), n, truth, visits=visits, censoring=5, masking=0.3, random_seed=1
    )


@pytest.fixture(scope="module", params=FAMILIES)
def case(request):
    truth, drawn = simulated(request.param, 40)
    family, _, density = FAMILIES[request.param]
    return fit_at(spec_of(family), drawn.data, truth), drawn, density


def log_weights(drawn, density, subject, seen, at_risk):
    visits = drawn.visits[(drawn.visits["id"] == subject) & (drawn.visits["time"] <= seen)]
    curve = 0.2 + 0.1 * visits["time"].to_numpy() + GRID[:, None]
    measured = density(
        visits["y"].to_numpy(float), curve, visits.get("n", 1 + 0 * visits["time"]).to_numpy()
    ).sum(axis=1)
    spent = sum(
        rate * np.exp(a * (0.2 + GRID)) * np.expm1(0.1 * a * at_risk) / (0.1 * a)
        for rate, a in [(0.1, 0.7), (0.05, -0.4)]
    )
    return stats.norm.logpdf(GRID, 0, 0.9) + measured - spent + np.log(GRID[1] - GRID[0])


def log_event(row):
    curve = 0.2 + 0.1 * row.event_time + GRID
    a, b = 0.1 * np.exp(0.7 * curve), 0.05 * np.exp(-0.4 * curve)
    return np.log({"a": a, "b": b, "unknown": a + b, "censored": 1}[row.cause])


def test_the_joint_and_sequential_scores_match_scipy(case):
    fit, drawn, density = case
    joint, sequential = [], []
    for row in drawn.subjects.itertuples():
        joint.append(
            logsumexp(log_weights(drawn, density, row.id, np.inf, row.event_time) + log_event(row))
        )
        times = [t for t in range(4) if t < row.event_time]
        ends = [
            log_weights(drawn, density, row.id, t, end)
            for t, end in zip(times, [*times[1:], row.event_time], strict=True)
        ]
        ends[-1] += log_event(row)
        sequential.append(
            sum(map(logsumexp, ends))
            - sum(logsumexp(log_weights(drawn, density, row.id, t, t)) for t in times)
        )
    scored = pj.add_log_likelihood(fit, ["joint", "sequential"])
    np.testing.assert_allclose(scored["log_likelihood_joint"]["joint"][0, 0], joint, atol=5e-3)
    np.testing.assert_allclose(scored["log_likelihood"]["survival"][0, 0], sequential, atol=5e-3)


@pytest.mark.parametrize("level", [SAMPLED, 1])
def test_the_gradient_matches_finite_differences(case, level):
    fit = Fit(case[0])
    likelihood = Likelihood(fit.design, fit.cohort, whole(fit.design, fit.cohort))
    program, point = (
        likelihood.program(likelihood.sited(fit.orders, fit.centre, level)),
        fit.centre + 0.05,
    )
    effects = np.random.default_rng(1).normal(size=(40, 1))
    differences = [
        (gradient(program, point + step, effects)[0] - gradient(program, point - step, effects)[0])
        / 2e-5
        for step in 1e-5 * np.eye(len(point))
    ]
    np.testing.assert_allclose(
        gradient(program, point, effects)[1], differences, rtol=1e-5, atol=1e-5
    )


def test_predictions_match_the_grid_after_a_save(case, tmp_path):
    fit, drawn, density = case
    fit["posterior"] = (
        fit.posterior.to_dataset().isel(draw=[0] * 4_000).assign_coords(draw=range(4_000))
    )
    pj.save(fit, tmp_path / "fit.nc", patient_data=False)
    patient = drawn.subjects["id"][drawn.subjects["event_time"] > 2].iloc[0]
    tables = (table[table["id"] == patient] for table in (drawn.visits, drawn.subjects))
    survival = pj.predict_survival(
        pj.load(tmp_path / "fit.nc"), *tables, landmark=2, times=4, draws=4_000, random_seed=1
    )
    expected = np.exp(
        np.subtract(*(logsumexp(log_weights(drawn, density, patient, 2, t)) for t in (4, 2)))
    )
    assert float(survival.mean()) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("name", FAMILIES)
def test_simulated_values_have_normal_residuals_and_the_populations_mean(name):
    truth, drawn = simulated(name, 1_500, times=(0,))
    spec = spec_of(FAMILIES[name][0]).with_marker("y", trajectory=pj.Intercept())
    flat = pj.simulate(spec, drawn.data, truth | {"y_coef": 0.2}, visits=[0], random_seed=2)
    fit = fit_at(spec, flat.data, truth | {"y_coef": 0.2})
    assert stats.kstest(pj.marker_residuals(fit, draws=2)["standardised"], "norm").pvalue > 0.001
    assert pj.check_marker(fit, draws=2)["observed"].notnull().all()
    if name != "censored":  # whose mean is that of the true values, not the recorded ones
        values = flat.visits["y"].astype(float)
        mean = pj.population_marker(
            fit, {"n": flat.visits.get("n", values * 0).mean()}, times=[0]
        ).mean()
        assert float(mean) == pytest.approx(values.mean(), abs=4 * values.sem())


@pytest.mark.parametrize(
    ("family", "value", "message"),
    [
        (pj.Bernoulli(), 2, "from 0 to its trials"),
        (pj.Poisson(), 0.5, "whole number"),
        (pj.NegativeBinomial(), -1, "whole number"),
        (pj.Gamma(), 0, "above 0"),
        (pj.Beta(), 1, "both excluded"),
        (pj.Ordinal([0, 1, 2]), 7, "levels are 0, 1"),
    ],
)
def test_a_value_outside_the_support_is_named(family, value, message):
    drawn = simulated("beta" if isinstance(family, pj.Beta | pj.Gamma) else "bernoulli", 40)[1]
    drawn.visits.loc[drawn.visits.index[drawn.visits["id"] == 9][0], "y"] = value
    with pytest.raises(pj.DataError, match=message) as error:
        pj.build_model(spec_of(family), drawn.data)
    assert "id 9" in str(error.value)


def test_text_levels_need_their_order():
    drawn = simulated("ordinal", 40)[1]
    drawn.visits["y"] = drawn.visits["y"].map(
        {"1": "none", "2": "mild", "3": "moderate", "4": "severe"}
    )
    with pytest.raises(pj.SpecError, match=r"Ordinal\(levels="):
        pj.build_model(spec_of(pj.Ordinal()), drawn.data)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_spec_states_the_rule_for_each_of_a_familys_priors(name):
    family = FAMILIES[name][0]
    for extra in family.extras(1.0).values():
        assert f"~ {extra.rule}" in repr(pj.describe(spec_of(family)))
        numbers = re.findall(r"\d+\.?\d*", extra.rule)  # at sd(y) = 1 they are the prior's own
        assert list(map(float, numbers)) == list(extra.prior.parameters.values())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_check_of_one_marker_passes_over_another_of_any_family(name):
    family, extras, _ = FAMILIES[name]
    markers = [pj.Marker("y", pj.Intercept(), family=family), pj.Marker("z", pj.Intercept())]
    spec = pj.JointSpec(markers, [pj.Hazard("event", pj.Exponential())])
    truth = extras | {"y_coef": 0.2, "z_coef": 50, "z_sigma": 0.5, "event_baseline": 0.1}
    truth |= {"effect_sd": [0.8, 0.5], "effect_corr": 0.0}
    subjects = pd.DataFrame({"n": np.full(80, 5)})
    data = pj.simulate(spec, subjects, truth, visits=[0, 1, 2], censoring=3, random_seed=1).data
    check = pj.check_marker(fit_at(spec, data, truth), "z", periods=1, draws=2)
    np.testing.assert_allclose(check["replicated"].sel(quantile=0.5), 50, atol=0.5)
