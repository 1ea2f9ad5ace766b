"""The analysis of Pham et al. (2020) on the Mayo PBC trial: a penalised-spline joint model under
flat, weak and informative priors on the baseline rate λ and the association α."""

import sys
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import pandas as pd

import pmjoint as pj

pd.set_option("display.width", 160, "display.max_columns", 20)
folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
folder.mkdir(exist_ok=True)

visits, subjects = pj.datasets.pbc()
subjects["ended"] = subjects["status"] != "alive"
data = pj.JointData(visits, subjects, id="id", time="year", event_time="years", event="ended")
spec = pj.JointSpec(
    markers=[pj.Marker("log_bili", pj.PenalizedSpline(knots=4))],
    hazards=[pj.Hazard("event", pj.Exponential(), "drug + age", pj.Value("log_bili"))],
)


def normal(mu, sigma):
    return pj.Prior("Normal", mu=mu, sigma=sigma)


# λ is the rate per year of a patient of mean age, treatment and bilirubin.
alternatives = {
    "flat": {"event.rate": pj.Prior("Flat"), "event.association": pj.Prior("Flat")},
    "weak": {"event.log_rate": normal(-3, 3), "event.association": normal(0, 3)},
    "informative": {"event.log_rate": normal(-3.5, 0.2), "event.association": normal(1.3, 0.1)},
    "sceptical": {"event.log_rate": normal(-3, 0.2), "event.association": normal(0, 0.2)},
}
result = pj.prior_sensitivity(spec, data, alternatives, random_seed=1)
shown = ["event_baseline[rate]", "event_association[value(log_bili)]", "event_coef[age]"]
table = result.table[result.table["parameter"].isin(shown)]
print(table.sort_values("parameter", kind="stable").round(3).to_string(index=False))

for name in "reference", "sceptical":
    print(f"\nPower scaling of the {name} fit, with no refit")
    print(pj.power_scaling(result.fits[name]).loc[shown].round(3))

axes = pj.plots.prior_sensitivity(result, shown)
axes[0].figure.savefig(folder / "prior_sensitivity.png", dpi=150)

# The paper's diagnostics: traces and densities, autocorrelations, and R-hat by iteration.
fit, names = result.fits["weak"], ["event_baseline", "event_association"]
az.plot_trace_dist(fit, var_names=names).savefig(folder / "traces.png")
az.plot_autocorr(fit, var_names=names, max_lag=30).savefig(folder / "autocorrelation.png")
lengths = range(25, fit.posterior.sizes["draw"] + 1, 25)
r_hats = [az.rhat(fit.posterior.isel(draw=slice(n)), var_names=names) for n in lengths]
figure, ax = plt.subplots(figsize=(5, 3), layout="constrained")
for name in names:
    ax.plot(lengths, [r_hat[name].item() for r_hat in r_hats], label=name)
ax.set(xlabel="Draws in each chain", ylabel="R-hat")
ax.legend(frameon=False)
figure.savefig(folder / "r_hat.png", dpi=150)
print(f"\nSaved four figures in {folder}")
