"""A default prior is weak on the scale on which its parameter acts, and nothing else tightens it."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmjoint as pj
from pmjoint.design.variables import named_variables
from pmjoint.pilot.setup import prepare
from pmjoint.priors.blocks import WEAK
from pmjoint.priors.spreads import spreads
from pmjoint.simulation.truth import prior_draw
from tests.cases import pbc_data
from validation import cohorts
from validation.defaults import spec_and_data, wide_model

QUIET = {"random_seed": 1, "progressbar": False, "log_likelihood": False, "cores": 1}


@cache
def tables(n=400, strength=0.8, slope_sd=0.0, last_visit=7.0, entry_age=0):
    """Levels with an SD of 1, seen eight times. With ``entry_age``, the time scale is age."""
    rng = np.random.default_rng(0)
    level, slope, x = rng.standard_normal((3, n))
    entry = entry_age + rng.uniform(0, 10, n) * (entry_age > 0)
    wait = rng.exponential(size=n) / (0.06 * np.exp(strength * level + 0.3 * x))
    subjects = pd.DataFrame({"id": range(n), "x": x, "entry": entry, "dead": wait < 8})
    subjects["exit"] = entry + np.minimum(wait, 8)
    times = np.linspace(0, last_visit, 8)
    who, visit = np.nonzero(times <= wait[:, None])
    y = level[who] + slope_sd * slope[who] * times[visit] + rng.normal(0, 0.4, len(who))
    return pd.DataFrame({"id": who, "t": entry[who] + times[visit], "y": y}), subjects


def data_of(visits, subjects):
    entry = "entry" if subjects["entry"].any() else None
    return pj.JointData(
        visits, subjects, id="id", time="t", event_time="exit", event="dead", entry_time=entry
    )


def spec_of(trajectory=None, baseline=None, link=None, family=None, **rest):
    marker = pj.Marker("y", trajectory or pj.Linear(random=0), family=family or pj.Normal())
    hazard = pj.Hazard("event", baseline or pj.Gompertz(), "x", link or pj.Value("y"))
    return pj.JointSpec([marker], [hazard], **rest)


def widths(spec, data):
    """The SD of every normal default prior."""
    blocks = prepare(spec, data).blocks.values()
    priors = {f"{block.name}: {free.label}": free.prior for block in blocks for free in block.free}
    return pd.Series({
        name: prior.parameters["sigma"]
        for name, prior in priors.items()
        if getattr(prior, "distribution", "") == "Normal"
    })  # fmt: skip


def test_the_pilot_keeps_off_the_wall_when_a_weibull_hazard_falls_with_age():
    cohort = cohorts.draw(96)
    setup = prepare(*spec_and_data(cohort))
    associations = setup.pilot.points[:, setup.design.slices["b_association"]]
    assert np.abs(associations - cohort.truth["value"].iloc[-1]).max() < 1.2


def test_the_pilot_survives_a_subject_whose_only_visit_is_wild():
    cohort = cohorts.draw(138)
    setup = prepare(*spec_and_data(cohort))
    (association,) = setup.pilot.parameters[setup.design.slices["a_association"]]
    assert association == pytest.approx(cohort.truth["value"].iloc[3], abs=0.25)


VALUE = "event_coef: value(y)"


@pytest.mark.parametrize(
    "trajectory",
    [
        pj.Intercept(),
        pj.Polynomial(3, random=0),
        pj.Polynomial(5, random=1),
        pj.Spline(6, random=0),
    ],
    ids=repr,
)
@pytest.mark.parametrize("entry_age", [0, 70])
def test_an_associations_scale_is_its_features_sd_whatever_the_basis(trajectory, entry_age):
    if entry_age and trajectory == pj.Polynomial(5, random=1):
        trajectory = pj.Polynomial(4, random=1)  # five raw powers of age are refused as collinear
    data = data_of(*tables(strength=0.0, entry_age=entry_age))
    assert widths(spec_of(trajectory), data)[VALUE] == pytest.approx(WEAK, rel=0.12)


@pytest.mark.parametrize("last_visit", [7.0, 2.0])
def test_a_slopes_scale_is_its_sd_whatever_the_window_of_visits(last_visit):
    data = data_of(*tables(1_000, 0.0, 0.2, last_visit))
    found = widths(spec_of(pj.Linear(), link=pj.Slope("y")), data)["event_coef: slope(y)"]
    assert found == pytest.approx(WEAK / 0.2, rel=0.15)


def test_the_scale_is_among_those_at_risk():
    """At 3 per SD, the high levels are soon gone."""
    visits, subjects = tables(2_000, 3.0)
    level = visits.groupby("id")["y"].mean()
    times = subjects.query("dead")["exit"].quantile(np.linspace(0.05, 0.95, 10))
    sd = np.sqrt(np.mean([level[subjects["exit"] >= t].var() for t in times]))
    found = widths(spec_of(), data_of(visits, subjects))[VALUE]
    assert sd < 0.9 and found == pytest.approx(WEAK / sd, rel=0.15)


def test_collinear_associations_widen_each_other():
    data = data_of(*tables(slope_sd=0.2))
    alone = widths(spec_of(pj.Linear()), data)[VALUE]
    both = spec_of(pj.Linear(), link=[pj.Value("y"), pj.Area("y", average=True)])
    assert widths(both, data)[VALUE] > 2 * alone


def test_age_at_entry_is_scaled_by_its_spread_at_one_age():
    _, subjects = tables(entry_age=70)
    subjects = subjects.assign(
        x=subjects["entry"], exit=np.minimum(subjects["exit"], subjects["entry"] + 1)
    )
    spec = spec_of().survival_only()
    found = widths(spec, data_of(None, subjects))["event_coef: x"]
    assert found > 5 * WEAK / subjects["x"].std()


@pytest.mark.parametrize("wild", ["y", "t", "x", "exit"])
def test_one_outlier_tightens_nothing(wild):
    visits, subjects = (table.copy() for table in tables())
    spec = spec_of(family=pj.StudentT())
    spec = spec.with_marker("y", covariates="x")
    clean = widths(spec, data_of(visits, subjects))
    who = subjects.query("not dead").index[0]
    if wild == "x":
        subjects.loc[who, "x"] = -999.0
    if wild in ("t", "exit"):
        subjects.loc[who, "exit"] = 99.0
    if wild in ("t", "y"):
        visits.loc[visits.index[visits["id"] == who][-1], wild] = {"t": 99.0, "y": 9_999.0}[wild]
    assert (widths(spec, data_of(visits, subjects)) > 0.85 * clean).all()


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.integers(0, 10**6), st.floats(1, 12), st.integers(60, 400))
def test_no_one_value_inflates_a_spread_much(seed, digits, n):
    rng = np.random.default_rng(seed)
    matrix = np.c_[rng.normal(size=n), rng.integers(2, size=n), rng.exponential(size=n)]
    wild = matrix.copy()
    wild[0, rng.choice([0, 2])] = rng.choice([-1, 1]) * 10**digits
    assert (spreads(wild) < 1.7 * spreads(matrix)).all()


@pytest.mark.parametrize("covariance", [pj.LKJ(), pj.InverseWishart()], ids=repr)
@pytest.mark.parametrize("trajectory", [pj.Linear(), pj.Polynomial(2)], ids=repr)
def test_the_effects_prior_does_not_depend_on_time_zero(trajectory, covariance):
    """With the same random numbers, the curves have the same covariance at the same visits."""
    visits, subjects = tables(slope_sd=0.2, entry_age=1)
    spec, found = spec_of(trajectory, covariance=covariance), []
    for shift in 0, 60:
        later = subjects.assign(entry=subjects["entry"] + shift, exit=subjects["exit"] + shift)
        setup = prepare(spec, data_of(visits.assign(t=visits["t"] + shift), later))
        factors = [
            named_variables(setup.design, prior_draw(setup, np.random.default_rng(seed)))[
                "effect_chol"
            ]
            for seed in range(1 if covariance == pj.LKJ() else 0)
        ]
        terms = np.vander(shift + np.array([2.0, 6, 15]), setup.design.n_effects, increasing=True)
        scale = terms @ (setup.structure.basis * setup.structure.standard_units)
        found.append([root @ root.T for root in [scale, *(terms @ factor for factor in factors)]])
    np.testing.assert_allclose(*found, rtol=1e-5)


def shift(spec, data, label, draws=1_500):
    """The default posterior's mean, and its distance from that under far wider priors, in SDs."""
    default, wide = (
        pj.summary(pj.sample(model, draws, **QUIET)).loc[label]
        for model in (pj.build_model(spec, data), wide_model(spec, data))
    )
    return default["mean"], abs(default["mean"] - wide["mean"]) / wide["sd"]


def test_a_cubic_mean_curve_leaves_pbcs_association_alone():
    marker = pj.Marker("log_bili", pj.Polynomial(3, random=1))
    hazard = pj.Hazard("event", pj.Weibull(), "age", pj.Value("log_bili"))
    label = "event_association[value(log_bili)]"
    mean, moved = shift(pj.JointSpec([marker], [hazard]), pbc_data(one_event=True), label)
    assert mean == pytest.approx(1.32, abs=0.025) and moved < 0.25


def test_a_strong_association_in_few_subjects_is_not_shrunken():
    spec = spec_of(baseline=pj.Exponential())
    mean, moved = shift(spec, data_of(*tables(100, 3.0)), "event_association[value(y)]")
    assert mean > 2.3 and moved < 0.25


def test_a_weibull_shape_on_the_age_scale_is_not_shrunken():
    rng = np.random.default_rng(0)
    entry = rng.uniform(70, 80, 400)
    death = 90 * ((entry / 90) ** 8 + rng.exponential(size=400)) ** (1 / 8)
    subjects = pd.DataFrame(
        {"id": range(400), "entry": entry, "exit": np.minimum(death, entry + 6)}
    )
    data = data_of(None, subjects.assign(dead=death < entry + 6))
    spec = pj.JointSpec([], [pj.Hazard("event", pj.Weibull())])
    assert shift(spec, data, "event_baseline[shape]")[1] < 0.25


@pytest.mark.parametrize("family", [pj.Bernoulli(), pj.Poisson()], ids=repr)
def test_a_rare_markers_sd_is_not_shrunken(family):
    rng, subjects = np.random.default_rng(0), tables()[1]
    visits = tables()[0].copy()
    curve = rng.normal(-5.5, 2, len(subjects))[visits["id"]]
    visits["y"] = (
        rng.binomial(1, 1 / (1 + np.exp(-curve)))
        if family == pj.Bernoulli()
        else rng.poisson(np.exp(curve))
    )
    spec = spec_of(family=family).with_hazard("event", association=())
    # The SD has a long tail, so the sampler must be free to draw until it has seen enough of it.
    data, label = data_of(visits, subjects), "effect_sd[y: Intercept]"
    assert shift(spec, data, label, draws=None)[1] < 0.25


def test_a_marker_that_is_mostly_below_its_limit_keeps_its_scale():
    visits, subjects = tables()
    spec = spec_of(family=pj.Normal(lower=1.3))
    found = prepare(spec, data_of(visits.assign(y=visits["y"].clip(lower=1.3)), subjects))
    assert found.design.markers[0].spread == pytest.approx(visits["y"].std(), rel=0.25)
