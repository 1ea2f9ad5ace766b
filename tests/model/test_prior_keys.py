"""A prior that the user gives either reaches the model or is refused."""

import numpy as np
import pytest

import pmjoint as pj
from pmjoint import Prior
from tests.components.examples import EarlyRisk
from tests.graphs import Graph
from tests.model.test_priors import DATA, Y

MINE = Prior("Weibull", alpha=2.5, beta=1.25)
SPLINE = pj.PenalizedSpline([1, 2], population=True)
LINEAR = pj.Marker("y", pj.Linear(), "age")
HAZARD = pj.Hazard("event", pj.Exponential())


def spec_with(part):
    marker, hazard = LINEAR, HAZARD
    if isinstance(part, pj.Marker):
        marker = part
    elif isinstance(part, pj.Trajectory):
        marker = marker.replace(trajectory=part)
    elif isinstance(part, pj.Normal):
        marker = marker.replace(family=part)
    elif isinstance(part, pj.Hazard | pj.Baseline):
        hazard = part if isinstance(part, pj.Hazard) else hazard.replace(baseline=part)
        return pj.JointSpec([marker] * bool(hazard.links), [hazard])
    elif isinstance(part, pj.Association | pj.SharedEffects):
        hazard = hazard.replace(association=part)
    else:
        return pj.JointSpec([marker], [hazard], part)
    return pj.JointSpec([marker], [hazard])


BASELINES = [
    pj.Exponential(), pj.Weibull(), pj.Gompertz(), pj.Piecewise(3), pj.Piecewise(1),
    pj.SplineHazard(5), EarlyRisk(),
]  # fmt: skip
PARTS = [
    *BASELINES,
    *(HAZARD.replace(baseline=baseline) for baseline in (pj.Weibull(), pj.SplineHazard(5))),
    HAZARD.replace(covariates="age", association=[pj.SharedEffects("y"), pj.Value("y")]),
    LINEAR.replace(trajectory=SPLINE), LINEAR.replace(trajectory=pj.Intercept()),
    SPLINE, pj.PenalizedSpline(2, variance="correlated"), pj.Linear(), pj.Normal(),
    pj.SharedEffects("y"), pj.Slope("y"), pj.Value("y", varying=3),
    pj.LKJ(), pj.Diagonal(), pj.Cholesky(), pj.InverseWishart(),
]  # fmt: skip
KEYS = [(part, key) for part in PARTS for key in part.valid_priors()]
KEYS += [
    (pj.Piecewise(3, smooth=True), "smoothing"),
    (pj.Piecewise(cuts=[1]), "rate[0 to 1]"),
    (LINEAR, "coef[Intercept]"),
    (pj.Linear(by="dose"), "coef[time:dose]"),
    (pj.Value("y", by="dose", varying=3), "coef[value(y):dose]"),
    (pj.Cholesky(), "off_diagonal[y: time, y: Intercept]"),
]


@pytest.mark.parametrize(("part", "key"), KEYS, ids=repr)
def test_every_key_reaches_the_model(part, key):
    graph = Graph(spec_with(part.replace(priors={key: MINE})), DATA, likelihood=False)
    (variable, *_) = (v for v in graph.model.free_RVs if v.owner.op.name == "weibull")
    assert str(MINE) in str(graph.parameters.requests.sections)
    x = graph.point()
    steps = 0.1 * np.eye(len(x))
    before = graph.variates(x)[variable.name]
    moved = next(x + s for s in steps if (graph.variates(x + s)[variable.name] != before).any())
    assert (graph.vector(moved) != graph.vector(x)).any()


RIDGE, OWN = pj.Ridge(), pj.Value("y", priors={"coef": MINE})
VARYING = pj.Value("y", varying=3)
UNUSED = [
    (HAZARD, {"coef": MINE}),
    (HAZARD, {"association": MINE}),
    (HAZARD.replace(association=OWN), {"association": MINE}),
    (HAZARD.replace(covariates="age"), {"coef[agee]": MINE}),
    (HAZARD.replace(association=VARYING), {"association[value(y) at 2.5]": MINE}),
    (VARYING, {"coef[value(y) at 0]": MINE}),
    (pj.Value("y"), {"smoothing": MINE}),
    (pj.SharedEffects("y"), {"coef": RIDGE, "star": MINE}),
    (pj.SharedEffects("y"), {"coef": MINE, "star": MINE}),
    (pj.Intercept(), {"coef": MINE}),
    (pj.Linear(), {"coef[age]": MINE}),
    (pj.PenalizedSpline(2), {"population_smoothing": MINE}),
    (pj.PenalizedSpline(2, variance="correlated"), {"smoothing": MINE}),
    (SPLINE, {"coef[time past 1]": MINE}),
    (LINEAR, {"coef[Intercept]": RIDGE}),
    (Y.replace(trajectory=pj.Intercept()), {"coef": RIDGE}),
    (LINEAR, {"sigma": MINE, "variance": MINE}),
    (LINEAR, {"sigma": RIDGE}),
    (LINEAR, {"sigma": Prior("Cauchy", alpha=0, beta=1)}),
    (pj.Piecewise(3), {"rate": MINE, "level": MINE}),
    (pj.Piecewise(1), {"rate": MINE, "level": MINE}),
    (pj.Piecewise(1, smooth=True), {"smoothing": MINE}),
    (pj.Piecewise(3, smooth=True), {"rate": MINE}),
    (pj.Weibull(), {"rate": MINE, "log_rate": MINE}),
    (EarlyRisk(), {"baseline": MINE, "level": MINE}),
    (pj.InverseWishart(), {"sd": MINE}),
]


@pytest.mark.parametrize(("part", "priors"), UNUSED, ids=str)
def test_a_prior_that_cannot_act_is_refused(part, priors):
    with pytest.raises(pj.SpecError, match=r"(?i)prior|shrinkage"):
        Graph(spec_with(part.replace(priors=priors)), DATA, likelihood=False)


def test_shrinkage_reaches_a_varying_coefficient():
    graph = Graph(spec_with(VARYING.replace(priors={"coef": RIDGE})), DATA, likelihood=False)
    assert "event_ridge" in graph.model.named_vars


def test_one_smoothed_piece_is_a_constant_hazard():
    graph = Graph(spec_with(pj.Piecewise(1, smooth=True)), DATA, likelihood=False)
    assert graph.named(graph.start)["event_baseline"].shape == (1,)
