"""The likelihood of several episodes a subject, in the graph's formula and in the kernel."""

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special

import pmjoint as pj
from pmjoint.curves.outcomes import outcome_log_likelihood
from pmjoint.curves.survivors import hazards_given
from pmjoint.design.variables import move_baselines, named_variables
from pmjoint.kernel.calls import SCORE, gradient, pointwise
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import SAMPLED
from pmjoint.kernel.units import between_visits, from_entry, likelihood_units, whole
from pmjoint.kernel.write_hazards import NoKernelFormError
from pmjoint.model.entry import Selection
from pmjoint.model.graphs import PYTHON
from pmjoint.quadrature.rules import time_grid
from pmjoint.simulation.truth import given_parameters
from tests.graphs import differences
from tests.histories import (
    HISTORIES,
    LEAVES,
    UNKNOWN_EARLIER,
    cut_at_random,
    random_histories,
    with_histories,
)
from tests.numerics.test_scores import SHARED, TRUTH
from tests.oracle import Oracle
from tests.study import CAUSES, spec_of, study

ORDERS = (13, 13, 13)
ODDS = np.array([0.5, 1.0, 2.0])
CASES = {
    "value": (spec_of(), TRUTH),
    "shared, in strata": (
        spec_of(None, pj.Weibull(), pj.SharedEffects("y"), strata="site"),
        SHARED | {"a_baseline": [0.1, 0.8, 0.2, 1.4]},
    ),
    "masking odds": (spec_of(masking={"a": 0.5, "c": 2.0}), TRUTH | {"masking_odds": ODDS}),
}


class Case:
    """A cohort with those histories, some effects, and what scipy makes of them."""

    def __init__(self, name, histories):
        spec, truth = CASES[name]
        self.histories = histories
        self.design, self.cohort = with_histories(spec, study().data(), histories)
        self.vector = move_baselines(self.design, given_parameters(self.design, truth), 1)
        self.oracle = Oracle(self.design.spec, study(), named_variables(self.design, self.vector))
        self.b = np.random.default_rng(0).normal(size=(len(histories), 2)) * [1, 0.25]

    def likelihood(self, units):
        return Likelihood(self.design, self.cohort, units(self.design, self.cohort))

    def formula(self, b):
        return outcome_log_likelihood(self.design, self.cohort, ORDERS, self.vector, b)

    def spent(self, i, k, b):
        spans = [(low, high) for state, low, high, _ in self.histories[i] if state in LEAVES[k]]
        return sum(self.oracle.quad(i, k, b, *span) for span in spans)

    def log_events(self, i, b, until=np.inf):
        """For effects (node, effect)."""
        total = np.zeros(len(b))
        for _, _, stop, possible in self.histories[i]:
            if not possible or stop > until:
                continue
            causes = [CAUSES.index(cause) for cause in possible]
            rates = np.exp(
                [self.oracle.log_hazard(i, k, b, np.array([stop]))[:, 0] for k in causes]
            )
            masked = ODDS[causes] / (1 + ODDS[causes])
            recorded = masked if len(causes) > 1 else 1 - masked
            total += np.log(recorded @ rates if self.design.spec.masking else rates.sum(axis=0))
        return total

    def expected(self, b):
        """By adaptive quadrature, at each subject's own effects."""
        return np.array([
            self.log_events(i, own[None]).item() - sum(self.spent(i, k, own) for k in range(3))
            for i, own in enumerate(b)
        ])  # fmt: skip

    def marginal(self, i, seen, until):
        """log p(the visits by ``seen``, the history from the origin to ``until``)."""
        b, volume = self.oracle.grid(i, seen)
        logs = self.oracle.log_effects(b) + self.oracle.log_visits(i, b, seen)
        logs += self.log_events(i, b, until)
        for turn, (state, low, high, _) in enumerate(self.histories[i]):
            for k in (k for k in range(3) if state in LEAVES[k]):
                logs -= self.oracle.cumulative(i, k, b, low if turn else 0, min(high, until))
        return special.logsumexp(logs) + volume

    def sampled(self):
        """Effects that the kernel places, and its log likelihood of the outcomes given them."""
        likelihood, n = self.likelihood(from_entry), len(self.cohort)
        program = likelihood.program(likelihood.sited(ORDERS, self.vector, SAMPLED))
        density, _, b = pointwise(program, n, self.vector, self.b)
        moved = [pointwise(program, n, self.vector, self.b + e).effects - b for e in np.eye(2)]
        visits = np.hstack([self.oracle.log_visits(i, b[[i]]) for i in range(n)])
        log_jacobian = np.linalg.slogdet(np.stack(moved, axis=-1))[1]
        return b, density - log_jacobian - visits - self.oracle.log_effects(b)


@pytest.mark.parametrize("name", CASES)
def test_the_formula_is_scipys_in_numpy_and_as_a_graph(name):
    case = Case(name, UNKNOWN_EARLIER)
    expected = case.expected(case.b)
    np.testing.assert_allclose(case.formula(case.b), expected, 0, 1e-7)
    vector, b = pt.vector(), pt.matrix()
    graph = outcome_log_likelihood(case.design, case.cohort, ORDERS, vector, b)
    found = pytensor.function([vector, b], graph, mode=PYTHON)(case.vector, case.b)
    np.testing.assert_allclose(found, expected, 0, 1e-7)


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_is_scipys_given_the_effects(name):
    case = Case(name, HISTORIES)
    b, found = case.sampled()
    np.testing.assert_allclose(found, case.expected(b), 0, 1e-7)


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_integrates_the_effects_given_entry(name):
    case = Case(name, HISTORIES)
    likelihood, n = case.likelihood(likelihood_units), len(HISTORIES)
    plan = likelihood.sited(ORDERS, case.vector, 5)
    found = likelihood.values(plan, case.vector[None])[0].reshape(2, n)
    records = [case.marginal(i, np.inf, np.inf) for i in range(n)]
    entries = [case.marginal(i, -np.inf, entry) for i, entry in enumerate(case.cohort.entry)]
    np.testing.assert_allclose(found, [records, entries], 0, 1e-5)

    factor = case.oracle.parameters["effect_chol"]
    selection = Selection(case.design, case.cohort, ORDERS, case.vector[None])
    # The graph leaves out cause c, which does not read the effects and so cancels.
    unselective = [
        case.oracle.quad(i, 2, np.zeros(2), 0, h[0][1]) * (h[0][0] in LEAVES[2])
        for i, h in enumerate(HISTORIES)
    ]
    in_graph = selection.log_entry(case.vector, factor, None, 5)
    np.testing.assert_allclose(in_graph - unselective, entries, 0, 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_gradient(name):
    case = Case(name, HISTORIES)
    likelihood = case.likelihood(likelihood_units)
    program = likelihood.program(likelihood.sited(ORDERS, case.vector, 1))
    expected = differences(lambda x: gradient(program, x)[0], case.vector, 1e-6)
    np.testing.assert_allclose(gradient(program, case.vector)[1], expected, 1e-6, 1e-6)


def test_the_sequential_score_predicts_every_event_from_the_history_before_it():
    case = Case("value", HISTORIES)
    likelihood = case.likelihood(between_visits)
    units = likelihood.units
    assert (units.possible.sum(axis=0) == case.cohort.episodes.possible.sum(axis=0)).all()
    found = likelihood.values(likelihood.sited(ORDERS, case.vector, 5), case.vector[None], SCORE)[0]
    expected = [
        case.marginal(i, start, stop) - case.marginal(i, start, start)
        for i, start, stop in zip(units.subject, units.middle, units.stop, strict=True)
    ]
    np.testing.assert_allclose(found, expected, 0, 1e-5)

    divisors = likelihood._replace(units=units.divisors())
    above, below = (
        part.values(part.sited(ORDERS, case.vector, 5), case.vector[None])[0]
        for part in (likelihood, divisors)
    )
    np.testing.assert_allclose(above - below, expected, 0, 1e-5)


def test_the_kernel_refuses_an_earlier_event_of_unknown_cause():
    likelihood = Case("value", UNKNOWN_EARLIER).likelihood(whole)
    with pytest.raises(NoKernelFormError, match=r"unknown cause .* for id 10\."):
        likelihood.program(likelihood.plan(ORDERS, SAMPLED))


@pytest.mark.parametrize("name", ["value", "shared, in strata"])
def test_cumulative_hazards_count_only_the_time_at_risk(name):
    case = Case(name, UNKNOWN_EARLIER)
    cohort, expected = (
        case.cohort,
        [[case.spent(i, k, b) for i, b in enumerate(case.b)] for k in range(3)],
    )
    in_kernel = case.likelihood(whole).cumulative_hazards(ORDERS, case.vector[None], [case.b])
    np.testing.assert_allclose(in_kernel[:, 0], expected, 1e-7, 1e-12)
    in_numpy = [
        own.cumulative(time_grid(own.hazard, 13), cohort.entry, cohort.exit)
        for own in hazards_given(case.design, cohort, case.vector, case.b, None)
    ]
    np.testing.assert_allclose(in_numpy, expected, 1e-7)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_cutting_an_episode_changes_nothing(name, seed):
    rng = np.random.default_rng(seed)
    histories = random_histories(rng, 40)
    plain, cut = Case(name, histories), Case(name, cut_at_random(rng, histories))
    assert len(cut.cohort.episodes.stop) > len(plain.cohort.episodes.stop)
    b, expected = plain.sampled()
    np.testing.assert_allclose(cut.sampled()[1], expected, 0, 1e-10)
    np.testing.assert_allclose(cut.formula(b), plain.formula(b), 0, 1e-10)
    np.testing.assert_allclose(plain.formula(b), expected, 0, 1e-7)


def test_a_covariate_may_change_within_episodes_and_between_them():
    tables, change = study(), 1.1
    periods = pd.DataFrame({
        "id": np.repeat(tables.subjects["id"], 2).to_numpy(),
        "start": np.tile([0, change], 60), "stop": np.tile([change, 5], 60),
        "treated": np.tile([0.0, 0, 0, 1, 1, 0], 20),
    })  # fmt: skip
    hazards = [pj.Hazard(cause, pj.Exponential(), "treated") for cause in CAUSES]
    data = tables.data(periods=periods, start="start", stop="stop")
    design, cohort = with_histories(pj.JointSpec([], hazards), data, HISTORIES)
    truth = {
        f"{c}_{name}": [value] for c in CAUSES for name, value in [("coef", 0.7), ("baseline", 0.2)]
    }
    vector = move_baselines(design, given_parameters(design, truth), 1)

    rates = 0.2 * np.exp(0.7 * periods["treated"].to_numpy().reshape(-1, 2))
    expected = np.zeros(len(HISTORIES))
    for i, history in enumerate(HISTORIES):
        for _, start, stop, possible in history:
            lengths = np.diff(np.clip([0, change, 5], start, stop))
            expected[i] -= 2 * rates[i] @ lengths  # two causes leave either state
            expected[i] += np.log(len(possible) * rates[i, int(stop > change)]) if possible else 0
    formula = outcome_log_likelihood(design, cohort, ORDERS, vector, np.empty((len(cohort), 0)))
    likelihood = Likelihood(design, cohort, from_entry(design, cohort))
    kernel = likelihood.values(likelihood.sited(ORDERS, vector, 0), vector[None])[0]
    np.testing.assert_allclose([formula, kernel], [expected, expected], 0, 1e-10)
