"""The data and models that the benchmarks time. All but PBC are simulated."""

import numpy as np
import pandas as pd

import pmjoint as pj


def current_value_spec(marker: str, causes: tuple[str, ...], covariates: str) -> pj.JointSpec:
    hazards = [
        pj.Hazard(cause, pj.SplineHazard(), covariates, pj.Value(marker)) for cause in causes
    ]
    return pj.JointSpec([pj.Marker(marker, pj.Linear())], hazards)


def pbc(competing: bool) -> tuple[pj.JointSpec, pj.JointData]:
    visits, subjects = pj.datasets.pbc()
    if not competing:
        subjects["status"] = np.where(subjects["status"] == "alive", "alive", "event")
    data = pj.JointData(
        visits, subjects, id="id", time="year", event_time="years", cause="status", censored="alive"
    )
    return current_value_spec("log_bili", data.causes, "drug + age"), data


def current_value(
    n: int, seed: int, trajectory: pj.Trajectory | None = None
) -> tuple[pj.JointSpec, pj.JointData]:
    """A cohort like PBC's, with two causes and about six visits each."""
    rng = np.random.default_rng(seed)
    subjects = pd.DataFrame({"drug": rng.binomial(1, 0.5, n), "age": rng.normal(50, 10, n)})
    spec = current_value_spec("y", ("first", "second"), "drug + age")
    truth = spec.replace(hazards=[h.replace(baseline=pj.Gompertz()) for h in spec.hazards])
    parameters = {
        "y_coef": [0.5, 0.18], "y_sigma": 0.35, "effect_sd": [1.0, 0.18], "effect_corr": 0.4,
        "first_coef": [-0.3, -0.03], "first_association": 1.0, "first_baseline": [0.02, 0.05],
        "second_coef": [0.0, 0.05], "second_association": 1.3, "second_baseline": [0.001, 0.02],
    }  # fmt: skip
    visits = np.arange(14) + rng.uniform(-0.2, 0.2, (n, 14)) * (np.arange(14) > 0)
    simulated = pj.simulate(
        truth, subjects, parameters, visits=visits, censoring=rng.uniform(3, 14, n), random_seed=rng
    )
    return spec.with_marker("y", trajectory=trajectory or pj.Linear()), simulated.data


def pbc_two_markers() -> tuple[pj.JointSpec, pj.JointData]:
    spec, data = pbc(competing=False)
    markers = [*spec.markers, pj.Marker("hepatomegaly", pj.Linear(), family=pj.Bernoulli())]
    links = [pj.Value(marker.name) for marker in markers]
    return spec.replace(markers=markers).with_hazard("event", association=links), data


def mixed_markers(n: int, seed: int) -> tuple[pj.JointSpec, pj.JointData]:
    """A normal marker with a random slope, and a binary and a count marker with random levels."""
    rng = np.random.default_rng(seed)
    subjects = pd.DataFrame({"drug": rng.binomial(1, 0.5, n), "age": rng.normal(50, 10, n)})
    markers = [
        pj.Marker("y", pj.Linear()),
        pj.Marker("sign", pj.Linear(random=0), family=pj.Bernoulli()),
        pj.Marker("count", pj.Linear(random=0), family=pj.Poisson()),
    ]
    links = [pj.Value(marker.name) for marker in markers]
    truth, spec = (
        pj.JointSpec(
            markers, [pj.Hazard(c, baseline, "drug + age", links) for c in ("first", "second")]
        )
        for baseline in (pj.Gompertz(), pj.SplineHazard())
    )
    parameters = {
        "y_coef": [0.5, 0.18], "y_sigma": 0.35, "sign_coef": [-0.3, 0.1], "count_coef": [0.7, 0.03],
        "effect_sd": [1.0, 0.18, 1.5, 0.6], "effect_corr": 0.3,
        "first_coef": [-0.3, -0.03], "first_association": [0.8, 0.2, 0.0],
        "second_coef": [0.0, 0.05], "second_association": [1.0, 0.1, 0.4],
        "first_baseline": [0.02, 0.05], "second_baseline": [0.001, 0.02],
    }  # fmt: skip
    visits = np.arange(14) + rng.uniform(-0.2, 0.2, (n, 14)) * (np.arange(14) > 0)
    censoring = rng.uniform(3, 14, n)
    return spec, pj.simulate(
        truth, subjects, parameters, visits=visits, censoring=censoring, random_seed=rng
    ).data


def six_markers(n: int, seed: int) -> tuple[pj.JointSpec, pj.JointData]:
    """Six correlated normal markers with random lines, whose current values are in one hazard."""
    rng, names = np.random.default_rng(seed), [f"y{j}" for j in range(1, 7)]
    subjects = pd.DataFrame({"drug": rng.binomial(1, 0.5, n), "age": rng.normal(50, 10, n)})
    markers, links = [pj.Marker(name, pj.Linear()) for name in names], list(map(pj.Value, names))
    truth, spec = (
        pj.JointSpec(markers, [pj.Hazard("event", baseline, "drug + age", links)])
        for baseline in (pj.Gompertz(), pj.SplineHazard())
    )
    parameters = {f"{name}_coef": [0.0, 0.05] for name in names}
    parameters |= {f"{name}_sigma": 0.4 for name in names}
    parameters |= {
        "effect_sd": [1.0, 0.1] * 6, "effect_corr": 0.2, "event_coef": [-0.3, 0.03],
        "event_association": [0.5, -0.3, 0.2, 0.0, 0.1, 0.3], "event_baseline": [0.003, 0.05],
    }  # fmt: skip
    visits = np.arange(8) + rng.uniform(-0.2, 0.2, (n, 8)) * (np.arange(8) > 0)
    censoring = rng.uniform(2, 10, n)
    return spec, pj.simulate(
        truth, subjects, parameters, visits=visits, censoring=censoring, random_seed=rng
    ).data


WORKLOADS = {
    "six-4000": lambda seed: six_markers(4_000, seed),
    "six-80000": lambda seed: six_markers(80_000, seed),
    "pbc-markers": lambda seed: pbc_two_markers(),
    "mixed-5000": lambda seed: mixed_markers(5_000, seed),
    "paper": lambda seed: (pj.datasets.sheikh_spec(), pj.datasets.sheikh(random_seed=seed).data),
    "paper-known": lambda seed: (
        pj.datasets.sheikh_spec(),
        pj.datasets.sheikh(masking=0, random_seed=seed).data,
    ),
    "select": lambda seed: (
        pj.datasets.select_spec(),
        pj.datasets.select_like(masking=0, random_seed=seed).data,
    ),
    "pbc-one": lambda seed: pbc(competing=False),
    "pbc-two": lambda seed: pbc(competing=True),
    "value-5000": lambda seed: current_value(5_000, seed),
    "select-60000": lambda seed: (
        pj.datasets.select_spec(),
        pj.datasets.select_like(60_000, masking=0, random_seed=seed).data,
    ),
    "select-tenfold": lambda seed: (
        pj.datasets.select_spec(),
        pj.datasets.select_like(228_000, masking=0, random_seed=seed).data,
    ),
    "penalised-2000": lambda seed: current_value(2_000, seed, pj.PenalizedSpline(8)),
}
