"""Section 6 of Sheikh et al. (2021), on a simulated cohort with the shape of the SELECT trial."""

import time

import matplotlib.pyplot as plt
import pandas as pd

import pmjoint as pj
from validation.common import Settings, command, show

SIZE = 22_792
QUIET = {"random_seed": 1, "progressbar": False, "cores": 1}


def intervals(table: pd.DataFrame) -> pd.Series:
    text = table.apply("{0[mean]:z.3f} ({0[lower]:z.3f} to {0[upper]:z.3f})".format, axis=1)
    return text.str.replace("-", "−")


def marker_coefficients(table: pd.DataFrame, sds: pd.Series) -> plt.Figure:
    rows = table.loc[[f"log_psa_coef[{name}]" for name in sds.index]].mul(sds.to_numpy(), axis=0)
    figure, ax = plt.subplots(figsize=(6, 3), layout="constrained")
    ax.axvline(0, color="0.45", lw=0.8)
    ax.hlines(sds.index, rows["lower"], rows["upper"], "#0072B2", lw=3, label="95% HDI")
    ax.plot(rows["truth"], sds.index, "|", c="#D55E00", ms=12, mew=1.5, label="Truth")
    ax.set(xlabel="Change in simulated log PSA for one SD of the covariate")
    ax.invert_yaxis()
    ax.legend(frameon=False)
    return figure


def run(settings: Settings) -> None:
    drawn, clock = pj.datasets.select_like(settings.subjects, random_seed=1), [time.process_time()]
    data, scale = drawn.data, settings.subjects / SIZE
    print(drawn.subjects["cause"].value_counts().to_dict(), f"{len(drawn.visits):,} visits")
    grid = {
        cause: sorted({max(1, round(scale * n)) for n in counts})
        for cause, counts in {"low": (60, 70, 80), "high": (60, 70, 80, 90)}.items()
    }
    chosen = pj.select_pieces(
        pj.datasets.select_spec(), data, grid, executor=settings.executor, **QUIET
    )
    clock.append(time.process_time())
    cells = chosen.table.apply("{0[dic]:,.1f} ({0[p_d]:.0f})".format, axis=1)
    show("Table 7: survival-only DIC (pD) by pieces", cells.unstack().add_prefix("high: "))

    spec, (low, high) = chosen.spec, chosen.table.index[0]
    fits = []
    for tried in spec, spec.survival_only():
        fits.append(pj.sample(pj.build_model(tried, data), **QUIET))
        clock.append(time.process_time())
    joint, null = (pj.summary(fit).assign(truth=drawn.truth) for fit in fits)

    alphas = joint.filter(regex=r"_association\[", axis=0)
    gaps = pj.contrast(fits[0], "high", "low").filter(regex=r"^association\[", axis=0)
    gaps["truth"] = alphas["truth"].to_numpy()[2:] - alphas["truth"].to_numpy()[:2]
    alphas = pd.concat([alphas, gaps.add_prefix("high − low: ", axis=0)])
    columns = {
        "Truth": alphas["truth"],
        "Estimate (95% HDI)": intervals(alphas),
        "SD": alphas["sd"],
    }
    show(f"Table 8, with {low} and {high} pieces", pd.DataFrame(columns))
    joint_betas, null_betas = (t.filter(regex=r"^(low|high)_coef", axis=0) for t in (joint, null))
    columns = {"Joint": intervals(joint_betas), "Survival only": intervals(null_betas)}
    show("Table 9", pd.DataFrame({"Truth": joint_betas["truth"], **columns}))
    print(pj.delta_dic(*fits).round(1).to_dict(), pj.delta_waic(*fits).round(1), sep="\n")
    known = joint.filter(regex=r"_(coef|association)\[|sigma|effect_(sd|corr)", axis=0)
    inside = known["truth"].between(known["lower"], known["upper"])
    print(f"{inside.sum()} of {len(inside)} intervals hold the truth")
    for fit in fits:
        print({k: fit.posterior.attrs[k] for k in ("max_r_hat", "min_ess_bulk", "divergences")})
    print(
        "CPU seconds in this process: {:.0f} to choose the pieces, {:.0f} for the joint fit, {:.0f} "
        "for the survival-only one".format(*pd.Series(clock).diff()[1:])
    )
    sds = drawn.subjects[spec.markers[0].covariates.split(" + ")].std()
    settings.save(marker_coefficients(joint, sds), "trial")


if __name__ == "__main__":
    command(run, __doc__, replicates=1, subjects=SIZE)
