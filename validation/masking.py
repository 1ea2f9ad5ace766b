"""What unknown causes cost, and what the usual shortcuts cost, in the design of Sheikh et al. (2021)."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm

import pmjoint as pj
from validation.common import Settings, command, report_fits, show

SPEC = pj.datasets.sheikh_spec()
SHARES = {"10%": 0.1, "27%": 0.27, "60%": 0.6}
GROUPS = {"λ": r"_baseline\[", "β": r"(?:first|second)_coef\[", "α*": r"_association_star\["}


def model(drawn: pj.Simulation, subjects: pd.DataFrame) -> pm.Model:
    data = pj.JointData(
        drawn.visits[drawn.visits["id"].isin(subjects["id"])], subjects, id="id", time="time",
        event_time="event_time", cause="cause", censored="censored", after_exit="keep",
    )  # fmt: skip
    return pj.build_model(SPEC, data)


def dropped(drawn: pj.Simulation) -> pm.Model:
    return model(drawn, drawn.subjects.query("cause != 'unknown'"))


def censored(drawn: pj.Simulation) -> pm.Model:
    return model(drawn, drawn.subjects.replace({"cause": {"unknown": "censored"}}))


def run(settings: Settings) -> None:
    rows = {}
    for name, share in settings.chosen(SHARES).items():
        # One seed for all shares: the cohorts are the same, and only the masking differs.
        study = settings.study(
            f"masking-{share}", partial(pj.datasets.sheikh, settings.subjects, masking=share),
            {"pmjoint": SPEC, "dropped": dropped, "censored": censored}, seed=1,
        )  # fmt: skip
        report_fits(name, study)
        for analysis, table in study.table.groupby("model", sort=False):
            row = rows[name, analysis] = {}
            for symbol, pattern in GROUPS.items():
                part = table.droplevel("model").filter(regex=pattern, axis=0)
                relative = (part["bias"] * np.sign(part["truth"])).sum() / part["truth"].abs().sum()
                row[f"Bias of {symbol}"] = f"{relative:+z.1%}".replace("-", "−")
                row[f"Coverage of {symbol}"] = part["coverage"].mean()
            row["Posterior SD of α*"] = f"{part['posterior_sd'].mean():.3f}"
    table = pd.DataFrame.from_dict(rows, "index").rename_axis(["Unknown", "Analysis"])
    show("Bias away from zero, as a share of the truth, and coverage", table, 2)


if __name__ == "__main__":
    command(run, __doc__, replicates=200, subjects=1_000)
