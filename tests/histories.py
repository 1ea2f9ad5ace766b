"""Cohorts with several episodes a subject, which no table of a user's can yet describe.

Cause ``a`` recurs in either state, ``b`` makes a subject ill, and ``c`` ends the illness.
"""

from dataclasses import replace

import numpy as np

from pmjoint.design.episodes import START, Episodes
from pmjoint.design.learning import learn
from tests.study import CAUSES

WELL, ILL = START, 1
LEAVES = [(WELL, ILL), (WELL,), (ILL,)]
# Each subject's (state, start, stop, possible causes).
HISTORIES = [
    [(WELL, 0, 1.0, "a"), (WELL, 1.0, 1.7, "a"), (WELL, 1.7, 5, "")],  # one on a cut and a visit
    [(WELL, 0, 0.6, "b"), (ILL, 0.6, 1.4, "a"), (ILL, 1.4, 2.5, "ac")],
    [(WELL, 0, 0.8, ""), (WELL, 2.0, 3.1, "ab")],  # a gap
    [(WELL, 0.4, 0.9, "a"), (WELL, 1.2, 1.5, "b"), (ILL, 1.6, 1.8, "c"), (WELL, 1.8, 1.9, "a")],
    [(ILL, 0.3, 2.0, "c"), (WELL, 2.0, 4.2, "b")],  # ill at entry
    [(WELL, 0, 1.4, "b")],
    [(ILL, 0, 3.3, "")],
]
UNKNOWN_EARLIER = [
    [(WELL, 0, 1.0, "ab"), (WELL, 1.2, 1.7, "ab"), (WELL, 1.7, 5, "a")],
    *HISTORIES[1:],
]


def episodes_of(histories):
    rows = [
        (subject, state, float(start), float(stop), [cause in possible for cause in CAUSES])
        for subject, history in enumerate(histories)
        for state, start, stop, possible in history
    ]
    return Episodes(*map(np.array, zip(*rows, strict=True)))


def with_histories(spec, data, histories):
    """The design, and a cohort of the first subjects of ``data`` with those histories."""
    design, cohort = learn(spec, data)
    design.hazards[:] = [
        replace(h, leaves=states) for h, states in zip(design.hazards, LEAVES, strict=True)
    ]
    some = cohort.take(np.arange(len(histories)))
    return design, replace(some, episodes=episodes_of(histories))


def random_histories(rng, n):
    histories = []
    for _ in range(n):
        history, time = [], rng.choice([0, rng.uniform(0, 0.5)])
        for _ in range(rng.integers(1, 6)):
            state, stop = rng.choice([WELL, ILL]), time + rng.uniform(0.1, 0.6)
            history.append(
                (state, time, stop, rng.choice(["", "a", "b" if state == WELL else "c"]))
            )
            time = stop + rng.choice([0, 0.3])
        histories.append(history)
    return histories


def cut_at_random(rng, histories):
    """The same histories, with each episode in up to three parts."""
    result = []
    for history in histories:
        parts = []
        for state, start, stop, possible in history:
            for cut in np.sort(rng.uniform(start, stop, rng.integers(3))):
                parts.append((state, start, cut, ""))
                start = cut
            parts.append((state, start, stop, possible))
        result.append(parts)
    return result
