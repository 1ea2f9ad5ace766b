"""The cumulative hazard is right to 1e-6 relative, on the grids that ``build_model`` chooses."""

import itertools

import numpy as np
import pytest

import pmjoint as pj
from pmjoint.design.learning import learn
from pmjoint.design.variables import move_baselines, named_variables
from pmjoint.kernel import evaluation
from pmjoint.kernel.calls import NONE, pointwise
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import SAMPLED
from pmjoint.kernel.units import whole
from pmjoint.simulation.truth import given_parameters
from tests.components.examples import ASSOCIATIONS, BASELINES, TRAJECTORIES
from tests.graphs import Graph
from tests.numerics.test_scores import TRUTH
from tests.oracle import Oracle
from tests.study import spec_of, study

TOLERANCE = 1e-6


def worst_error(spec, tables):
    """Over all subjects, at parameters that the grid was not chosen at. All events count as ``a``."""
    cause = np.where(tables.subjects["cause"] == "none", "none", "a")
    tables = tables._replace(subjects=tables.subjects.assign(cause=cause))
    spec = spec.replace(hazards=spec.hazards[:1])
    graph = Graph(spec, tables.data(unknown=None), "sampled")
    design, cohort, pilot = graph.design, graph.setup.cohort, graph.setup.pilot
    n, (likelihood, plan, _) = len(cohort), graph.planned
    rng = np.random.default_rng(1)
    # Scattered as the posterior is: a polynomial's terms, moved one by one, give absurd curves.
    vector = pilot.parameters + pilot.root @ rng.normal(size=pilot.root.shape[1])
    whitened = rng.normal(size=(n, design.n_effects))
    b = pointwise(likelihood.program(plan), likelihood.units.count, vector, whitened).effects
    if isinstance(spec.hazards[0].baseline, pj.Weibull):
        vector[design.slices["a_baseline"][1::2]] = 0.5 - 1
    units = whole(design, cohort)
    at_risk = likelihood._replace(units=units._replace(possible=units.possible & False))
    program = at_risk.program(at_risk.plan(plan.accurate_orders, SAMPLED))
    actual = -pointwise(program, n, vector, b, NONE, evaluation.GIVEN).score

    truth = Oracle(design.spec, tables, named_variables(design, vector))
    spans = [(subject["entry"], subject["exit"]) for subject in truth.subjects]
    expected = [truth.cumulative(i, 0, b[[i]], *span).item() for i, span in enumerate(spans)]
    return np.abs(actual / expected - 1).max()


def tables_for(baseline, delayed=False):
    return study(0.5 if isinstance(baseline, pj.Weibull) else 1.0, delayed)


def pairs():
    """A Latin square: every two components meet, in a seventh of the runs of all triples."""
    for j, k in itertools.product(range(len(BASELINES)), range(len(ASSOCIATIONS))):
        trajectory, link = TRAJECTORIES[(j + k) % len(TRAJECTORIES)], ASSOCIATIONS[k]
        # A flat curve has no slope or change.
        flat = isinstance(trajectory, pj.Intercept) and type(link).__name__ in ("Slope", "Change")
        yield pj.Spline(2) if flat else trajectory, BASELINES[j], link


@pytest.mark.parametrize(("trajectory", "baseline", "link"), list(pairs()), ids=repr)
def test_every_pair_of_components(trajectory, baseline, link):
    assert worst_error(spec_of(trajectory, baseline, link), tables_for(baseline)) < TOLERANCE


@pytest.mark.parametrize("baseline", [pj.Weibull(), pj.Piecewise(3)], ids=repr)
@pytest.mark.parametrize(
    "options", [{"entry": "from_entry"}, {"entry": "conditional"}, {"origin": 0.0}], ids=str
)
@pytest.mark.parametrize("constant", [True, False])
def test_strata_two_markers_and_delayed_entry(baseline, options, constant):
    links = [pj.SharedEffects("y") if constant else pj.Area("y", 0.9), pj.Value("w", by="dose")]
    second = [pj.Marker("w", pj.Intercept())]
    spec = spec_of(pj.Linear(), baseline, links, markers=second, strata="site", **options)
    assert worst_error(spec, tables_for(baseline, delayed=True)) < TOLERANCE


def test_each_causes_integral_is_its_own_however_large_the_others():
    tables = study(delayed=True)
    design, cohort = learn(spec_of(), tables.data())
    vector = move_baselines(design, given_parameters(design, TRUTH), 1)
    vector[design.slices["c_baseline"]] += 400
    b = 0.3 * np.random.default_rng(1).normal(size=(len(cohort), design.n_effects))
    likelihood = Likelihood(design, cohort, whole(design, cohort))
    actual = likelihood.cumulative_hazards((8, 8, 8), vector[None], [b])[:, 0]
    truth = Oracle(design.spec, tables, named_variables(design, vector))
    for cause, i in np.ndindex(3, 10):
        span = truth.subjects[i]["entry"], truth.subjects[i]["exit"]
        expected = truth.cumulative(i, cause, b[[i]], *span).item()
        assert actual[cause, i] == pytest.approx(expected, rel=TOLERANCE)
