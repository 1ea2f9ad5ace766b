"""A custom association must be linear in the curve."""

import numpy as np
import pytest

import pmjoint as pj
from pmjoint.design.learning import learn
from tests.fabricate import fit_at
from tests.study import study

NONLINEAR = {
    "square": lambda curve, t: curve.value(t) ** 2,
    "cube": lambda curve, t: curve.value(t) ** 3,
    "exp": lambda curve, t: np.exp(curve.value(t) / 9),
    "log": lambda curve, t: np.log(curve.value(t) - 2),
    "abs": lambda curve, t: np.abs(curve.value(t)),
    "positive part": lambda curve, t: np.maximum(curve.value(t), 0),
    "threshold": lambda curve, t: curve.value(t) > 100,
    "distant cap": lambda curve, t: np.clip(curve.value(t), -500, 500),
    "constant added": lambda curve, t: curve.value(t) - 0.01,
    "product": lambda curve, t: curve.value(t) * curve.area(t),
    "late square": lambda curve, t: curve.value(t) ** (1 + (t > 4))[:, None],
}
LINEAR = {
    "change": lambda curve, t: curve.value(t) - curve.value(0 * t),
    "weighted in time": lambda curve, t: np.exp(-t)[:, None] * curve.value(t),
    "sum": lambda curve, t: 2 * curve.value(t) - curve.area(t) / (1 + t[:, None]),
}


class Custom(pj.Association):
    form: str

    def features(self, curve, time):
        return (NONLINEAR | LINEAR)[self.form](curve, time)


def spec_of(trajectory, links):
    hazards = [pj.Hazard(cause, pj.Exponential(), association=links) for cause in "abc"]
    return pj.JointSpec([pj.Marker("y", trajectory)], hazards)


@pytest.mark.filterwarnings("ignore:.*encountered in log")
@pytest.mark.parametrize("trajectory", [pj.Intercept(), pj.Linear(), pj.Spline(3)])
@pytest.mark.parametrize("others", [[], [pj.Value("y")]])
@pytest.mark.parametrize("form", NONLINEAR)
def test_nonlinear_features_are_refused(form, others, trajectory):
    with pytest.raises(pj.SpecError, match=r"not linear in the curve.*weights"):
        learn(spec_of(trajectory, [*others, Custom("y", form)]), study().data())


@pytest.mark.parametrize("trajectory", [pj.Linear(), pj.Polynomial(5), pj.Spline(3)])
@pytest.mark.parametrize("form", LINEAR)
def test_linear_features_are_accepted(form, trajectory):
    design = learn(spec_of(trajectory, Custom("y", form, lag=0.5)), study().data())[0]
    assert design.hazards[0].association_labels == [f"custom(y, form={form}, lag=0.5)"]


def test_a_saved_fit_is_not_checked_again(monkeypatch, tmp_path):
    truth = {"y_coef": 10, "y_sigma": 1, "effect_sd": 1}
    truth |= {f"{cause}_{name}": 0.1 for cause in "abc" for name in ("association", "baseline")}
    with monkeypatch.context() as patch:
        patch.setattr("pmjoint.design.learning.require_linear", lambda *_: None)
        fit = fit_at(spec_of(pj.Intercept(), Custom("y", "square")), study().data(), truth)
    pj.save(fit, tmp_path / "fit.nc")
    assert pj.load(tmp_path / "fit.nc")["posterior"]["a_association"].mean() == 0.1
