"""The main job: a competing-risks joint model with unknown causes, on the Mayo PBC trial.

The trial recorded every cause, so this hides a quarter of them and shows how well they come back.
"""

import sys
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import pandas as pd

import pmjoint as pj

pd.set_option("display.width", 160, "display.max_columns", 20, "display.max_colwidth", 60)
folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
folder.mkdir(exist_ok=True)

visits, subjects = pj.datasets.pbc()
masked = pj.datasets.mask_causes(subjects, 0.25, cause="status", censored="alive", random_seed=1)
data = pj.JointData(
    visits,
    masked,
    id="id",
    time="year",
    event_time="years",
    cause="status",
    censored="alive",
    unknown="unknown",
)
print("The PBC trial has no unknown causes. A quarter of them are hidden here, at random.\n")
print(data, end="\n\n")

spec = pj.JointSpec(
    markers=[pj.Marker("log_bili", pj.Linear(), covariates="age + sex")],
    hazards=[
        pj.Hazard(cause, pj.Piecewise(5), "drug + age", association=pj.SharedEffects("log_bili"))
        for cause in ("transplant", "death")
    ],
)
print(spec, "\n\nFitting. The first run on a machine also compiles, for up to a minute.")
joint = pj.sample(pj.build_model(spec, data), random_seed=1)
null = pj.sample(pj.build_model(spec.survival_only(), data), random_seed=1)

print("\nEstimates, with 95% highest-density intervals")
print(pj.summary(joint).round(3).to_string(na_rep=""))
print("\nDeath minus transplant")
print(pj.contrast(joint, "death", "transplant").round(3).iloc[:, :4])
print("\nΔDIC: what bilirubin adds to the fit of the outcomes")
print(pj.delta_dic(joint, null).round(1).to_string())
print("\nΔWAIC")
print(pj.delta_waic(joint, null).round(1))
print("\naz.compare")
print(az.compare({"joint": joint, "null": null}))

chances = pj.cause_probabilities(joint)
truth = subjects.set_index("id").loc[chances.index, "status"].astype(str)
right = chances.idxmax(axis=1) == truth
given_truth = pd.Series([chances.at[subject, cause] for subject, cause in truth.items()])
by_truth = chances["transplant"].groupby(truth).mean()
print(
    f"\nOf {len(truth)} hidden causes, the likeliest is the true one for {right.sum()} (always "
    f"guessing death: {(truth == 'death').sum()}). The true cause gets a mean probability of "
    f"{given_truth.mean():.2f}. The mean probability of transplant is {by_truth['transplant']:.2f} "
    f"for hidden transplants and {by_truth['death']:.2f} for hidden deaths."
)

figure, (left, right_axes) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
pj.plots.forest(joint, per={"age": 10, "log_bili: year": 0.1}, ax=left)
order = chances["transplant"].rank(method="first")
for cause, colour in ("transplant", "C0"), ("death", "C1"):
    mine = truth == cause
    right_axes.plot(order[mine], chances["transplant"][mine], "o", color=colour, label=cause)
right_axes.set(
    xlabel="Subjects whose cause was hidden, in order", ylabel="Probability of transplant"
)
right_axes.legend(title="True cause", frameon=False)
figure.savefig(folder / "pbc_unknown_causes.png", dpi=150)
print(f"Saved {folder / 'pbc_unknown_causes.png'}")
