"""The simulation study of Sheikh et al. (2021): their tables 2 to 4 and figures 3 and 4."""

from functools import partial

import matplotlib.pyplot as plt
import pandas as pd

import pmjoint as pj
from validation.common import Settings, command, report_fits, show

# The paper's estimate, mean posterior SD, empirical SD and coverage.
TABLE_2 = {
    "γ1": ("y_coef[x1]", 0.150, 0.011, 0.010, 0.970),
    "γ2": ("y_coef[x2]", 0.302, 0.011, 0.012, 0.930),
    "σ²": ("y_sigma", 0.500, 0.002, 0.002, 0.910),
    "b11": ("effect_chol[y: Intercept, y: Intercept]", 1.000, 0.009, 0.009, 0.970),
    "b21": ("effect_chol[y: time, y: Intercept]", 0.500, 0.012, 0.012, 0.925),
    "b22": ("effect_chol[y: time, y: time]", 0.799, 0.008, 0.008, 0.950),
    "θ1": ("y_coef[Intercept]", 0.496, 0.013, 0.014, 0.905),
    "θ2": ("y_coef[time]", 0.990, 0.012, 0.013, 0.875),
    "α*11": ("first_association_star[y: Intercept]", 0.202, 0.023, 0.022, 0.950),
    "α*12": ("first_association_star[y: time]", 0.800, 0.023, 0.022, 0.950),
    "α*21": ("second_association_star[y: Intercept]", 0.494, 0.027, 0.029, 0.925),
    "α*22": ("second_association_star[y: time]", 0.997, 0.026, 0.023, 0.975),
    "β11": ("first_coef[x1]", 0.498, 0.021, 0.021, 0.940),
    "β12": ("first_coef[x2]", 0.587, 0.023, 0.024, 0.890),
    "β21": ("second_coef[x1]", 0.204, 0.023, 0.022, 0.960),
    "β22": ("second_coef[x2]", -0.484, 0.025, 0.022, 0.950),
    "λ1": ("first_baseline[rate]", 0.099, 0.002, 0.002, 0.940),
    "λ2": ("second_baseline[rate]", 0.080, 0.002, 0.002, 0.955),
}
TABLE_3 = {
    "β11": ("first_coef[x1]", 0.468, 0.021, 0.026, 0.650),
    "β12": ("first_coef[x2]", 0.594, 0.022, 0.029, 0.845),
    "β21": ("second_coef[x1]", 0.172, 0.023, 0.028, 0.705),
    "β22": ("second_coef[x2]", -0.436, 0.024, 0.029, 0.310),
    "λ1": ("first_baseline[rate]", 0.079, 0.002, 0.002, 0.000),
    "λ2": ("second_baseline[rate]", 0.067, 0.002, 0.002, 0.000),
}
# The paper's quartiles, with association and without.
TABLE_4 = {
    ("ΔDIC", True): (3702.444, 3793.524, 3855.218),
    ("ΔDIC", False): (-6.004, -4.771, -2.460),
    ("ΔWAIC", True): (3716.918, 3811.183, 3870.227),
    ("ΔWAIC", False): (-5.923, -4.699, -2.432),
}
# The seed, the share of the replicates, and the design.
DESIGNS = {
    "months": (1, 1, {}),
    "printed": (2, 0.25, {"time_scale": "printed"}),
    "unrelated": (3, 1, {"association": False}),
}


def beside_paper(table: pd.DataFrame, paper: dict) -> pd.DataFrame:
    rows = {}
    for symbol, (label, *theirs) in paper.items():
        row = table.loc[label]
        truth, ours = row["truth"], [row["mean"], row["posterior_sd"], row["empirical_sd"]]
        if symbol == "σ²":  # from σ, to first order
            truth, ours = truth**2, [ours[0] ** 2, 2 * truth * ours[1], 2 * truth * ours[2]]
        pairs = zip([*ours, row["coverage"]], theirs, strict=True)
        rows[symbol] = [truth, *(f"{a:z.3f} ({b:.3f})".replace("-", "−") for a, b in pairs)]
    columns = ["Truth", "Estimate", "Posterior SD", "Empirical SD", "Coverage"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("Parameter")


def coverage(name: str, study: pj.Study) -> None:
    table = study.table.loc["joint"].loc[[label for label, *_ in TABLE_2.values()]]
    errors = (table["coverage"] - 0.95) / (0.95 * 0.05 / table["fits"]) ** 0.5
    print(
        f"{name}: coverage {table['coverage'].min():.3f} to {table['coverage'].max():.3f}, mean "
        f"{table['coverage'].mean():.3f}; {(errors.abs() <= 3).sum()} of {len(table)} within 3 Monte "
        f"Carlo SEs of 0.95; largest bias {(table['bias'] / table['bias_mcse']).abs().max():.1f} of them"
    )


def boxplots(deltas: dict[str, pd.DataFrame]) -> plt.Figure:
    figure, axes = plt.subplots(2, 2, figsize=(8, 5.4), layout="constrained", width_ratios=[2, 3])
    for row, criterion in zip(axes, ("ΔDIC", "ΔWAIC"), strict=True):
        for ax, related in zip(row, (False, True), strict=True):
            ours = {n: d[criterion] for n, d in deltas.items() if (n != "unrelated") == related}
            low, median, high = TABLE_4[criterion, related]
            ax.axhspan(low, high, color="#D55E00", alpha=0.15, lw=0, label="The paper's quartiles")
            ax.axhline(median, color="#D55E00", lw=1, label="The paper's median")
            if ours:
                labels = [f"{'printed' if n == 'printed' else 'months'} time scale" for n in ours]
                ax.boxplot(
                    list(ours.values()), tick_labels=labels, widths=0.4, medianprops={"c": "k"}
                )
            ax.set(ylabel=criterion, title="With association" if related else "No association")
    axes[0, 1].legend(frameon=False, fontsize="small")
    return figure


def run(settings: Settings) -> None:
    spec, deltas, quartiles = pj.datasets.sheikh_spec(), {}, {}
    for name, (seed, share, design) in settings.chosen(DESIGNS).items():
        study = settings.study(
            f"sheikh-{name}", partial(pj.datasets.sheikh, settings.subjects, **design),
            {"joint": spec, "null": spec.survival_only()}, seed, scores="conditional",
            replicates=max(1, round(share * settings.replicates)),
        )  # fmt: skip
        report_fits(name, study)
        coverage(name, study)
        if name != "unrelated":
            show(f"Table 2, {name}", beside_paper(study.table.loc["joint"], TABLE_2))
            show(f"Table 3, {name}", beside_paper(study.table.loc["null"], TABLE_3))
        criteria = study.fits[["dic", "waic_conditional"]].set_axis(["ΔDIC", "ΔWAIC"], axis=1)
        deltas[name] = (criteria.loc["null"] - criteria.loc["joint"]).dropna()
        for criterion, values in deltas[name].items():
            paper = TABLE_4[criterion, name != "unrelated"]
            quartiles[name, criterion] = [*values.quantile([0.25, 0.5, 0.75]), *paper]
    columns = [f"{who}{what}" for who in ("", "Paper's ") for what in ("Q1", "median", "Q3")]
    table = pd.DataFrame(quartiles, columns).T.rename_axis(["Design", "Criterion"])
    show("Table 4", table, 1)
    settings.save(boxplots(deltas), "sheikh")


if __name__ == "__main__":
    command(run, __doc__, replicates=200, subjects=6_000)
