"""Agreement on the PBC trial with the R packages FastJM 1.7.0, JM 1.5-2 and JMbayes2 0.6-5.

Each row is (estimate, SD). JMbayes2's are from long runs.
"""

import numpy as np
import pytest

import pmjoint as pj
from tests.cases import pbc_data, pbc_spec

FASTJM = [
    (0.48712, 0.04733), (0.20525, 0.01057),
    (-0.33678, 0.4108), (-0.075436, 0.02611), (0.90094, 0.3444), (7.3956, 1.903),
    (-0.015288, 0.2194), (0.066116, 0.009288), (1.3177, 0.1404), (7.7806, 1.038),
]  # fmt: skip
JM_WEIBULL = [
    (0.4896, 0.05812),
    (0.18975, 0.01337),
    (-0.073676, 0.1662),
    (0.043376, 0.007941),
    (1.3046, 0.09008),
]
JMBAYES2 = [
    (0.48942, 0.05913),
    (0.18916, 0.0134),
    (-0.058184, 0.1681),
    (0.043476, 0.007969),
    (1.3279, 0.09272),
]


def against(fit, reference):
    table = pj.summary(fit).filter(regex=r"_(coef|association)\[", axis=0)
    estimate, sd = np.transpose(reference)
    attrs = fit.posterior.attrs
    assert attrs["max_r_hat"] <= 1.01 and attrs["min_ess_bulk"] >= 400 and not attrs["divergences"]
    return np.abs(table["mean"] - estimate) / sd, table["sd"] / sd


def sampled(spec, data):
    return pj.sample(
        pj.build_model(spec, data), random_seed=1, progressbar=False, log_likelihood=False
    )


def test_shared_effects_agree_with_fastjm(pbc):
    distance, _ = against(
        sampled(pbc_spec(pj.Piecewise(10), pj.SharedEffects("log_bili")), pbc), FASTJM
    )
    assert distance.max() < 0.5


def test_current_value_agrees_with_jmbayes2(fits):
    distance, sd_ratio = against(fits("value"), JMBAYES2)
    assert distance.max() < 0.3
    assert sd_ratio.to_numpy() == pytest.approx(1, abs=0.15)


def test_weibull_agrees_with_jm_baseline_included():
    fit = sampled(pbc_spec(pj.Weibull(), pj.Value("log_bili"), ["event"]), pbc_data(one_event=True))
    distance, sd_ratio = against(fit, JM_WEIBULL)
    assert distance.max() < 0.3
    assert sd_ratio.to_numpy() == pytest.approx(1, abs=0.15)
    table = pj.summary(fit, baseline_at="zero")
    assert np.log(table.at["event_baseline[shape]", "mean"]) == pytest.approx(
        0.14276, abs=0.3 * 0.07343
    )
    hazard = pj.baseline_hazard(fit, [1.0], cumulative=True, baseline_at="zero")
    assert float(np.log(hazard).mean()) == pytest.approx(-6.7156, abs=0.3 * 0.5391)
