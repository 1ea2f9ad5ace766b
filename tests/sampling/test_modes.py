"""Causes that can swap roles, and the changes of variable that help NUTS with hard posteriors."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pmjoint as pj
from pmjoint.sampling.checks import diagnose
from pmjoint.sampling.flow import fit_flow
from pmjoint.sampling.fold import Fold, Mode
from tests.fabricate import fit_at
from tests.graphs import differences

PRIORS = {"coef": pj.Prior("Normal", sigma=2), "log_rate": pj.Prior("Normal", mu=-2, sigma=3)}


def two_humps(x):
    """0.8 N(−2, 0.5²) + 0.2 N(2, 1)."""
    parts = np.log([0.8, 0.2]) + stats.norm.logpdf(x, [-2, 2], [0.5, 1])
    slope = special.softmax(parts) @ (([-2, 2] - x) / [0.25, 1])
    return special.logsumexp(parts), np.array([slope])


def test_a_fold_is_exact_though_its_modes_are_rough():
    fold = Fold([Mode(np.array([-1.7]), np.eye(1) * 0.7), Mode(np.array([2.5]), np.eye(1), 1.0)])
    grid, rng = np.linspace(-9, 9, 901), np.random.default_rng(0)
    logs, slopes = zip(*(fold.log_density(two_humps, np.array([z])) for z in grid), strict=True)
    assert np.trapezoid(np.exp(logs), grid) == pytest.approx(1, abs=1e-6)
    np.testing.assert_allclose(
        np.gradient(logs, grid)[300:600], np.ravel(slopes)[300:600], atol=0.01
    )
    draws = rng.choice(grid, 3_000, p=special.softmax(logs))
    points = np.ravel([fold.unfold(two_humps, np.array([z]), rng) for z in draws])
    truth = stats.kstest(
        points, lambda x: stats.norm.cdf(x[:, None], [-2, 2], [0.5, 1]) @ [0.8, 0.2]
    )
    assert truth.statistic < 0.03


def banana(x):
    """x0 ~ N(0, 1), x1 ~ N(0, exp(x0 / 2)²), x2 ~ N(x0 x1, 0.2²)."""
    noise = np.array([x[0], x[1] * np.exp(-x[0] / 2), (x[2] - x[0] * x[1]) / 0.2])
    return -noise @ noise / 2 - x[0] / 2


def test_a_flow_straightens_a_funnel_and_keeps_the_density_exact():
    first, second, third = np.random.default_rng(0).standard_normal((3, 4_000))
    second = second * np.exp(first / 2)
    flow = fit_flow(np.c_[first * second + 0.2 * third, first, second], np.array([1, 2, 0]))

    def target(point):
        def value(point):
            return banana(point[[1, 2, 0]])

        return value(point), differences(value, point)

    gaps = []
    for z in np.random.default_rng(1).standard_normal((40, 3)):
        value, gradient = flow.log_density(target, z)
        jacobian = differences(lambda z: flow.unfold(target, z, None), z)
        assert value == pytest.approx(
            target(flow.unfold(target, z, None))[0] + np.linalg.slogdet(jacobian)[1]
        )
        np.testing.assert_allclose(
            gradient, differences(lambda z: flow.log_density(target, z)[0], z), rtol=1e-4, atol=1e-4
        )
        gaps.append(value + z @ z / 2)
    assert stats.median_abs_deviation(gaps) < 0.3


def swappable(n_known):
    """Two causes with opposite effects of z, of which only the first few events' are known."""
    rng = np.random.default_rng(0)
    z = rng.standard_normal(1_000)
    waits = rng.exponential(size=(2, 1_000)) / (0.1 * np.exp(np.outer([0.9, -0.5], z)))
    status = np.where(waits.min(axis=0) < 8, np.array(["a", "b"])[waits.argmin(axis=0)], "none")
    status = status.astype(object)
    for cause in "ab":
        # Near z = 0 an event says little about which cause has which effect.
        events = np.flatnonzero(status == cause)
        status[events[np.argsort(np.abs(z[events]) > 0.6, kind="stable")[n_known:]]] = "unknown"
    return pd.DataFrame(
        {"id": range(1_000), "exit": waits.min(axis=0).clip(0, 8), "status": status, "z": z}
    )


def data_of(table):
    return pj.JointData(
        None, table, id="id", event_time="exit", cause="status", censored="none", unknown="unknown"
    )


def exact_draws(table):
    """Draws of (rate a, coef a, rate b, coef b) by Metropolis, with moves that swap the causes."""
    z, status = table["z"].to_numpy() - table["z"].mean(), table["status"].to_numpy()
    may_be = np.array([np.isin(status, [cause, "unknown"]) for cause in "ab"])

    def log_density(p):
        rates = np.exp(p[:, [0, 2], None] + p[:, [1, 3], None] * z)
        events = np.log((rates * may_be).sum(axis=1)[:, status != "none"]).sum(axis=1)
        prior = -(((p - [-2, 0, -2, 0]) / [3, 2, 3, 2]) ** 2).sum(axis=1) / 2
        return events - rates.sum(axis=1) @ table["exit"].to_numpy() + prior

    rng = np.random.default_rng(0)
    points = np.tile([-2.3, 0.9, -2.3, -0.5], (100, 1))
    heights, draws = log_density(points), []
    for step in range(3_000):
        # The total rate is known far better than its parts.
        moves = rng.standard_normal((100, 4)) * 0.06 + np.outer(
            rng.normal(0, 0.15, 100), [1, -0.5, -1, -0.5]
        )
        trials = points[:, [2, 3, 0, 1]] if step % 10 == 0 else points + moves
        found = log_density(trials)
        accepted = found - heights > -rng.exponential(size=100)
        points, heights = (
            np.where(accepted[:, None], trials, points),
            np.where(accepted, found, heights),
        )
        draws.append(points)
    return np.vstack(draws[500:])


def test_swapped_causes_get_their_right_weights():
    table = swappable(3)
    data = data_of(table)
    spec = pj.JointSpec([], [pj.Hazard(c, pj.Exponential(), "z", priors=PRIORS) for c in "ab"])
    fit = pj.sample(
        pj.build_model(spec, data), 2_000, random_seed=1, progressbar=False, log_likelihood=False
    )
    draws = exact_draws(table)
    exact = (draws[:, 1] > draws[:, 3]).mean()
    assert 0.05 < exact < 0.95
    assert fit.posterior.attrs["modes"] == 2
    assert pj.contrast(fit, "a", "b")["p_positive"].item() == pytest.approx(exact, abs=0.04)
    sd = draws[:, 1].std()
    assert float(fit.posterior["a_coef"].std()) == pytest.approx(sd, rel=0.1)


def test_a_mode_that_the_draws_miss_is_noticed():
    fold = Fold(
        [Mode(np.array([-2.0]), np.eye(1)), Mode(np.array([6.0]), np.eye(1), np.log(1 / 3))]
    )
    draws = np.random.default_rng(0).normal([-2] * 750 + [6] * 250)[:, None]
    assert fold.neglect(draws) == 0 and fold.neglect(draws[:750]) == pytest.approx(0.25)


@pytest.mark.parametrize(("n_known", "is_doubtful"), [(3, True), (135, False)])
def test_a_run_that_cannot_search_says_so(n_known, is_doubtful):
    spec = pj.JointSpec([], [pj.Hazard(c, pj.Exponential(), "z") for c in "ab"])
    truth = {"a_coef": 0.9, "b_coef": -0.5, "a_baseline": 0.1, "b_baseline": 0.1}
    fit = fit_at(spec, data_of(swappable(n_known)), truth, chains=2, draws=10)
    diagnose(fit, [], partial=False, has_searched=False)
    assert ("swap roles" in fit.posterior.attrs["problems"]) == is_doubtful


def test_many_known_causes_leave_one_mode(fits):
    assert fits("masked").posterior.attrs["modes"] == 1
