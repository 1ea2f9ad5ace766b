from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmjoint as pj
from pmjoint.workflows.sensitivity import with_priors
from tests.cases import SHARED, pbc_data

QUIET = {"random_seed": 1, "progressbar": False}
RATE = pj.JointSpec([], [pj.Hazard("event", pj.Exponential())])


def gamma(alpha, beta):
    return pj.Prior("Gamma", alpha=alpha, beta=beta)


def test_dic_finds_a_hazard_that_changes_and_leaves_a_constant_one_alone():
    truth = pj.JointSpec(
        [], [pj.Hazard("flat", pj.Exponential()), pj.Hazard("rising", pj.Weibull())]
    )
    rates = {"flat_baseline": 0.1, "rising_baseline": [0.005, 3]}
    data = pj.simulate(truth, 600, rates, censoring=10, masking=0.2, random_seed=1).data
    spec = truth.with_hazard("flat", baseline=pj.Piecewise(2)).with_hazard(
        "rising", baseline=pj.Piecewise(2, rule="bisection")
    )
    result = pj.select_pieces(spec, data, [1, 12], **QUIET)
    assert result.table.index[0] == (1, 12)
    assert result.spec.hazards[1].baseline == pj.Piecewise(12, rule="bisection")
    np.testing.assert_allclose(
        result.table["p_d"], [sum(counts) for counts in result.table.index], atol=1.5
    )


def test_shifts_match_conjugate_posteriors_on_any_executor():
    data = pbc_data(one_event=True)
    grid = pj.prior_grid({"event.rate": [gamma(100, 500), gamma(10, 500)]})
    table = pj.prior_sensitivity(RATE, data, grid, **QUIET).table
    exact = [
        stats.gamma(169 + a, scale=1 / (data.exit.sum() + b))
        for a, b in [(0, 0), (100, 500), (10, 500)]
    ]
    shifts = [(posterior.mean() - exact[0].mean()) / exact[0].std() for posterior in exact]
    np.testing.assert_allclose(table["shift"], shifts, atol=0.2)
    assert table["prior"].tolist() == ["reference", *grid] and table["converged"].all()
    for executor in ThreadPoolExecutor(2), ProcessPoolExecutor(1, get_context("spawn")):
        with executor:
            pd.testing.assert_frame_equal(
                pj.prior_sensitivity(RATE, data, grid, executor=executor, **QUIET).table, table
            )


def test_finished_fits_are_kept_when_one_fails():
    alternatives = {
        "impossible": {"event.rate": pj.Prior("Cauchy", alpha=0, beta=1)},
        "fine": {"event.rate": gamma(1, 1)},
    }
    with pytest.warns(pj.PmjointWarning, match="1 of 3 fits failed"):
        result = pj.prior_sensitivity(RATE, pbc_data(one_event=True), alternatives, **QUIET)
    assert list(result.fits) == ["reference", "fine"]
    assert "is positive" in result.failed["impossible"]


def test_a_new_prior_displaces_the_ones_that_would_outrank_it():
    narrow, wide = pj.Prior("Normal", sigma=0.1), pj.Prior("Normal", sigma=9)
    spec = SHARED.with_hazard(
        "death",
        baseline=pj.Piecewise(3, priors={"rate": gamma(1, 1)}),
        association=pj.SharedEffects("log_bili", priors={"star": narrow}),
        priors={"coef[age]": narrow},
    )
    changed = with_priors(
        spec, {f"death.{name}": wide for name in ("log_rate", "association", "coef")}
    )
    assert changed == SHARED.with_hazard(
        "death",
        baseline=pj.Piecewise(3),
        priors=dict.fromkeys(["log_rate", "association", "coef"], wide),
    )


def test_a_misspelt_target_is_refused_before_any_fit(pbc):
    for target, message in (
        ("deth.coef", "'death'"),
        ("death.assoc", "'association'"),
        ("death", "before its dot"),
    ):
        with pytest.raises(pj.SpecError, match=message):
            pj.prior_sensitivity(SHARED, pbc, {"other": {target: pj.Prior("Flat")}})
