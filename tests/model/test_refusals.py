"""Models that would give a wrong answer, or none, are refused before any sampling."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pmjoint as pj
from pmjoint.build.factor import to_lower
from pmjoint.build.pool import PYTHON
from tests.cases import SHARED
from tests.graphs import differences
from tests.model.test_default_priors import data_of, spec_of, tables


def test_one_visit_each_cannot_tell_a_level_from_error():
    visits, subjects = tables()
    data = data_of(visits[visits["t"] == 0], subjects)
    spec = spec_of(pj.Intercept()).with_hazard("event", association=())
    with pytest.raises(pj.DataError, match=r"cannot determine y_sigma.*too few visits"):
        pj.build_model(spec, data)
    known = {"sigma": pj.Prior("LogNormal", mu=np.log(0.4), sigma=0.05)}
    assert "y_sigma" in pj.build_model(spec.with_marker("y", priors=known), data).named_vars


@pytest.mark.parametrize("trajectory", [pj.Intercept(), pj.Linear()], ids=repr)
def test_a_dose_that_often_repeats_has_no_student_scale(trajectory):
    visits, subjects = tables()
    rng = np.random.default_rng(0)
    start = rng.choice([10.0, 20, 40], len(subjects))[visits["id"]]
    dose = start + 5 * (rng.random(len(visits)) < 0.15) * rng.choice([-1, 1], len(visits))
    with pytest.raises(pj.DataError, match="values repeat exactly"):
        pj.build_model(
            spec_of(trajectory, family=pj.StudentT()), data_of(visits.assign(y=dose), subjects)
        )


def test_the_data_cannot_be_swapped_behind_the_likelihoods_back(pbc):
    model = pj.build_model(SHARED, pbc)
    for name in "pmjoint_visits_0", "pmjoint_follow_up", "pmjoint_covariates":
        with pytest.raises(TypeError, match=name):
            pm.set_data({name: 2 * model[name].data}, model)


@pytest.mark.parametrize("name", ["death_coef", "effect_sd"])
def test_a_parameter_that_was_cut_loose_gives_no_density(pbc, name):
    model = pm.do(pj.build_model(SHARED, pbc), {name: np.ones(2)})
    with pytest.raises(pj.FitError, match=r"pm\.do.*narrow prior"):
        model.logp()


def test_the_lower_factor_and_its_gradient():
    rng = np.random.default_rng(0)
    root, weights, matrix = rng.normal(size=(4, 4)), rng.normal(size=(4, 4)), pt.matrix()
    np.testing.assert_allclose(
        to_lower(matrix).eval({matrix: root}, mode=PYTHON), np.linalg.cholesky(root @ root.T)
    )

    def total(entries):
        return (np.linalg.cholesky(entries.reshape(4, 4) @ entries.reshape(4, 4).T) * weights).sum()

    gradient = pt.grad((to_lower(matrix) * weights).sum(), matrix).eval({matrix: root}, mode=PYTHON)
    np.testing.assert_allclose(gradient.ravel(), differences(total, root.ravel()), atol=1e-6)
