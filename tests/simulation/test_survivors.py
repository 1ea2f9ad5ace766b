"""Subjects drawn at a delayed entry, against dense grids over their effects."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pmjoint as pj
from tests.fabricate import fit_at

N, ENTRY = 4_000, 6.0


def follows(values, grid, log_density):
    masses = special.softmax(log_density)
    return stats.kstest(values, lambda x: np.interp(x, grid, masses.cumsum() - masses / 2)).pvalue


# The chance of reaching entry runs from a half to far below 1e-30.
@pytest.mark.parametrize("rate", [0.05, 30, 1e7])
def test_correlated_effects_under_two_causes_and_the_events_that_follow(rate):
    spec = pj.JointSpec(
        [pj.Marker("y", pj.Linear())],
        [
            pj.Hazard("a", pj.Exponential(), association=pj.Value("y")),
            pj.Hazard("b", pj.Weibull(), association=pj.SharedEffects("y")),
        ],
    )
    truth = {
        "y_coef": [0, 0.1], "y_sigma": 0.3, "effect_sd": [1, 0.2], "effect_corr": -0.4,
        "a_association": 0.9, "a_baseline": rate, "b_association": [-0.3, 1], "b_baseline": [0.05, 0.7],
    }  # fmt: skip
    drawn = pj.simulate(spec, N, truth, visits=[ENTRY], entry=ENTRY, censoring=8, random_seed=1)

    def cumulative(time, level, slope):
        growth = special.exprel(0.9 * (0.1 + slope) * time)
        other = 0.05 * time**0.7 * np.exp(slope - 0.3 * level)
        return rate * np.exp(0.9 * level) * time * growth + other

    levels, slopes = np.linspace(-25, 6, 1_500), np.linspace(-3, 2, 1_000)
    level, slope = np.meshgrid(levels, slopes, indexing="ij")
    prior = stats.multivariate_normal([0, 0], [[1, -0.08], [-0.08, 0.04]])
    logs = prior.logpdf(np.stack([level, slope], -1)) - cumulative(ENTRY, level, slope)
    effects = drawn.effects.to_numpy().T
    assert follows(effects[0], levels, special.logsumexp(logs, axis=1)) > 0.001
    assert follows(effects[1], slopes, special.logsumexp(logs, axis=0)) > 0.001

    # Given its effects, a subject's hazard spent since entry is a censored unit exponential.
    spent = cumulative(drawn.data.exit, *effects) - cumulative(ENTRY, *effects)
    unspent = np.random.default_rng(0).exponential(size=N) * ~drawn.data.is_event
    assert stats.kstest(spent + unspent, "expon").pvalue > 0.001


@pytest.mark.parametrize("entry_rule", ["conditional", "from_entry"])
def test_each_subject_is_selected_by_their_own_entry_stratum_and_periods(entry_rule):
    ids = 1 + np.arange(3 * N)
    people = pd.DataFrame({"id": ids, "site": ["u", "v", "v"] * N})
    periods = pd.DataFrame(
        {
            "id": ids.repeat(2),
            "start": [0, 1.7] * 3 * N,
            "stop": [1.7, 9] * 3 * N,
            "on": [0, 1] * 3 * N,
        }
    )
    hazard = pj.Hazard("a", pj.Exponential(), "on", pj.Value("y"), strata="site")
    spec = pj.JointSpec([pj.Marker("y", pj.Intercept())], [hazard], entry=entry_rule)
    truth = {
        "y_coef": 0, "y_sigma": 0.3, "effect_sd": 1.5, "a_coef": np.log(4), "a_association": 1,
        "a_baseline": [0.2, 3],
    }  # fmt: skip
    drawn = pj.simulate(
        spec,
        people,
        truth,
        visits=[5],
        periods=periods,
        entry=[5, 2, 0] * N,
        censoring=8,
        random_seed=1,
    )
    grid = np.linspace(-10, 10, 4_000)
    exposures = np.array([0.2 * (1.7 + 4 * 3.3), 3 * (1.7 + 4 * 0.3), 0]) * (
        entry_rule == "conditional"
    )
    for effects, exposure in zip(drawn.effects.to_numpy().reshape(N, 3).T, exposures, strict=True):
        assert (
            follows(effects, grid, stats.norm.logpdf(grid, 0, 1.5) - exposure * np.exp(grid))
            > 0.001
        )


def test_a_cohort_with_very_old_entrants_can_be_checked():
    spec = pj.JointSpec(
        [pj.Marker("y", pj.Intercept())], [pj.Hazard("a", pj.Gompertz(), association=pj.Value("y"))]
    )
    truth = {
        "y_coef": 0, "y_sigma": 0.3, "effect_sd": 1, "a_association": 0.2, "a_baseline": [1e-4, 0.11],
    }  # fmt: skip
    entry = np.linspace(20, 98, 800)
    drawn = pj.simulate(
        spec, 800, truth, visits=entry[:, None], entry=entry, censoring=entry + 10, random_seed=1
    )
    check = pj.check_incidence(fit_at(spec, drawn.data, truth), [50, 60, 70], draws=40, start=40)
    grid = np.linspace(-8, 8, 400)
    frailty = np.exp(0.2 * grid)[:, None]
    alive = stats.norm.pdf(grid) @ np.exp(-frailty * np.expm1(0.11 * np.r_[40, 50, 60, 70]) / 1_100)
    error = check["replicated"].std("draw") / 40**0.5
    assert (abs(check["mean"] - (1 - alive[1:] / alive[0])) < 4 * error).all()
