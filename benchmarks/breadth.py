"""The default call's CPU seconds for many ordinary models, as multiples of the plain model's.

    python -m benchmarks.breadth STUDY [FORM ...] [--folder FOLDER] [--seed N]

Where a study lacks a marker of some family, its first marker is coarsened or rescaled into one.
"""

import argparse
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

import pmjoint as pj
from benchmarks import studies
from benchmarks.studies import CENSORED, Study

STUDIES = {
    "pbc": lambda folder: studies.pbc(),
    "nafld-600": lambda folder: studies.nafld(600),
    "nafld": lambda folder: studies.nafld(),
    "aids": studies.aids,
    "heart-valve": studies.heart_valve,
}
Form = tuple[str, pj.JointSpec, pj.JointData]


def _data(visits: pd.DataFrame, subjects: pd.DataFrame, **options: object) -> pj.JointData:
    columns = {"id": "id", "time": "time", "event_time": "exit", "cause": "cause"}
    return pj.JointData(visits, subjects, censored=CENSORED, **columns, **options)


def _spec(
    study: Study, markers: list[pj.Marker], links: list | None = None, more: str = "", **options: str
) -> pj.JointSpec:
    covariates = "arm + age" if "age" in study.subjects else "arm"
    links = links or [pj.Value(marker.name) for marker in markers]
    causes = sorted(set(study.subjects["cause"]) - {CENSORED})
    hazards = [pj.Hazard(c, pj.SplineHazard(), covariates + more, links, **options) for c in causes]
    return pj.JointSpec(markers, hazards)


def _families(study: Study, y: str) -> Iterator[Form]:
    values = study.visits[y]
    z = (values - values.mean()) / values.std()
    recoded = {
        "student": (pj.StudentT(), values),
        "limited": (pj.Normal(lower=values.quantile(0.15)), values.clip(values.quantile(0.15))),
        "binary": (pj.Bernoulli(), (z > 0).astype(float).where(z.notna())),
        "ordinal": (pj.Ordinal(), 1 + pd.cut(z, [-np.inf, -0.7, 0, 0.7, np.inf], labels=False)),
        "poisson": (pj.Poisson(), np.exp(1 + z / 2).round()),
        "overdispersed": (pj.NegativeBinomial(), np.exp(3 + z).round()),
        "gamma": (pj.Gamma(), np.exp(z / 2)),
        "beta": (pj.Beta(), special.expit(z)),
    }
    for name, (family, column) in recoded.items():
        spec = _spec(study, [pj.Marker(y, pj.Linear(), family=family)])
        yield name, spec, _data(study.visits.assign(**{y: column}), study.subjects)


def _with_age(study: Study, marker: pj.Marker, data: pj.JointData) -> Iterator[Form]:
    visits, subjects, _ = study
    yield "powers", _spec(study, [marker], more=" + I(age**2) + I(age**3)"), data
    ages = visits["id"].map(subjects.set_index("id")["age"]) + visits["time"]
    aged = subjects.assign(entry=subjects["age"], exit=subjects["age"] + subjects["exit"])
    aged = aged.drop(columns="age")
    spec = _spec(study._replace(subjects=aged), [marker])
    yield "age scale", spec, _data(visits.assign(time=ages), aged, entry_time="entry")


def forms(study: Study) -> Iterator[Form]:
    """The plain model comes first: a random line, whose current value is in every hazard."""
    visits, subjects, families = study
    y, data = next(iter(families)), _data(visits, subjects)
    line = pj.Marker(y, pj.Linear())
    yield "plain", _spec(study, [line]), data
    yield from _families(study, y)
    yield "spline", _spec(study, [pj.Marker(y, pj.Spline(3))]), data
    yield "value and slope", _spec(study, [line], [pj.Value(y), pj.Slope(y)]), data
    yield "varying", _spec(study, [line], [pj.Value(y, varying=True)]), data
    if "age" in subjects:
        yield from _with_age(study, line, data)
    yield "strata", _spec(study, [line], strata="group"), data

    # A made-up change of care, at a time that has nothing to do with the outcome.
    last = subjects["exit"].max()
    switch = last * (1 + subjects["id"] % 5) / 8
    before = pd.DataFrame({"id": subjects["id"], "start": 0.0, "stop": switch, "care": 0})
    periods = pd.concat([before, before.assign(start=switch, stop=last, care=1)])
    yield "periods", _spec(study, [line], more=" + care"), _data(visits, subjects, periods=periods)

    others = [pj.Marker(n, pj.Linear(random=0), family=f) for n, f in families.items() if n != y]
    for name, count in ("three markers", 3), ("six markers", 6):
        if count <= len(families):
            yield name, _spec(study, [line, *others[: count - 1]]), data


def timed(spec: pj.JointSpec, data: pj.JointData, seed: int) -> tuple[float, dict]:
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=pj.PmjointWarning):
        model = pj.build_model(spec, data, cores=1)
        fit = pj.sample(model, cores=1, random_seed=seed, progressbar=False)
    return time.process_time() - start, fit.posterior.attrs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("forms", nargs="*")
    parser.add_argument("--folder", type=Path, help="with aids_visits.csv and the like")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    plain, *others = forms(STUDIES[args.study](args.folder))
    timed(*plain[1:], args.seed + 1)  # so that no row pays for loading compiled code
    print(f"{'Form':<16}{'CPU s':>8}{'× plain':>9}{'Runs':>6}  Effects     Problems")
    unit = None
    for name, spec, data in [plain, *(f for f in others if f[0] in args.forms or not args.forms)]:
        seconds, attrs = timed(spec, data, args.seed)
        unit = unit or seconds
        cells = f"{seconds:8.1f}{seconds / unit:9.1f}{attrs['runs']:6}  {attrs['effects']:<12}"
        print(f"{name:<16}{cells}{attrs['problems'][:60]}", flush=True)


if __name__ == "__main__":
    main()
