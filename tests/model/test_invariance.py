"""Units, origins, row order and labels change nothing that they should not."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmjoint as pj
from pmjoint.design.variables import named_variables
from pmjoint.pilot.setup import prepare
from pmjoint.simulation.truth import prior_draw
from tests.graphs import Graph
from tests.oracle import Oracle, curve
from tests.study import Study, spec_of, study

TIME, MARKER, AGE = 365.25, 1e-3, 12.0


def rescaled(tables):
    visits = tables.visits.assign(time=tables.visits["time"] * TIME, y=tables.visits["y"] * MARKER)
    subjects = tables.subjects
    return Study(
        visits, subjects.assign(exit=subjects["exit"] * TIME, age=subjects["age"] * AGE + 1e3)
    )


SPECS = [
    spec_of(pj.Linear(), pj.Piecewise(3), pj.SharedEffects("y")),
    spec_of(pj.Polynomial(2, random=1), pj.Weibull(), [pj.Value("y", by="age"), pj.Slope("y")]),
    spec_of(pj.Linear(by="age"), pj.Gompertz(), pj.Area("y"), covariance=pj.Cholesky()),
    spec_of(
        pj.Spline(2), pj.SplineHazard(5), pj.Value("y", varying=3), covariance=pj.InverseWishart()
    ),
    spec_of(pj.PenalizedSpline(2, population=True), pj.Piecewise(3, smooth=True)),
]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: repr(spec.hazards[0].baseline))
def test_default_priors_do_not_depend_on_units_or_a_covariates_origin(spec):
    """Draws from the two priors with the same random numbers are the same model in other units."""
    results = []
    for tables, time, marker in (study(), 1, 1), (rescaled(study()), TIME, MARKER):
        setup = prepare(spec, tables.data())
        values = named_variables(setup.design, prior_draw(setup, np.random.default_rng(1)))
        truth, t = Oracle(setup.design.spec, tables, values), time * np.array([0.3, 1.1, 4.0])
        b = np.linspace(1, -1, truth.q)[None] @ values["effect_chol"].T
        curves = [
            truth.state("y", i, b) @ curve(truth.markers["y"].trajectory, t).T for i in (0, 1)
        ]
        hazards = [truth.log_hazard(i, k, b, t) for i in (0, 1) for k in range(3)]
        parts = [*np.divide(curves, marker), *np.add(hazards, np.log(time))]
        results.append(np.r_[np.ravel(parts), values["y_sigma"] / marker])
    np.testing.assert_allclose(*results, 1e-6, 1e-6)


def log_density(spec, data):
    graph = Graph(spec, data, "integrated")
    return graph.log_density(graph.point())


@cache
def plain():
    return log_density(spec_of(), study(n=24).data())


@settings(derandomize=True, max_examples=4, deadline=None, database=None)
@given(
    seed=st.integers(0, 1000),
    as_id=st.sampled_from([float, str, lambda id: f"p{1000 - id}", lambda id: 10**15 - id]),
    labels=st.sampled_from([(3, 2, 1), ("CV/stroke", "CV stroke", "<b>")]),
)
def test_order_and_labels_do_not_change_the_density(seed, as_id, labels):
    names, spec = dict(zip("abc", labels, strict=True)), spec_of()

    def shuffled(table):
        table = table.assign(id=table["id"].map(as_id)).sample(frac=1, random_state=seed)
        return table.sample(frac=1, axis=1, random_state=seed)

    visits, subjects = map(shuffled, study(n=24))
    subjects["cause"] = subjects["cause"].map(lambda cause: names.get(cause, cause))
    data = Study(visits, subjects).data(unknown={"any": list(labels), "a or b": list(labels[:2])})
    spec = spec.replace(hazards=[h.replace(cause=names[h.cause]) for h in spec.hazards])
    assert log_density(spec, data) == pytest.approx(plain(), abs=24 * 3e-4)
