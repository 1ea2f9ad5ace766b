"""A bound that a message gives is accepted when it is typed back in."""

import re

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj
from tests.accuracy.cohorts import outcomes
from tests.fabricate import fit_at

SPEC = pj.JointSpec([], [pj.Hazard("a", pj.Exponential())])


# To six digits the first pair rounds up and the second down.
@pytest.mark.parametrize(("first", "last"), [(2 / 3, 20 / 3), (1 / 3, 22 / 3), (0.3, 7e6 + 8)])
def test_advised_bounds_are_accepted(first, last):
    data = outcomes(np.linspace(2, last, 8), ["a", "none"] * 4, [first] * 8)
    fit, risks = fit_at(SPEC, data, {"a_baseline": 1 / last}), pd.Series(0.5, data.ids)
    calls = [
        ("at most", 2 * last, lambda t: pj.brier(risks, data, landmark=1, horizon=t)),
        ("first entry,", 0, lambda t: pj.brier(fit, data, landmark=t, horizon=3)),
        ("follow-up,", 2 * last, lambda t: pj.observed_incidence(data, [t])),
        ("follow-up,", 2 * last, lambda t: pj.check_incidence(fit, [t], draws=2)),
        ("starts, at", 0, lambda t: pj.predict_survival(fit, landmark=t, times=3)),
        ("starts, at", 0, lambda t: pj.baseline_hazard(fit, [t])),
        ("follow-up,", 2 * last, lambda t: pj.predict_survival(fit, landmark=1, times=t)),
        ("ends at", 1e3 * last, lambda t: pj.predict_survival(fit, landmark=1, times=t)),
        ("earliest entry,", 1, lambda t: pj.build_model(SPEC.replace(origin=t), data)),
        ("origin,", 0, lambda t: pj.simulate(fit, 5, entry=t, censoring=5)),
    ]
    for words, refused, call in calls:
        with pytest.raises((pj.PmjointError, pj.PmjointWarning), match=words) as caught:
            call(refused)
        advised = float(re.search(rf"{words} (\d[\d.e+]*\d)", str(caught.value))[1])
        assert advised in (pytest.approx(first, rel=1e-5), pytest.approx(last, rel=1e-5))
        call(advised)
