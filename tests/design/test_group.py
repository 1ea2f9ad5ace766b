"""The subjects' effects, among them one that no marker owns."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import pmjoint as pj
from pmjoint.curves.outcomes import outcome_log_likelihood
from pmjoint.design.effects import Effect
from pmjoint.design.hazards import LinkDesign
from pmjoint.design.learning import learn
from pmjoint.design.variables import parameter_vector
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.units import whole
from pmjoint.priors.effects import effect_structure
from tests.oracle import Oracle
from tests.study import POSSIBLE, spec_of, study

ORDERS, N = (8, 8, 8), 7
LOADINGS, FRAILTY_SD = {"a": 1.0, "b": -0.6, "c": 0.4}, 0.7
VALUES = {
    "y_coef": [10, 0.02], "y_sigma": 0.4, "effect_chol": [[0.9]],
    "a_coef": [0.01, -0.3], "a_association": [0.6], "a_baseline": [0.1, 0.2, 0.05],
    "b_coef": [0.2], "b_association": [-0.3], "b_baseline": [0.2], "c_baseline": [0.1],
}  # fmt: skip


def with_frailty(design):
    """One more effect in the group, which every hazard reads as it would a shared effect."""
    group = replace(design.group, effects=(*design.group.effects, Effect("frailty")))
    changed = replace(design)
    vars(changed)["group"] = group
    for k, hazard in enumerate(changed.hazards):
        term = np.array([len(hazard.association_labels)])
        link = LinkDesign(pj.SharedEffects("y"), None, group.bare_columns(None), term, ["frailty"])
        changed.hazards[k] = replace(hazard, references=(*hazard.references, 0.0))
        changed.hazards[k].links.append(link)
    return changed


@pytest.mark.parametrize(
    ("covariance", "sets"),
    [(pj.LKJ(), [0, 0, 0]), (pj.LKJ(by_marker=True), [0, 0, 1]), (pj.Diagonal(), [0, 1, 2])],
    ids=repr,
)
def test_the_layout_of_two_markers_effects_and_a_frailty(covariance, sets):
    second = [pj.Marker("w", pj.Linear(random=0))]
    spec = spec_of(association=pj.SharedEffects("w"), markers=second, covariance=covariance)
    design, cohort = learn(spec, study().data())
    design, sets = with_frailty(design), np.r_[sets, 9]
    assert design.effect_labels == ["y: Intercept", "y: time", "w: Intercept", "frailty"]
    assert design.effect_of.tolist() == [0, 1, 2, 4, 2, 3]
    assert design.hazards[0].columns.tolist() == [4, 5]
    np.testing.assert_equal(design.correlated, sets[:, None] == sets)
    assert effect_structure(design, cohort).guess[3].tolist() == [0, 0, 0, 0.5]


def test_an_effect_that_no_marker_owns_has_the_right_likelihood():
    plain, cohort = learn(spec_of(pj.Intercept()), study().data())
    design, cohort = with_frailty(plain), cohort.take(np.arange(N))
    values = {name: np.array(value, float) for name, value in VALUES.items()}
    truth = Oracle(plain.spec, study(), values)
    linked = {
        f"{cause}_association": np.r_[values.get(f"{cause}_association", []), loading]
        for cause, loading in LOADINGS.items()
    }
    vector = parameter_vector(design, values | linked | {"effect_chol": np.diag([0.9, FRAILTY_SD])})

    def outcome(i, b, frailty):
        """A frailty multiplies the hazards that the oracle gives without it."""
        exit, possible = truth.subjects[i]["exit"], POSSIBLE[truth.subjects[i]["cause"]]
        spent, at_exit = 0, 0 if possible else 1
        for k, (cause, loading) in enumerate(LOADINGS.items()):
            ratio = np.exp(loading * frailty)
            spent += ratio * truth.cumulative(i, k, b, 0, exit)
            if cause in possible:
                at_exit += ratio * np.exp(truth.log_hazard(i, k, b, np.array([exit]))[:, 0])
        return np.log(at_exit) - spent

    effects = np.random.default_rng(0).normal(size=(N, 2))
    assert design.states(cohort, vector, effects)[:, -1].tolist() == effects[:, 1].tolist()
    expected = np.hstack([outcome(i, own[None, :1], own[1]) for i, own in enumerate(effects)])
    found = outcome_log_likelihood(design, cohort, ORDERS, vector, effects)
    np.testing.assert_allclose(found, expected, 0, 1e-9)

    frailties, spacing = np.linspace(-5, 5, 101, retstep=True)
    log_weights = stats.norm.logpdf(frailties[:, None], 0, FRAILTY_SD) + np.log(spacing)
    marginals = []
    for i in range(N):
        b, volume = truth.grid(i)
        logs = outcome(i, b, frailties[:, None]) + truth.log_effects(b) + truth.log_visits(i, b)
        marginals.append(special.logsumexp(logs + log_weights) + volume)
    likelihood = Likelihood(design, cohort, whole(design, cohort))
    found = likelihood.values(likelihood.sited(ORDERS, vector, 5), vector[None])[0]
    np.testing.assert_allclose(found, marginals, 0, 1e-6)
