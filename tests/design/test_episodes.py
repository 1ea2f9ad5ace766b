"""What a cohort, its record and the default priors make of several episodes a subject."""

from dataclasses import replace

import numpy as np
import pytest

import pmjoint as pj
from pmjoint.design.at_risk import baseline_warnings
from pmjoint.design.learning import learn
from pmjoint.design.record import cohort_arrays, read_cohort
from pmjoint.priors.baselines import baseline_block
from pmjoint.priors.extras import masking_block
from pmjoint.priors.hazards import hazard_block
from pmjoint.priors.spreads import at_risk, event_times
from tests.histories import (
    HISTORIES,
    ILL,
    UNKNOWN_EARLIER,
    WELL,
    cut_at_random,
    episodes_of,
    random_histories,
    with_histories,
)
from tests.study import spec_of, study


def built(histories=HISTORIES, spec=None):
    return with_histories(spec or spec_of(), study().data(), histories)


def test_a_subjects_views_are_the_ends_of_their_follow_up():
    cohort = built()[1]
    assert cohort.entry.tolist() == [0, 0, 0, 0.4, 0.3, 0, 0]
    assert cohort.exit.tolist() == [5, 2.5, 3.1, 1.9, 4.2, 1.4, 3.3]
    assert cohort.possible[:3].tolist() == [[0, 0, 0], [1, 0, 1], [1, 1, 0]]
    later = cohort.with_entry(cohort.entry + 0.1)
    assert later.episodes.start[:4].tolist() == [0.1, 1.0, 1.7, 0.1]
    censored = cohort.with_possible(cohort.possible & False)
    assert censored.episodes.possible.sum(axis=0).tolist() == [4, 2, 2]


def test_taking_subjects_takes_all_their_episodes():
    taken = built()[1].take(np.array([1, 3, 6]))
    np.testing.assert_equal(taken.episodes, episodes_of([HISTORIES[i] for i in (1, 3, 6)]))


@pytest.mark.parametrize("histories", [HISTORIES, HISTORIES[5:], HISTORIES[5:6]])
def test_the_record_keeps_the_episodes(histories):
    design, cohort = built(histories)
    reread = read_cohort(design, cohort.ids, cohort_arrays(cohort))
    np.testing.assert_equal(reread.episodes, cohort.episodes)


def test_a_cause_has_its_own_risk_sets_and_event_times():
    design, cohort = built()
    found = [at_risk(hazard, cohort, 1.7).tolist() for hazard in design.hazards]
    assert found == [[0, 1, 3, 4, 6], [0], [1, 3, 4, 6]]
    assert set(event_times(2, cohort)) == {1.8, 2.0}


def test_default_priors_count_every_event_and_only_the_time_at_risk():
    design, cohort = built(UNKNOWN_EARLIER, spec_of(masking={"a": 2.0}))
    level = baseline_block(design, 1, cohort).free[0]
    assert np.exp(level.start) == pytest.approx(5.5 / (4.8 + 0.6 + 1.9 + 0.9 + 2.2 + 1.4))
    assert np.exp(masking_block(design, cohort).free[0].start) == pytest.approx(4 / 10)


def test_a_piece_in_which_nobody_is_in_the_causes_states_is_empty():
    spec = spec_of().with_hazard("b", baseline=pj.Piecewise(cuts=(1.0, 2.5)), covariates="")
    history = [(WELL, 0, 1.0, "b"), (ILL, 1.0, 2.0, "c"), (WELL, 2.5, 4.0, "b")]
    design, cohort = built([history], spec)
    (warning,) = baseline_warnings(design.hazards[1], cohort)
    assert f"in the piece {design.hazards[1].baseline_labels[1]!r} of" in warning
    assert not list(baseline_warnings(design.hazards[0], cohort))


@pytest.mark.parametrize("seed", range(3))
def test_cutting_an_episode_changes_no_default_prior(seed):
    rng = np.random.default_rng(seed)
    histories = random_histories(rng, 60)
    design, cohort = built(histories, spec_of(baseline=pj.Weibull(), strata="site"))
    cut = replace(cohort, episodes=episodes_of(cut_at_random(rng, histories)))

    def numbers(cohort):
        blocks = [baseline_block(design, k, cohort) for k in range(3)]
        blocks += [hazard_block(design, k, cohort, np.ones(1)) for k in range(2)]
        return [
            x for block in blocks for free in block.free for x in free.prior.parameters.values()
        ]

    np.testing.assert_allclose(numbers(cut), numbers(cohort), 1e-12)


def test_competing_risks_are_one_episode_a_subject():
    data = study(delayed=True).data()
    episodes = learn(spec_of(), data)[1].episodes
    assert episodes.is_unbroken((WELL,))
    np.testing.assert_equal((episodes.start, episodes.stop), (data.entry, data.exit))
