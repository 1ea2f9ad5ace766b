"""An example of every component, and three that a user might write."""

import numpy as np

import pmjoint as pj
from tests.study import CUTS


class Plateau(pj.Trajectory):
    time_scale: float = 1.5

    def basis(self, time):
        return 1 - np.exp(-time[:, None] / self.time_scale)

    def derivative(self, time):
        return np.exp(-time[:, None] / self.time_scale) / self.time_scale


class EarlyRisk(pj.Baseline):
    until: float = 1.3

    def basis(self, time):
        return np.column_stack([np.ones(len(time)), np.maximum(1 - time / self.until, 0)])

    def breaks(self):
        return (self.until,)


class Change(pj.Association):
    def features(self, curve, time):
        return curve.value(time) - curve.value(0 * time)


TRAJECTORIES = [
    pj.Intercept(),
    pj.Linear(by="dose"),
    pj.Polynomial(3, random=[1]),
    pj.Spline(3, random=1),
    pj.PenalizedSpline(2),
    pj.PenalizedSpline([1.2, 3], degree=2, variance="per_knot", population=True, by="dose"),
    Plateau(),
]
BASELINES = [
    pj.Exponential(),
    pj.Weibull(),
    pj.Gompertz(),
    pj.Piecewise(cuts=CUTS),
    pj.Piecewise(4, smooth=True),
    pj.SplineHazard(6),
    EarlyRisk(),
]
ASSOCIATIONS = [
    pj.SharedEffects("y"),
    pj.Value("y", lag=0.7),
    pj.Slope("y", lag=0.2),
    pj.Area("y", average=True, by="dose"),
    pj.Area("y", window=1.1, lag=0.3),
    pj.Value("y", varying=4, by="dose"),
    Change("y"),
]
COVARIANCES = [pj.LKJ(1.5), pj.Diagonal(), pj.Cholesky(), pj.InverseWishart(by_marker=True)]
