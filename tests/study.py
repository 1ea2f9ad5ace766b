"""A small made-up study with every awkward kind of subject, drawn without pmjoint."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

import pmjoint as pj

CAUSES = ("a", "b", "c")
POSSIBLE = {"none": (), "any": CAUSES, "a or b": ("a", "b")} | {c: (c,) for c in CAUSES}
CUTS = (1.0, 2.5)
# The first subjects: (cause, exit, visit times).
AWKWARD = [
    ("none", 5.0, [0, 1, 2.2, 4]),
    ("a", CUTS[1], [0, 0.5, 2]),  # an event on a cut
    ("any", 3.1, [0.3, 1.7]),
    ("a or b", 1.9, [0, 1.9]),  # a visit at exit
    ("b", 4.2, [0.4]),
    ("c", 1.4, []),
    ("none", 3.3, []),
]


class Study(NamedTuple):
    visits: pd.DataFrame
    subjects: pd.DataFrame

    def data(self, **changes):
        arguments = {"id": "id", "time": "time", "event_time": "exit", "cause": "cause"}
        arguments |= {"censored": "none", "unknown": {"any": list(CAUSES), "a or b": ["a", "b"]}}
        arguments |= {"entry_time": "entry"} if self.subjects["entry"].any() else {}
        return pj.JointData(self.visits, self.subjects, **arguments | changes)


@cache
def study(shape=1.0, delayed=False, n=60):
    """Markers ``y`` and ``w`` and three causes, whose times are Weibull with that shape."""
    rng = np.random.default_rng(0)
    level, slope, other = rng.normal(size=(3, n))
    exit = np.clip(3 * rng.weibull(shape, n) * np.exp(-0.5 * level / shape), 0.002, 5)
    cause = np.where(exit < 5, np.resize(CAUSES, n), "none").astype(object)
    cause[: len(AWKWARD)], exit[: len(AWKWARD)], planned = zip(*AWKWARD, strict=True)
    times = [*planned, *(np.r_[0, np.sort(rng.uniform(0, t, 4))] for t in exit[len(AWKWARD) :])]
    subjects = pd.DataFrame({
        "id": 10 + np.arange(n), "exit": exit, "cause": cause,
        "entry": delayed * exit * rng.uniform(0.05, 0.6, n),
        "age": rng.normal(60, 8, n), "dose": np.arange(n) % 2.0,
        "site": np.where(np.arange(n) % 4 < 2, "south", "north"),
    })  # fmt: skip
    who, t = np.repeat(np.arange(n), list(map(len, times))), np.concatenate(times)
    y = 10 + level[who] + (0.3 + 0.25 * slope[who]) * t + 0.02 * subjects["age"].to_numpy()[who]
    w = -3 + 0.5 * (other + 0.5 * level)[who] + rng.normal(0, 0.3, len(t))
    visits = pd.DataFrame({"id": 10 + who, "time": t, "y": rng.normal(y, 0.4), "w": w})
    visits.loc[2::5, "w"] = np.nan
    return Study(visits, subjects)


def spec_of(trajectory=None, baseline=None, association=None, *, markers=(), strata=None, **rest):
    """Cause ``a`` has the parts under test, and the other two are plain."""
    marker = pj.Marker("y", trajectory or pj.Linear(), "age")
    association = pj.Value("y") if association is None else association
    baseline = baseline or pj.Piecewise(cuts=CUTS)
    hazards = [
        pj.Hazard("a", baseline, "age + dose", association, strata),
        pj.Hazard("b", pj.Exponential(), "dose", pj.Value("y")),
        pj.Hazard("c", pj.Exponential()),
    ]
    return pj.JointSpec([marker, *markers], hazards, **rest)
