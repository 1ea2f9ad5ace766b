"""Random valid combinations of parts go through everything that takes a model or a fit."""

import os

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj
from tests.components.test_families import FAMILIES
from tests.fabricate import fit_of
from tests.graphs import Graph

N, END = 80, 5
MEASUREMENTS = [(pj.Normal(), {"y_sigma": 0.5})] * 3 + [entry[:2] for entry in FAMILIES.values()]
TRAJECTORIES = [
    pj.Intercept(), pj.Linear(), pj.Linear(by="x"), pj.Linear(random=0), pj.Polynomial(2),
    pj.Spline(3, random=1), pj.PenalizedSpline(2), pj.PenalizedSpline(1, population=True),
]  # fmt: skip
BASELINES = [
    pj.Exponential(), pj.Weibull(), pj.Gompertz(), pj.Piecewise(3), pj.Piecewise(3, smooth=True),
    pj.SplineHazard(5),
]  # fmt: skip
LINKS = [
    pj.SharedEffects("y"), pj.Value("y"), pj.Slope("y"), pj.Area("y", window=2), pj.Value("y", lag=1),
    pj.Value("y", by="x"), pj.Value("y", varying=3), [pj.Value("y"), pj.Slope("y")], (),
]  # fmt: skip
COVARIANCES = [pj.LKJ(), pj.Cholesky(), pj.Diagonal(), pj.InverseWishart(), pj.LKJ(by_marker=True)]
FEATURES = [
    "entry", "from_entry", "strata", "periods", "changing", "second_marker", "common", "masking",
]  # fmt: skip
# Set this to look through many more.
COUNT = int(os.environ.get("PMJOINT_COMBINATIONS", len(MEASUREMENTS)))


def draw_data(family, extras, features, rng):
    delayed = {"entry", "from_entry"} & features
    ids, entry = np.arange(N) + 1, np.linspace(0, 1.5, N) * bool(delayed)
    subjects = pd.DataFrame(
        {"id": ids, "x": rng.normal(size=N), "site": ["east", "west"] * (N // 2)}
    )
    times = (entry[:, None] + np.arange(5) * rng.uniform(0.6, 1, (N, 1))).ravel()
    visits = pd.DataFrame(
        {"id": ids.repeat(5), "time": times, "dose": rng.normal(size=5 * N), "n": 4}
    )
    edges = np.c_[0 * ids, rng.uniform(1, 4, N), END + 0 * ids]
    periods = pd.DataFrame({
        "id": ids.repeat(2), "start": edges[:, :2].ravel(), "stop": edges[:, 1:].ravel(),
        "treated": [0, 1] * N,
    })  # fmt: skip
    markers = [pj.Marker("y", pj.Linear(), "dose", family), pj.Marker("w", pj.Intercept())]
    hazards = [
        pj.Hazard("a", pj.Exponential(), "x + treated", pj.Value("y")),
        pj.Hazard("b", pj.Exponential(), strata="site"),
    ]
    truth = extras | {
        "y_coef": [0.3, 0.1, 0.2], "w_coef": 0, "w_sigma": 0.5, "effect_sd": [0.8, 0.3, 1],
        "a_coef": [0.3, 0], "a_association": 0.4, "a_baseline": 0.12, "b_baseline": [0.12, 0.15],
    }  # fmt: skip
    return pj.simulate(
        pj.JointSpec(markers, hazards), subjects, truth, visits=visits, periods=periods, entry=entry,
        censoring=END, masking=0.2, random_seed=rng,
    ).data  # fmt: skip


def draw_spec(family, features, rng):
    def pick(options):
        return options[rng.integers(len(options))]

    markers = [pj.Marker("y", pick(TRAJECTORIES), "dose" * ("changing" in features), family)]
    hazards = [
        pj.Hazard("a", pick(BASELINES), "x" + " + treated" * ("periods" in features), pick(LINKS)),
        pj.Hazard("b", pick(BASELINES), "x", pick(LINKS), "site" if "strata" in features else None),
    ]
    if "second_marker" in features:
        markers.append(pj.Marker("w", pj.Intercept()))
        link = pick([pj.Value("w"), pj.SharedEffects("w")])
        hazards[1] = hazards[1].replace(association=[*hazards[1].links, link])
    by_x = any(getattr(link, "by", "") for hazard in hazards for link in hazard.links)
    return pj.JointSpec(
        markers, hazards, pick(COVARIANCES),
        entry="from_entry" if "from_entry" in features else "conditional",
        common=["x"] * ("common" in features and not by_x),
        masking={"a": 2} if "masking" in features else {},
    )  # fmt: skip


def combination(seed):
    rng = np.random.default_rng(seed)
    family, extras = MEASUREMENTS[seed % len(MEASUREMENTS)]
    features = {FEATURES[seed % len(FEATURES)], str(rng.choice(FEATURES))}
    data = draw_data(family, extras, features, rng)
    while True:
        try:
            return draw_spec(family, features, rng), data
        except pj.SpecError as error:  # such as a slope of a flat curve
            assert "collinear" in str(error) or "the same for every subject" in str(error)


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_combination_works_everywhere(seed, tmp_path):
    spec, data = combination(seed)
    print(repr(spec))
    graph, rng = Graph(spec, data, "sampled"), np.random.default_rng(seed)

    x, effects = graph.point(), rng.normal(size=(N, graph.design.n_effects))
    step = 1e-4 * graph.jitter * rng.normal(size=len(x))
    change = graph.log_density(x + step, effects) - graph.log_density(x - step, effects)
    gradient = graph.gradient(x, effects)[: len(x)]
    assert change == pytest.approx(2 * gradient @ step, rel=1e-4, abs=1e-8)

    vectors = np.array([[graph.vector(graph.point(draw)) for draw in range(4)]])
    fit = pj.add_log_likelihood(fit_of(graph.model, vectors), random_seed=1)
    criteria = [pj.dic(fit), pj.waic(fit), pj.waic(fit, score="sequential")]
    assert np.isfinite(pd.concat(criteria)).all() and criteria[1]["p_waic"] >= 0
    np.testing.assert_allclose(pj.cause_probabilities(fit).sum(axis=1), 1)

    options = {"landmark": 2, "times": [2, 3, END], "random_seed": 1}
    risks, survival = pj.predict_incidence(fit, **options), pj.predict_survival(fit, **options)
    np.testing.assert_allclose(risks.sum("cause") + survival, 1, atol=1e-9)
    assert (risks.sel(time=2) < 1e-9).all() and (risks.diff("time") >= 0).all()
    assert np.isfinite(pj.predict_marker(fit, marker="y", **options)).all()

    pj.save(fit, tmp_path / "fit.nc")
    loaded = pj.load(tmp_path / "fit.nc")
    np.testing.assert_array_equal(pj.predict_incidence(loaded, **options), risks)
    pd.testing.assert_series_equal(pj.dic(loaded), criteria[0])

    drawn = pj.simulate(loaded, data, random_seed=1)
    table = pj.summary(fit, baseline_at="zero")
    shared = table.index.intersection(drawn.truth.index)
    assert set(table.index) == set(shared) and drawn.data.n_subjects == N
    # The truth is one of the four draws, so it is within 1.5 sample SDs of their mean.
    distance = (drawn.truth - table["mean"])[shared].abs()
    assert (distance <= 1.5 * table["sd"] + 1e-9).all()
    assert 0.3 < drawn.data.is_event.sum() / data.is_event.sum() < 3
