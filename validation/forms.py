"""Simulated checks that comparing forms finds the true one.

python -m validation.forms [SUBJECTS]
"""

import sys

import arviz as az
import numpy as np

import pmjoint as pj

LINKS = {
    "value": (pj.Value("y"), 0.8),
    "slope": (pj.Slope("y"), 2.5),
    "shared": (pj.SharedEffects("y"), [0.8, -2.0]),
}


def fit(trajectory: pj.Trajectory, link: object, data: pj.JointData, seed: int) -> object:
    return pj.sample(
        pj.build_model(spec(trajectory, link), data), random_seed=seed, progressbar=False
    )


def spec(trajectory: pj.Trajectory, link: object) -> pj.JointSpec:
    return pj.JointSpec(
        [pj.Marker("y", trajectory)], [pj.Hazard("event", pj.Gompertz(), association=link)]
    )


def associations(n: int) -> None:
    for seed, (name, (link, alpha)) in enumerate(LINKS.items()):
        truth = {
            "y_coef": [0.0, 0.2], "y_sigma": 0.4, "effect_sd": [1.0, 0.3], "effect_corr": 0.2,
            "event_association": alpha, "event_baseline": [0.05, 0.0],
        }  # fmt: skip
        data = pj.simulate(
            spec(pj.Linear(), link), n, truth, visits=range(10), censoring=10, random_seed=seed
        ).data
        fits = {other: fit(pj.Linear(), tried, data, seed) for other, (tried, _) in LINKS.items()}
        print(f"\nTrue association: {name}")
        print(az.compare(fits)[["rank", "elpd_diff", "dse"]], flush=True)


def wiggly_curves(n: int) -> None:
    """The truth is a natural cubic spline, which the fitted form cannot match exactly."""
    shape, times = pj.Spline(knots=np.linspace(0, 10, 6)), np.arange(0, 10, 0.5)
    truth = {
        "y_coef": [0, 0.1, 0, 0, 0, 0], "y_sigma": 0.3, "effect_sd": [1, 0.1, 0.7, 0.7, 0.7, 0.7],
        "event_association": 0.7, "event_baseline": [0.04, 0.0],
    }  # fmt: skip
    simulated = pj.simulate(
        spec(shape, pj.Value("y")), n, truth, visits=times, censoring=10, random_seed=1
    )
    curves = (simulated.effects + truth["y_coef"]).to_numpy() @ np.c_[
        times**0, shape.basis(times)
    ].T
    followed = times <= simulated.data.exit[:, None]
    fits = {}
    for name, trajectory in ("penalised", pj.PenalizedSpline(8)), ("linear", pj.Linear()):
        fits[name] = pj.add_log_likelihood(
            fit(trajectory, pj.Value("y"), simulated.data, 1), "joint"
        )
        error = (
            pj.fitted_marker(fits[name], times, random_seed=1).mean(["chain", "draw"]).to_numpy()
            - curves
        )
        alpha, attrs = (
            pj.summary(fits[name]).loc["event_association[value(y)]"],
            fits[name].posterior.attrs,
        )
        print(
            f"\n{name}: curves' RMS error {np.sqrt((error[followed] ** 2).mean()):.3f}; "
            f"α {alpha['mean']:.3f} ({alpha['lower']:.3f} to {alpha['upper']:.3f}), truth 0.7; "
            f"R-hat {attrs['max_r_hat']:.3f}, "
            f"ESS {attrs['min_ess_bulk']:.0f}, {attrs['divergences']} divergences"
        )
    print(pj.compare(fits, score="joint")[["rank", "elpd_diff", "dse"]].round(1))


if __name__ == "__main__":
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 500
    associations(size)
    wiggly_curves(size)
