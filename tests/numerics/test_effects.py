"""The Metropolis sampler draws from p(effects | visits, outcome, parameters)."""

import numpy as np
import pytest
from scipy import special

import pmjoint as pj
from pmjoint.design.learning import learn
from pmjoint.design.variables import move_baselines, named_variables
from pmjoint.integration.effects import EffectSampler, common_noise, personal_noise
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.units import whole
from pmjoint.simulation.truth import given_parameters
from tests.numerics.test_scores import SHARED, TRUTH
from tests.oracle import Oracle
from tests.study import AWKWARD, spec_of, study

COPIES = 4_000
CASES = {
    "value": (pj.Value("y"), TRUTH),
    "strong value": (pj.Value("y"), TRUTH | {"a_association": [2.5], "a_baseline": [1e-14] * 3}),
    "strong shared": (pj.SharedEffects("y"), SHARED | {"a_association": [2.5, 8.0]}),
}


@pytest.mark.parametrize("case", CASES)
def test_draws_match_quadrature(case):
    link, values = CASES[case]
    design, cohort = learn(spec_of(association=link), study().data())
    vector = move_baselines(design, given_parameters(design, values), 1)
    # Copies of each subject are independent chains, so standard errors are exact.
    units = whole(design, cohort).take(np.repeat(np.arange(len(AWKWARD)), COPIES))
    sampler = EffectSampler(Likelihood(design, cohort, units), (6, 6, 6), vector)
    noise = common_noise(np.random.default_rng(1), units.count, 2)
    draw = next(sampler.draws(vector[None], noise))
    truth = Oracle(design.spec, study(), named_variables(design, vector))

    def moments(b, score):
        return np.column_stack([b, b**2, b.prod(axis=1), score])

    drawn = moments(draw.effects, draw.score).reshape(len(AWKWARD), COPIES, -1)
    for i, sample in enumerate(drawn):
        b, _ = truth.grid(i, size=61)
        weights, exact = special.softmax(truth.complete(i, b)), moments(b, truth.conditional(i, b))
        mean = weights @ exact
        error = np.sqrt(weights @ (exact - mean) ** 2 / COPIES)
        assert np.abs((sample.mean(axis=0) - mean) / error).max() < 4, AWKWARD[i]


def test_a_subjects_noise_does_not_depend_on_the_others():
    alone, together = (list(personal_noise(3, np.array(ids), 5, 2)) for ids in ([7], [2, 7]))
    np.testing.assert_array_equal(np.array(alone)[:, 0], np.array(together)[:, 1])
