"""Estimates on two real trials, beside those of the R packages JM, JMbayes2 and FastJM.

``peer_estimates.csv`` quotes the estimates and SDs from runs of those packages. The AIDS trial's data
are read from JMbayes2, so its rows need R with that package.
"""

import io
import subprocess
from pathlib import Path

import pandas as pd

import pmjoint as pj
from benchmarks.peers import installed
from validation.common import Settings, command, show

PEERS = pd.read_csv(
    Path(__file__).with_name("peer_estimates.csv"), index_col=["model", "parameter"]
)
BILI, CD4 = pj.Marker("log_bili", pj.Linear()), pj.Marker("CD4", pj.Linear(by="ddI"))
LIVER = pj.Marker("hepatomegaly", pj.Linear(), family=pj.Bernoulli())
VALUE, SLOPE, SPLINE = pj.Value("log_bili"), pj.Slope("log_bili"), pj.SplineHazard()
# JM's own cuts.
PBC_PIECES = pj.Piecewise(cuts=[2.3069, 4.1155, 5.6382, 6.8253, 8.5228, 10.3079])
AIDS_PIECES = pj.Piecewise(cuts=[6.22714, 11.07857, 12.530001, 13.930001, 15.970001, 17.800001])
MODELS = {
    "pbc-shared-two-causes": ([BILI], pj.Piecewise(10), pj.SharedEffects("log_bili")),
    "pbc-value-piecewise": ([BILI], PBC_PIECES, VALUE),
    "pbc-value-weibull": ([BILI], pj.Weibull(), VALUE),
    "pbc-value-spline": ([BILI], SPLINE, VALUE),
    "pbc-value-two-causes-spline": ([BILI], SPLINE, VALUE),
    "pbc-value-slope-piecewise": ([BILI], PBC_PIECES, [VALUE, SLOPE]),
    "pbc-value-slope-spline": ([BILI], SPLINE, [VALUE, SLOPE]),
    "pbc-two-markers-spline": ([BILI, LIVER], SPLINE, [VALUE, pj.Value("hepatomegaly")]),
    "aids-value-piecewise": ([CD4], AIDS_PIECES, pj.Value("CD4")),
    "aids-value-weibull": ([CD4], pj.Weibull(), pj.Value("CD4")),
    "aids-value-spline": ([CD4], SPLINE, pj.Value("CD4")),
}


def pbc(competing: bool) -> pj.JointData:
    visits, subjects = pj.datasets.pbc()
    subjects = subjects.assign(
        treated=1 * (subjects["drug"] != "placebo"), ended=subjects["status"] != "alive"
    )
    outcome = {"cause": "status", "censored": "alive"} if competing else {"event": "ended"}
    return pj.JointData(visits, subjects, id="id", time="year", event_time="years", **outcome)


def aids() -> pj.JointData:
    text = subprocess.check_output(["Rscript", "-e", "write.csv(JMbayes2::aids)"], text=True)
    table = pd.read_csv(io.StringIO(text)).eval("ddI = 1 * (drug == 'ddI')")
    return pj.JointData(table, id="patient", time="obstime", event_time="Time", event="death")


def beside_peer(name: str) -> pd.DataFrame:
    markers, baseline, links = MODELS[name]
    is_aids = name.startswith("aids")
    data, covariates = (aids(), "ddI") if is_aids else (pbc("two-causes" in name), "treated + age")
    spec = pj.JointSpec(markers, [pj.Hazard(c, baseline, covariates, links) for c in data.causes])
    fit = pj.sample(
        pj.build_model(spec, data), random_seed=1, progressbar=False, log_likelihood=False
    )
    theirs = PEERS.loc[name]
    ours = pj.summary(fit).loc[theirs.index]
    return theirs.assign(
        ours=ours["mean"], our_sd=ours["sd"], gap=(ours["mean"] - theirs["estimate"]) / theirs["sd"]
    )


def run(settings: Settings) -> None:
    names, rows = list(settings.chosen(MODELS)), {}
    if any("aids" in name for name in names) and not installed("JMbayes2"):
        print("The AIDS rows are left out, because JMbayes2 is not installed.")
        names = [name for name in names if "aids" not in name]
    tables = pd.concat({name: beside_peer(name) for name in names}, names=["model"])
    tables.to_csv(settings.folder / "peers.csv")
    for (name, parameter), row in tables.filter(like="_association", axis=0).iterrows():
        whole, first = tables.loc[name], not any(key[0] == name for key in rows)
        ratios = whole["our_sd"] / whole["sd"]
        rows[name, parameter] = {
            "pmjoint": f"{row['ours']:.3f} ({row['our_sd']:.3f})".replace("-", "−"),
            "Peer": f"{row['estimate']:.3f} ({row['sd']:.3f})".replace("-", "−"),
            "Package": row["package"].split()[0] * first,
            "Largest gap": f"{whole['gap'].abs().max():.2f}" * first,
            "SD ratios": f"{ratios.min():.2f} to {ratios.max():.2f}" * first,
        }
    show("Peers", pd.DataFrame.from_dict(rows, "index").rename_axis(["Model", "Association"]))


if __name__ == "__main__":
    command(run, __doc__, replicates=1, subjects=0)
