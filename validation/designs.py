"""Simulate each family and study design, with a fifth of causes unknown, and recover the truth.

python -m validation.designs [SUBJECTS [CASE ...]]
"""

import sys

import numpy as np
import pandas as pd

import pmjoint as pj

SPEC = pj.JointSpec(
    [pj.Marker("y", pj.Linear())],
    [pj.Hazard(cause, pj.Exponential(), "x", pj.SharedEffects("y")) for cause in "ab"],
)
TRUTH = {
    "y_coef": [0.3, 0.1], "effect_sd": [1.0, 0.2], "effect_corr": 0.3,
    "a_coef": 0.4, "a_association": [0.8, 2.0], "a_baseline": 0.08,
    "b_coef": -0.3, "b_association": [0.4, 1.0], "b_baseline": 0.05,
}  # fmt: skip
SIGMA = {"y_sigma": 0.5}
FAMILIES = {
    "detection-limit": (pj.Normal(lower=-0.3), SIGMA),
    "student": (pj.StudentT(), SIGMA | {"y_nu": 4}),
    "bernoulli": (pj.Bernoulli(), {}),
    "binomial": (pj.Bernoulli(trials=8), {}),
    "poisson": (pj.Poisson(), {}),
    "negative-binomial": (pj.NegativeBinomial(), {"y_shape": 3}),
    "gamma": (pj.Gamma(), {"y_shape": 4}),
    "beta": (pj.Beta(), {"y_precision": 20}),
    "ordinal": (pj.Ordinal([1, 2, 3, 4]), {"y_gaps": [1.0, 1.5]}),
}


def cases(n: int, rng: np.random.Generator) -> dict[str, tuple]:
    """The spec, the changes to the truth, and the arguments of ``simulate``."""
    ids, switch = np.arange(n) + 1, rng.uniform(0.1, 7.9, n)
    periods = pd.DataFrame({
        "id": np.repeat(ids, 2), "start": np.c_[0 * switch, switch].ravel(),
        "stop": np.c_[switch, 8 + 0 * switch].ravel(), "on": [0, 1] * n,
    })  # fmt: skip
    doses = pd.DataFrame(
        {"id": np.repeat(ids, 8), "time": np.tile(range(8), n), "dose": rng.normal(size=8 * n)}
    )
    dosed = SPEC.with_marker("y", covariates="dose").with_hazard("a", association=pj.Value("y"))
    entry = rng.uniform(0, 5, n) * (ids > 1)
    second = pj.Marker("z", pj.Intercept(), family=pj.Bernoulli())
    return {
        name: (SPEC.with_marker("y", family=f), extras, {})
        for name, (f, extras) in FAMILIES.items()
    } | {
        "two-markers": (
            SPEC.replace(markers=[*SPEC.markers, second]).with_hazard(
                "b", association=pj.SharedEffects("z")
            ),
            SIGMA | {"z_coef": -0.5, "effect_sd": [1, 0.2, 1.5], "b_association": 0.5},
            {},
        ),
        "marker-covariate": (
            dosed,
            SIGMA | {"y_coef": [0.3, 0.1, 0.6], "a_association": 0.7},
            {"visits": doses},
        ),
        "periods": (SPEC.with_hazard("a", covariates="on"), SIGMA, {"periods": periods}),
        "strata": (SPEC.with_hazard("a", strata="site"), SIGMA | {"a_baseline": [0.04, 0.15]}, {}),
        "common": (
            SPEC.replace(common=["x", "association"]),
            SIGMA | {"b_coef": 0.4, "b_association": [0.8, 2.0]},
            {},
        ),
        "subset": (
            SPEC.replace(hazards=[*SPEC.hazards, pj.Hazard("c", pj.Exponential())]),
            SIGMA | {"c_baseline": 0.05},
            {"masking": {"a": 0.4, "b": 0.4}, "unknown": {"a or b": ["a", "b"]}},
        ),
        "delayed-entry": (SPEC, SIGMA, {"entry": entry, "visits": entry[:, None] + np.arange(8)}),
        "masking": (
            SPEC.replace(masking={"a": 6}),
            SIGMA | {"masking_odds": [1.5, 0.25]},
            {"masking": {"a": 0.6, "b": 0.2}},
        ),
    }


def report(name: str, spec: pj.JointSpec, data: pj.JointData, truth: dict) -> None:
    fit = pj.sample(
        pj.build_model(spec, data), random_seed=1, progressbar=False, log_likelihood=False
    )
    table, errors = pj.summary(fit, baseline_at="zero"), []
    for variable, values in truth.items():
        rows = table[table.index.str.partition("[").get_level_values(0) == variable]
        values = values[np.tril_indices(len(values))] if variable == "effect_chol" else values
        errors += [(rows["mean"] - values) / rows["sd"]] if len(rows) else []
    z, attrs = pd.concat(errors), fit.posterior.attrs
    print(
        f"{name:<34} {(z.abs() < 1.96).sum()} of {len(z)} within 1.96 SD; worst {z.abs().max():.1f} "
        f"({z.abs().idxmax()}); R-hat {attrs['max_r_hat']:.3f}, {attrs['divergences']} divergences, "
        f"{attrs['effects']}, {attrs['runs']} runs in {attrs['sampling_time']:.0f} s",
        flush=True,
    )


def main(n: int, names: list[str]) -> None:
    rng = np.random.default_rng(1)
    subjects = pd.DataFrame({"x": rng.normal(size=n), "site": rng.choice(["east", "west"], n)})
    for seed, (name, (spec, changes, arguments)) in enumerate(cases(n, rng).items()):
        if names and name not in names:
            continue
        arguments = {"visits": range(8), "censoring": 8, "masking": 0.2} | arguments
        drawn = pj.simulate(spec, subjects, TRUTH | changes, random_seed=seed, **arguments)
        report(name, spec, drawn.data, drawn.parameters)
        if name == "delayed-entry":
            report(
                "  hazard from entry",
                spec.replace(entry="from_entry"),
                drawn.data,
                drawn.parameters,
            )
            ignored = pj.JointData(
                drawn.visits, drawn.subjects, id="id", time="time", event_time="event_time",
                cause="cause", censored="censored", unknown="unknown",
            )  # fmt: skip
            report("  ignoring entry", spec, ignored, drawn.parameters)
        if name == "masking":
            report("  ignoring its dependence", SPEC, drawn.data, drawn.parameters)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000, sys.argv[2:])
