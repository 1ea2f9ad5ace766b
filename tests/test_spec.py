"""Specs refuse what cannot be fitted, with the reason, and print safely."""

import dataclasses
import pickle
import re

import numpy as np
import pytest

import pmjoint as pj
from pmjoint import Hazard, JointSpec, Marker, Prior
from pmjoint.components.base import from_record, to_record
from tests.study import spec_of, study

DEATH = Hazard("death", pj.Exponential())
SHARED, VALUE, SLOPE = pj.SharedEffects("y"), pj.Value("y"), pj.Slope("y")
REFUSALS = {
    "same for every subject under Intercept": lambda: spec_of(pj.Intercept(), None, SLOPE),
    "same for every subject under Linear": lambda: spec_of(pj.Linear(random=0), None, SLOPE),
    "Slope.* is collinear with Shared": lambda: spec_of(association=[SHARED, SLOPE]),
    "Value.* is collinear with Shared": lambda: spec_of(pj.Intercept(), None, [SHARED, VALUE]),
    "is collinear with Value": lambda: spec_of(association=[VALUE, SLOPE, pj.Value("y", lag=1)]),
    "not a valid marker.*'y'": lambda: spec_of(association=pj.Value("x")),
    "'death' is in the spec twice": lambda: JointSpec([], [DEATH, DEATH.replace(cause="Death")]),
    "'y' is in the spec twice": lambda: spec_of(markers=[Marker("y", pj.Linear())]),
    "number of hazards": lambda: JointSpec([], []),
    "from 1 to 20": lambda: JointSpec([], [DEATH.replace(cause=k) for k in range(21)]),
    "number of random effects": lambda: JointSpec(
        [Marker(name, pj.PenalizedSpline(30)) for name in "yw"], [DEATH]
    ),
    r"Add \(\)": lambda: Marker("y", pj.Linear),
    "must be a Baseline": lambda: Hazard("death", "weibull"),
    "'covariate' is not a valid keyword.*'covariates'": lambda: DEATH.replace(covariate="age"),
    "not a valid entry": lambda: spec_of(entry="delayed"),
    "origin must be a number": lambda: spec_of(origin="0"),
    "not a valid cause": lambda: spec_of().with_hazard("d", strata="site"),
    "number of pieces or cuts": lambda: pj.Piecewise(3, cuts=[1]),
    "from 1 to 500": lambda: pj.Piecewise(501),
    "cannot be negative": lambda: pj.Piecewise(cuts=[-1]),
    "finite numbers": lambda: pj.Piecewise(cuts=[np.nan]),
    "smooth must be True or False": lambda: pj.Piecewise(3, smooth="no"),
    "by_marker must be True or False": lambda: pj.LKJ(by_marker="no"),
    "degree must be a whole number": lambda: pj.Polynomial(2.5),
    "position in random": lambda: spec_of(pj.Linear(random=[1])),
    "no time terms": lambda: pj.Intercept(by="dose"),
    "lag must be": lambda: pj.Value("y", lag=-1),
    "window must be": lambda: pj.Area("y", window=0),
    "eta must be": lambda: pj.LKJ(0),
    "not a valid distribution": lambda: Prior("normal"),
    "not a valid parameter of Normal": lambda: Prior("Normal", sd=1),
    "sigma of a Normal prior": lambda: Prior("Normal", sigma=0),
    "incomplete": lambda: Prior("Gamma", alpha=1),
    "lower below upper": lambda: Prior("Uniform", lower=1, upper=0),
    "must be like Prior": lambda: pj.Linear(priors={"coef": 1}),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_refusals_give_the_reason(reason):
    with pytest.raises(pj.SpecError, match=f"(?i){reason}"):
        REFUSALS[reason]()


def test_specs_are_frozen_values():
    spec = spec_of(baseline=pj.Piecewise(cuts=np.array([2, 1, 2]), priors={"rate": Prior("Flat")}))
    assert spec.hazards[0].baseline.cuts == (1, 2)
    assert len({spec, pickle.loads(pickle.dumps(spec)), from_record(to_record(spec))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError, match="replace"):
        spec.entry = "from_entry"


def test_survival_only_keeps_everything_but_the_markers():
    priors = {"coef": pj.Ridge(), "association": pj.Ridge()}
    null = spec_of(strata="site").with_hazard("a", priors=priors).survival_only()
    expected = (
        spec_of(strata="site").hazards[0].replace(association=(), priors={"coef": pj.Ridge()})
    )
    assert (null.markers, null.hazards[0]) == ((), expected)


def test_a_spec_prints_its_parts_and_priors():
    spec = spec_of(baseline=pj.Weibull(priors={"rate": Prior("Gamma", alpha=2, beta=3)}))
    for text in "Marker y", "age + dose", "Gamma(alpha=2, beta=3)", "Gamma(1.5, 0.5", "LKJ(2)":
        assert text in str(spec)
    assert repr(pj.Area("y", 2, lag=1)) == "Area(marker='y', window=2, lag=1)"


def test_a_model_describes_its_priors_with_numbers():
    model = pj.build_model(spec_of().survival_only(), study().data())
    sigmas = re.findall(r"dose +~ Normal\(mu=0, sigma=([\d.]+)\)", str(pj.describe(model)))
    # 2.5 / sd(dose) is 5, and a dose varies a little less among those at risk.
    assert len(sigmas) == 2 and all(5 <= float(sigma) < 5.5 for sigma in sigmas)


def test_html_is_escaped():
    label, tables = "<script>&", study()
    spec = JointSpec([Marker(label, pj.Linear())], spec_of().survival_only().hazards)
    data = tables._replace(visits=tables.visits.rename(columns={"y": label})).data()
    model = pj.build_model(spec, data)
    for shown in spec, model:
        assert "&lt;script&gt;&amp;" in shown._repr_html_()
        assert "<script>" not in shown._repr_html_()
