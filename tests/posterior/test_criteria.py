import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import pmjoint as pj
from tests.cases import PBC, SHARED, pbc_data
from tests.fabricate import fit_at

NULL = {
    "transplant_coef": [0, 0], "transplant_baseline": [0.01] * 5,
    "death_coef": [0, 0], "death_baseline": [0.07] * 5,
}  # fmt: skip


def test_waic_follows_the_papers_formula(fits):
    fit = fits("masked")
    draws = fit["log_likelihood_conditional"]["survival"].to_numpy().reshape(-1, 312)
    lppd = logsumexp(draws, axis=0) - np.log(len(draws))
    assert pj.waic(fit)["waic"] == pytest.approx(
        -2 * (lppd - 2 * (lppd - draws.mean(axis=0))).sum()
    )
    variance = pj.waic(fit, penalty="variance")
    assert variance["waic"] == pytest.approx(-2 * (lppd - draws.var(axis=0, ddof=1)).sum())


def test_the_null_models_effective_parameters_are_its_parameters(fits):
    assert pj.dic(fits("masked_null"))["p_d"] == pytest.approx(14, abs=1)


def test_bilirubin_gains_by_every_criterion_and_they_agree_with_arviz(fits):
    joint, null = fits("masked"), fits("masked_null")
    gain = pj.delta_waic(joint, null, penalty="variance")
    assert (gain["delta"] > 5 * gain["se"]).all()
    assert gain.at["sequential", "delta"] < pj.delta_waic(joint, null).at["conditional", "delta"]
    assert pj.delta_dic(joint, null)["delta"] == pytest.approx(
        pj.dic(null)["dic"] - pj.dic(joint)["dic"]
    )
    table = pj.compare({"joint": joint, "null": null})
    assert (
        table.index.tolist()
        == az.compare({"joint": joint, "null": null}).index.tolist()
        == ["joint", "null"]
    )
    assert 2 * abs(table.at["null", "elpd_diff"]) == pytest.approx(
        gain.at["sequential", "delta"], abs=2
    )
    assert 2 * table.at["null", "dse"] == pytest.approx(gain.at["sequential", "se"], rel=0.02)


def test_a_rising_marker_unrelated_to_the_hazard_gains_nothing():
    def spec(trajectory):
        hazard = pj.Hazard("event", pj.Exponential(), association=pj.SharedEffects("y"))
        return pj.JointSpec([pj.Marker("y", trajectory)], [hazard])

    truth = {
        "y_coef": [0, 1],
        "y_sigma": 0.5,
        "effect_sd": [1, 0.2],
        "event_association": [0, 0],
        "event_baseline": 0.15,
    }
    data = pj.simulate(
        spec(pj.Linear()), 600, truth, visits=range(10), censoring=10, random_seed=1
    ).data
    specs = {
        "null": spec(pj.Linear()).survival_only(),
        "flat": spec(pj.Intercept()),
        "line": spec(pj.Linear()),
    }
    fits = {
        name: pj.sample(pj.build_model(s, data), random_seed=1, progressbar=False)
        for name, s in specs.items()
    }
    table = az.compare(fits, round_to="none")
    assert (table["elpd"] - table.at["null", "elpd"]).max() < 2


def changed(column, change):
    subjects = pj.datasets.pbc()[1]
    subjects[column] = change(subjects[column])
    return pj.JointData(None, subjects, **PBC)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: pbc_data().subset(np.arange(1, 312)), "only one has the subjects 1"),
        (lambda: pbc_data(0.25), "the outcome of id"),
        (lambda: changed("years", lambda years: years * 365.25), "follow-up of id 1, 2"),
        (lambda: changed("id", lambda ids: ids.to_numpy()[::-1]), "follow-up of id"),
    ],
)
def test_fits_of_other_subjects_or_outcomes_are_refused(pbc, data, message):
    first, second = (
        pj.add_log_likelihood(fit_at(SHARED.survival_only(), d, NULL)) for d in (pbc, data())
    )
    for compare in pj.delta_dic, pj.delta_waic, lambda a, b: pj.compare({"a": a, "b": b}):
        with pytest.raises(pj.FitError, match=message):
            compare(first, second)


def test_the_joint_score_needs_the_same_measurements(fits):
    scored = {
        name: pj.add_log_likelihood(fits(name), "joint", draws=8)
        for name in ("masked", "masked_null")
    }
    with pytest.raises(pj.FitError, match="same measurements"):
        pj.compare(scored, score="joint")


def test_a_missing_group_says_how_to_add_it(pbc):
    with pytest.raises(pj.FitError, match="add_log_likelihood"):
        pj.dic(fit_at(SHARED.survival_only(), pbc, NULL))


def test_cause_probabilities_are_the_hazards_shares():
    data = pbc_data(0.25)
    fit = fit_at(SHARED.survival_only(), data, NULL | {"death_coef": [0, 0.02]})
    chances, age = pj.cause_probabilities(fit), data.subjects.set_index("id")["age"]
    assert chances.index.tolist() == data.ids[data.is_unknown].tolist()
    death = 0.07 * np.exp(0.02 * age[chances.index])
    pd.testing.assert_series_equal(chances["death"], death / (death + 0.01), check_names=False)


def test_hidden_causes_are_recovered_better_than_by_their_frequency(fits):
    chances = pj.cause_probabilities(fits("masked"))
    died = pj.datasets.pbc()[1].set_index("id").loc[chances.index, "status"] == "death"
    assert np.allclose(chances.sum(axis=1), 1)
    assert ((chances["death"] - died) ** 2).mean() < died.var(ddof=0)


def test_a_thinned_group_has_the_efficiency_of_its_own_draws(fits):
    thinned = {
        name: pj.add_log_likelihood(fits(name), "sequential", draws=400)
        for name in ("masked", "masked_null")
    }
    fit = thinned["masked"]
    posterior = fit["posterior"].to_dataset().sel(draw=fit["log_likelihood"]["draw"])
    ess = az.ess(posterior, method="mean")
    efficiency = np.concatenate([ess[name].to_numpy().ravel() for name in ess]).mean() / 400
    assert 0.7 < efficiency < 1.3
    result = pj.loo(fit, pointwise=True)
    expected = az.loo(fit, pointwise=True, reff=efficiency)
    np.testing.assert_allclose(result.pareto_k, expected.pareto_k)
    assert pj.compare(thinned).at["masked", "elpd"] == pytest.approx(expected.elpd, abs=1e-9)


def test_loo_refuses_a_group_whose_draws_have_left_the_posterior(fits):
    fit = fits("masked_null").copy()
    fit["posterior"] = fit["posterior"].to_dataset().isel(draw=slice(100))
    with pytest.raises(pj.FitError, match="draws that the posterior lacks"):
        pj.loo(fit)
