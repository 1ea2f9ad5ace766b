"""Models that would give a wrong answer, or none, are refused or reported before any sampling."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pmjoint as pj
from pmjoint.model.graphs import PYTHON
from pmjoint.pilot.setup import prepare
from pmjoint.sampling.factor import to_lower
from tests.cases import SHARED
from tests.graphs import differences
from tests.model.test_default_priors import data_of, spec_of, tables


@pytest.mark.parametrize(
    ("trajectory", "last_visit"), [(pj.Intercept(), 0), (pj.Linear(), 1), (pj.Polynomial(2), 2)]
)
def test_as_many_effects_as_visits_cannot_be_told_from_error(trajectory, last_visit):
    visits, subjects = tables(slope_sd=0.2)
    data, spec = data_of(visits[visits["t"] <= last_visit], subjects), spec_of(trajectory)
    with pytest.warns(pj.DataWarning, match=r"cannot tell the random effects of 'y'.*random="):
        prepare(spec, data)
    # Any warning would be an error here.
    known = {"sigma": pj.Prior("LogNormal", mu=np.log(0.4), sigma=0.05)}
    prepare(spec.with_marker("y", priors=known), data)
    prepare(spec, data_of(visits[visits["t"] <= last_visit + 1], subjects))


def test_two_visits_at_varied_times_can():
    visits, subjects = tables(slope_sd=0.2)
    two = visits.sample(frac=1, random_state=0).groupby("id").head(2)
    setup = prepare(spec_of(pj.Linear()), data_of(two, subjects))
    assert np.exp(setup.pilot.parameters[setup.design.slices["y_sigma"]]) == pytest.approx(
        0.4, abs=0.08
    )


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
