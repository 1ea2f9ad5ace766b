"""The bends are exact changes of variable, and take the skew out of what they are for."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from pmjoint.sampling.bend import Bend, profile, straighten


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.floats(-0.93, 0.93))
def test_the_jacobian_and_gradient_match_finite_differences(seed, strength):
    rng = np.random.default_rng(seed)
    rows = np.c_[rng.normal(size=(2, 4)), np.zeros(2)]
    bend = Bend.of_rates(rng.normal(size=5), rows).with_coordinate(4, rng.normal(), strength, 0.7)
    point, pull = rng.normal(size=(2, 5))
    _, slope, curve = bend.apply(point)
    jacobian = optimize.approx_fprime(point, lambda x: bend.apply(x)[0])
    assert np.linalg.det(jacobian) == pytest.approx(slope.prod(), rel=1e-4)

    def density(x):
        moved, slope, _ = bend.apply(x)
        return pull @ moved + np.log(slope).sum()

    expected = optimize.approx_fprime(point, density)
    np.testing.assert_allclose(bend.pull_back(pull, slope, curve), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [0.5, 2, 30])
def test_a_log_gamma_variable_becomes_nearly_normal(shape):
    """The second coordinate follows the first, so the profile has to follow it too."""

    def density(point):
        x, gap = point[0], point[1] - point[0]
        return shape * x - np.exp(x) - gap**2 / 2, np.array([shape - np.exp(x) + gap, -gap])

    root = np.array([[shape**-0.5, 0], [shape**-0.5, 1]])
    found = straighten(*profile(density, np.full(2, np.log(shape)), root, 0))
    bend = Bend.of_rates(np.zeros(1), np.empty((0, 1))).with_coordinate(0, *found.shape)
    z = np.linspace(-2.5, 2.5, 11)
    x = bend.apply((found.mean + found.sd * z)[:, None])[0][:, 0]
    np.testing.assert_allclose(stats.norm.ppf(stats.loggamma.cdf(x, shape)), z, atol=0.1)


@pytest.mark.parametrize("curve", [0.3, -1.0])
def test_the_profile_follows_a_curved_ridge_into_both_tails(curve):
    """Whatever the ridge, the first coordinate is standard normal, and so needs no bend."""

    def density(point):
        x, y = point
        gap, sharpness = y - curve * x**2, 4 * np.exp(x / 2)
        pull = sharpness * gap
        return -(x**2 + pull * gap) / 2, np.array([pull * (2 * curve * x - gap / 4) - x, -pull])

    values, log_density = profile(density, np.zeros(2), np.diag([1, 0.5]), 0)
    np.testing.assert_allclose(log_density, -(values**2) / 2, atol=0.01)
    assert straighten(values, log_density).shape[1] == pytest.approx(0, abs=0.02)


def test_a_profile_that_stops_short_is_not_taken_for_a_wall():
    values = np.linspace(-4.5, 1, 12)
    assert straighten(values, -(values**2) / 2) is None
