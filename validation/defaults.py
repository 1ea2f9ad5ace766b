"""Are the default priors weak, and do the default settings converge, on ordinary data of any kind?

Each simulated cohort is fitted with the default priors, and with priors ten times as wide.
"""

import time
from contextlib import closing, nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pymc as pm

import pmjoint as pj
from pmjoint.model.builders import add_setup
from pmjoint.pilot.setup import piloted, prepare
from pmjoint.priors.blocks import Block, Scale
from pmjoint.sampling import attempts
from pmjoint.workflows.running import diagnostics, run_all, sample_quietly
from pmjoint.workflows.store import Store
from validation import cohorts
from validation.common import Settings, command, show

WIDER = 10
_WIDE_RETRY_CYCLES = 1e11
MOST_SHIFT = 0.25  # posterior SDs
UNIDENTIFIED = 0.5
"""A posterior SD, per true SD of the term, at which a ratio's 95% interval spans a factor of 7."""

FAMILIES = {
    "normal": pj.Normal(), "limited": pj.Normal(lower=cohorts.DETECTED), "student": pj.StudentT(),
    "binary": pj.Bernoulli(), "rare": pj.Bernoulli(), "poisson": pj.Poisson(),
    "overdispersed": pj.NegativeBinomial(), "gamma": pj.Gamma(), "beta": pj.Beta(),
    "ordinal": pj.Ordinal(),
}  # fmt: skip
ON_PBC = {
    "Intercept()": pj.Intercept(), "Linear()": pj.Linear(), "Polynomial(2)": pj.Polynomial(2),
    "Polynomial(3, random=1)": pj.Polynomial(3, random=1), "Polynomial(3)": pj.Polynomial(3),
    "Polynomial(5, random=1)": pj.Polynomial(5, random=1), "Spline(3)": pj.Spline(3),
    "Spline(6, random=1)": pj.Spline(6, random=1), "PenalizedSpline(8)": pj.PenalizedSpline(8),
    "PenalizedSpline(4, 2, population=True)": pj.PenalizedSpline(4, 2, population=True),
}  # fmt: skip


def spec_and_data(cohort: cohorts.Cohort) -> tuple[pj.JointSpec, pj.JointData]:
    """The true model, as a user would write it."""
    kind, unit = cohort.kind, cohorts.SCALES[cohort.kind.scale][1]
    knots = kind.clock(kind.knots)
    trajectory = {
        "level": pj.Linear(random=0), "line": pj.Linear(), "line by arm": pj.Linear(by="arm"),
        "quadratic": pj.Polynomial(2), "cubic": pj.Polynomial(3, random=1),
        "spline": pj.Spline(knots=knots, random=1), "broken": pj.PenalizedSpline(knots[1:-1]),
    }[kind.trajectory]  # fmt: skip
    association = {
        "value": pj.Value("y"), "slope": pj.Slope("y"), "shared": pj.SharedEffects("y"),
        "value and slope": [pj.Value("y"), pj.Slope("y")],
        "area": pj.Area("y", cohorts.WINDOW * unit), "lagged": pj.Value("y", lag=cohorts.LAG * unit),
    }[kind.association]  # fmt: skip
    baseline = {
        "exponential": pj.Exponential(), "weibull": pj.Weibull(), "gompertz": pj.Gompertz(),
        "piecewise": pj.Piecewise(cuts=kind.clock(kind.cuts)), "spline": pj.SplineHazard(),
    }[kind.baseline]  # fmt: skip
    data = pj.JointData(
        cohort.visits, cohort.subjects, id="id", time="time", event_time="exit", cause="cause",
        censored="censored", unknown="unknown", entry_time="entry" if kind.last_entry else None,
    )  # fmt: skip
    marker = pj.Marker("y", trajectory, "arm", FAMILIES[kind.family])
    hazards = [pj.Hazard(cause, baseline, "arm + score", association) for cause in data.causes]
    return pj.JointSpec([marker], hazards), data


def _wider(prior: pj.Prior | Scale) -> pj.Prior | Scale:
    if isinstance(prior, Scale):
        return replace(prior, prior=_wider(prior.prior))
    # An inverse gamma is the prior of an inverse variance.
    name, factor = {
        "Normal": ("sigma", WIDER), "HalfNormal": ("sigma", WIDER),
        "Gamma": ("beta", 1 / WIDER), "InverseGamma": ("beta", WIDER**-2),
    }[prior.distribution]  # fmt: skip
    return pj.Prior(prior.distribution, {**prior.parameters, name: prior.parameters[name] * factor})


def _widened(block: Block) -> Block:
    free = [replace(f, prior=_wider(f.prior), limit=WIDER * f.limit) for f in block.free]
    return replace(block, free=free)


class _UniformLKJ(pj.LKJ):
    """On the standard effects. On raw powers of age, even uniform correlations would be informative."""

    @property
    def concentration(self) -> float:
        return 1.0


def wide_model(spec: pj.JointSpec, data: pj.JointData) -> pm.Model:
    """Every prior's scale times ten, and a uniform prior on the effects' correlations."""
    setup = prepare(spec.replace(covariance=_UniformLKJ()), data)
    blocks = {name: _widened(block) for name, block in setup.blocks.items()}
    units, standard_units = WIDER * setup.structure.units, WIDER * setup.structure.standard_units
    structure = setup.structure._replace(units=units, standard_units=standard_units)
    with pm.Model() as model:
        setup = add_setup(piloted(setup.design, setup.cohort, blocks, structure, setup.pilot))
        pj.add_likelihood(setup, pj.add_parameters(setup))
    return model


def fit_one(number: int, priors: str) -> dict:
    cohort, started = cohorts.draw(number), time.process_time()
    build = pj.build_model if priors == "default" else wide_model
    seed = 2 * number + (priors == "wide")
    # A wide fit that is hard to sample is one that the data do not identify, and is not worth long.
    with (
        patch.object(attempts, "retry_allowance", lambda _: _WIDE_RETRY_CYCLES)
        if priors == "wide"
        else nullcontext()
    ):
        fit = sample_quietly(
            seed, build(*spec_and_data(cohort)), {"log_likelihood": False, "cores": 1}
        )
    table = pj.summary(fit).filter(regex=r"_coef\[|_association\[", axis=0)
    table = table[["mean", "sd", "lower", "upper", "ess_bulk"]].join(cohort.truth)
    assert set(cohort.truth.index) <= set(table.index)
    found = diagnostics(fit) | {name: fit.posterior.attrs[name] for name in ("runs", "effects")}
    found = {name: np.asarray(value).item() for name, value in found.items()}
    found |= {name: fit.posterior.attrs[name] for name in ("problems", "unbounded")}
    found["seconds"] = time.process_time() - started
    return {"fit": found, "estimates": table.reset_index().to_dict("list")}


def tables(finished: dict) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The fits, and each estimate under the default priors with its shift under the wide ones."""
    names = ["priors", "number"]
    fits = pd.DataFrame([result["fit"] for result in finished.values()], list(finished))
    fits.index = pd.MultiIndex.from_tuples(fits.index, names=names)
    both = pd.concat(
        {key: pd.DataFrame(r["estimates"]).set_index("parameter") for key, r in finished.items()},
        names=names,
    )
    default, wide = both.loc["default"].align(both.loc["wide"], "left")
    sd = np.minimum(default["sd"], wide["sd"])
    error = np.sqrt(default["sd"] ** 2 / default["ess_bulk"] + wide["sd"] ** 2 / wide["ess_bulk"])
    covered = default["value"].between(default["lower"], default["upper"])
    return fits, default.assign(
        shift=(default["mean"] - wide["mean"]).abs() / sd,
        error=error / sd,
        covered=covered.astype(float).where(default["value"].notna()),
        identified=~(wide["sd"] * default["spread"] > UNIDENTIFIED),
    )


def _row(fits: pd.DataFrame, estimates: pd.DataFrame) -> dict:
    identified = estimates[estimates["identified"]]
    return {
        "Data sets": len(fits),
        "Unconverged": int((~fits["converged"]).sum()),
        "Unbounded": int((fits["unbounded"] != "").sum()),
        "Coverage": estimates["covered"].mean(),
        "Largest shift": identified["shift"].max(),
        "Median CPU s": fits["seconds"].median(),
    }


def pbc_shift(trajectory: str) -> list[float]:
    """The association's mean and SD under the default priors and the wide ones, and the shift."""
    visits, subjects = pj.datasets.pbc()
    subjects["ended"] = subjects["status"] != "alive"
    data = pj.JointData(visits, subjects, id="id", time="year", event_time="years", event="ended")
    hazard = pj.Hazard("event", pj.Weibull(), "age", pj.Value("log_bili"))
    spec = pj.JointSpec([pj.Marker("log_bili", ON_PBC[trajectory])], [hazard])
    found = []
    for build in pj.build_model, wide_model:
        fit = sample_quietly(1, build(spec, data), {"log_likelihood": False, "cores": 1})
        draws = fit.posterior["event_association"]
        found += [float(draws.mean()), float(draws.std())]
    return [*found, abs(found[0] - found[2]) / found[3]]


def run(settings: Settings) -> None:
    if not settings.cases:
        jobs = {name: (name,) for name in ON_PBC}
        with closing(Store(settings.folder / "defaults-pbc.db")) as store:
            shifts = run_all(pbc_shift, jobs, settings.executor, False, store).finished
        columns = ["Default", "SD", "Wide", "SD", "Shift"]
        show("PBC", pd.DataFrame(shifts, columns).T.rename_axis("Trajectory"))
    numbers = list(map(int, settings.cases)) or range(settings.replicates)
    jobs = {
        (priors, number): (number, priors) for number in numbers for priors in ("default", "wide")
    }
    with closing(Store(settings.folder / "defaults.db")) as store:
        finished, failed = run_all(fit_one, jobs, settings.executor, False, store)
    fits, estimates = tables(finished)
    default = fits.loc["default"]
    kinds = pd.DataFrame([cohorts.kind_of(number) for number in default.index], default.index)
    rows = {"all": _row(default, estimates)}
    for name in cohorts.OPTIONS:
        for option, chosen in kinds.groupby(name).groups.items():
            rows[f"{name}: {option}"] = _row(default.loc[chosen], estimates.loc[chosen])
    show("Default priors", pd.DataFrame.from_dict(rows, "index").rename_axis("Kind"))

    moved = estimates["shift"] - 2 * estimates["error"] > MOST_SHIFT
    show("Shifts beyond Monte Carlo error", estimates.loc[moved, ["shift", "error", "identified"]])
    print(
        f"\n{len(fits)} fits in {fits['seconds'].sum():,.0f} CPU s, {len(failed)} failed; "
        f"{(~default['converged']).sum()} default and {(~fits.loc['wide', 'converged']).sum()} wide "
        f"ones missed a convergence check. {len(estimates)} estimates, {estimates['covered'].count()} "
        f"with a truth, {(~estimates['identified']).sum()} unidentified. "
        f"{(moved & estimates['identified']).sum()} identified ones moved."
    )


if __name__ == "__main__":
    command(run, __doc__, replicates=150, subjects=0)
