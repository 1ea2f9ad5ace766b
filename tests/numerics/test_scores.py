"""The three pointwise groups and DIC's plug-in, against dense quadrature."""

import numpy as np
import pytest

import pmjoint as pj
from pmjoint.design.variables import named_variables
from pmjoint.integration.effects import EffectSampler
from pmjoint.posterior.fit import Fit
from tests.fabricate import fit_at
from tests.oracle import Oracle
from tests.study import AWKWARD, spec_of, study

TRUTH = {
    "y_coef": [10, 0.3, 0.02], "y_sigma": 0.4, "effect_sd": [1, 0.25], "effect_corr": 0.3,
    "a_coef": [0.01, -0.3], "a_association": [0.6], "a_baseline": [5e-5, 8e-5, 3e-5],
    "b_coef": [0.2], "b_association": [-0.3], "b_baseline": [3.0], "c_baseline": [0.1],
}  # fmt: skip
SHARED = TRUTH | {"a_association": [0.8, 2.0], "a_baseline": [0.05, 0.1, 0.03]}
CASES = {
    "value": (spec_of(), False, TRUTH),
    "shared": (spec_of(association=pj.SharedEffects("y")), False, SHARED),
    "conditional entry": (spec_of(), True, TRUTH),
    "from entry": (spec_of(entry="from_entry"), True, TRUTH),
    "survival only": (
        spec_of().survival_only(),
        True,
        {name: SHARED[name] for name in ("a_coef", "a_baseline", "b_coef", "c_baseline")}
        | {"b_baseline": [0.2]},
    ),
}
TOLERANCE = 2e-3  # what the quadrature aims at in each term


@pytest.mark.parametrize("case", CASES)
def test_sequential_and_joint_scores(case):
    spec, delayed, values = CASES[case]
    tables = study(delayed=delayed)
    fit = pj.add_log_likelihood(fit_at(spec, tables.data(), values, 1, 1), ["sequential", "joint"])
    factor = {"effect_chol": np.linalg.cholesky([[1, 0.075], [0.075, 0.0625]])}
    truth, some = Oracle(spec, tables, values | factor, at_zero=True), range(len(AWKWARD) + 3)
    for actual, term in (
        (fit["log_likelihood"]["survival"], truth.sequential),
        (fit["log_likelihood_joint"]["joint"], truth.joint),
    ):
        np.testing.assert_allclose(actual[0, 0, some], list(map(term, some)), 0, TOLERANCE)


@pytest.mark.parametrize("case", CASES)
def test_the_conditional_score_and_its_plug_in(case, monkeypatch):
    spec, delayed, values = CASES[case]
    other = {
        name: np.multiply(value, 2 if name.endswith("baseline") else 0.9)
        for name, value in values.items()
    }
    drawn, draws = [], EffectSampler.draws

    def recorded(*arguments):
        for draw in draws(*arguments):
            drawn.append(draw.effects.copy())
            yield draw

    monkeypatch.setattr(EffectSampler, "draws", recorded)
    tables = study(delayed=delayed)
    fit = fit_at(spec, tables.data(), [values, other], 1, 2)
    fit = pj.add_log_likelihood(fit, "conditional", random_seed=1)
    named = [named_variables(Fit(fit).design, vector) for vector in Fit(fit).parameters[0]]
    truths, some = [Oracle(spec, tables, draw) for draw in named], range(len(AWKWARD) + 3)
    expected = [
        [truth.conditional(i, b[[i]]).item() for i in some]
        for truth, b in zip(truths, drawn, strict=True)
    ]
    actual = fit["log_likelihood_conditional"]["survival"][0, :, some]
    np.testing.assert_allclose(actual, expected, 1e-6, 1e-6)

    # The plug-in has the mean of the rates, not of their logs, and the mean linear predictor.
    rates = {name: (named[0][name] + named[1][name]) / 2 for name in values if "baseline" in name}
    truths = [Oracle(spec, tables, draw | rates) for draw in named]
    mean = Oracle(spec, tables, named[0])
    mean.log_hazard = lambda i, k, _, t: np.mean(
        [truth.log_hazard(i, k, b[[i]], t) for truth, b in zip(truths, drawn, strict=True)], axis=0
    )
    expected = [mean.conditional(i, drawn[0][[i]]).item() for i in some]
    np.testing.assert_allclose(
        fit["log_likelihood_plug_in"]["survival"][some], expected, 1e-6, 1e-6
    )
