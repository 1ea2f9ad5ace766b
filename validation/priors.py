"""How priors on the baseline rate λ and the association α move a penalised-spline joint model.

The question is that of Pham et al. (2020). Their design is not public, so this one is our own.
"""

import numpy as np
import pandas as pd

import pmjoint as pj
from validation.common import Settings, command, report_fits, show

RATE, ALPHA = 0.1, 0.6
TRUTH = {
    "y_coef": [0.0, 0.05], "y_sigma": 0.3, "effect_sd": [0.8, 0.25, 0.3, 0.3],
    "event_association": ALPHA, "event_baseline": RATE,
}  # fmt: skip
PARAMETERS = {"λ": "event_baseline[rate]", "α": "event_association[value(y)]"}


def spec(log_rate: pj.Prior, association: pj.Prior) -> pj.JointSpec:
    priors = {"log_rate": log_rate, "association": association}
    return pj.JointSpec(
        [pj.Marker("y", pj.PenalizedSpline([2, 4]))],
        [pj.Hazard("event", pj.Exponential(), association=pj.Value("y"), priors=priors)],
    )


def normal(rate: float, alpha: float, sigma: float) -> pj.JointSpec:
    return spec(*(pj.Prior("Normal", mu=mu, sigma=sigma) for mu in (np.log(rate), alpha)))


MODELS = {
    "flat": spec(pj.Prior("Flat"), pj.Prior("Flat")),
    "weak": normal(1, 0, 2.5),
    "informative": normal(RATE, ALPHA, 0.1),
    "wrong": normal(RATE * 1.5, ALPHA / 2, 0.1),
}


def run(settings: Settings) -> None:
    scenario = pj.Scenario(
        MODELS["weak"], settings.subjects, TRUTH, visits=np.arange(0, 6, 0.5), censoring=6
    )
    study = settings.study("priors", scenario, settings.chosen(MODELS), seed=1)
    report_fits("priors", study)
    rows = {}
    for symbol, label in PARAMETERS.items():
        for name, row in study.table.xs(label, level="parameter").iterrows():
            rows[symbol, name] = {
                "Bias (MCSE)": f"{row['bias']:+z.4f} ({row['bias_mcse']:.4f})".replace("-", "−"),
                "Empirical SD": row["empirical_sd"],
                "Posterior SD": row["posterior_sd"],
                "Coverage (MCSE)": f"{row['coverage']:.2f} ({row['coverage_mcse']:.2f})",
            }
    show("Priors", pd.DataFrame.from_dict(rows, "index").rename_axis(["Parameter", "Priors"]), 4)


if __name__ == "__main__":
    command(run, __doc__, replicates=100, subjects=200)
