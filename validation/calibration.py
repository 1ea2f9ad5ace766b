"""Simulation-based calibration (Talts et al. 2018).

Draw the truth from the prior and the data from the truth. If the sampler is right, the share of
posterior draws below the truth is uniform over data sets.
"""

from functools import cached_property

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import pmjoint as pj
from pmjoint.design.reading import read
from pmjoint.design.variables import move_baselines, named_variables
from pmjoint.model.builders import add_setup
from pmjoint.pilot.setup import Setup, piloted, prepare
from pmjoint.simulation.truth import prior_draw
from validation.common import Settings, command, report_fits, show


def normal(mu: float, sigma: float) -> pj.Prior:
    return pj.Prior("Normal", mu=mu, sigma=sigma)


def around(median: float, sigma: float) -> pj.Prior:
    return pj.Prior("LogNormal", mu=np.log(median), sigma=sigma)


# The default priors are so wide that most of their data sets would have no events, or only events.
COEFFICIENTS = {"coef[Intercept]": normal(0, 0.7), "coef[time]": normal(0, 0.2)}
MARKER = pj.Marker("y", pj.Linear(), priors=COEFFICIENTS | {"sigma": around(0.35, 0.3)})
BINARY = pj.Marker("y", pj.Linear(), family=pj.Bernoulli(), priors=COEFFICIENTS)
COVARIANCE = pj.LKJ(priors={"sd[y: Intercept]": around(1, 0.3), "sd[y: time]": around(0.35, 0.25)})
RATE = {"log_rate": normal(-2.8, 0.4)}
SHARED = pj.SharedEffects("y", priors={"star": normal(0, 0.5)})
VALUE = pj.Value("y", priors={"coef": normal(0, 0.5)})
SPLINE = pj.SplineHazard(6, priors={"level": normal(-2.2, 0.4)})


def spec(marker: pj.Marker, baseline: pj.Baseline, link: object, causes: str) -> pj.JointSpec:
    hazards = [pj.Hazard(c, baseline, "x", link, priors={"coef": normal(0, 0.5)}) for c in causes]
    return pj.JointSpec([marker], hazards, COVARIANCE)


PIECES = spec(MARKER, pj.Piecewise(cuts=[2], priors=RATE), SHARED, "ab")
CONSTANT = pj.Exponential(priors=RATE)
# The spec, how its effects are treated, and the latest entry.
CASES = {
    "shared-sampled": (PIECES, "sampled", 0),
    "shared-integrated": (PIECES, "integrated", 0),
    "value-spline": (spec(MARKER, SPLINE, VALUE, "a"), "auto", 0),
    "binary": (spec(BINARY, CONSTANT, SHARED, "a"), "auto", 0),
    "delayed-entry": (spec(MARKER, CONSTANT, SHARED, "ab"), "auto", 3),
}


class Case:
    """A fit takes its reference subject and some prior scales from its data. Calibration needs one
    prior for all data sets, so here they all take those of one template."""

    def __init__(self, spec: pj.JointSpec, effects: str, latest: float, n: int) -> None:
        rng = np.random.default_rng(0)
        entry = np.linspace(0, latest, n)
        self.spec, self.effects = spec, effects
        self.follow_up = {
            "entry": entry,
            "visits": entry[:, None] + np.arange(6),
            "censoring": entry + rng.uniform(3, 6, n),
            "masking": 0.25 * (len(spec.causes) > 1),
        }
        rough = pj.JointSpec(
            [spec.markers[0]], [pj.Hazard(c, pj.Exponential()) for c in spec.causes]
        )
        truth = {"y_coef": [0, 0], "effect_sd": [1, 0.35]} | {
            f"{c}_baseline": 0.1 for c in rough.causes
        }
        truth |= {} if spec.markers[0] == BINARY else {"y_sigma": 0.35}
        drawn = pj.simulate(rough, n, truth, random_seed=rng, **self.follow_up)
        drawn.subjects["x"] = rng.normal(size=n)
        self.like = drawn.data

    @cached_property
    def template(self) -> Setup:
        return prepare(self.spec, self.like)

    def draw(self, random_seed: np.random.Generator) -> pj.Simulation:
        design, vector = self.template.design, prior_draw(self.template, random_seed)
        truth = named_variables(design, move_baselines(design, vector, -1))
        return pj.simulate(self.spec, self.like, truth, random_seed=random_seed, **self.follow_up)

    def model(self, drawn: pj.Simulation) -> pm.Model:
        design, blocks = self.template.design, self.template.blocks
        with pm.Model() as model:
            setup = piloted(design, read(design, drawn.data), blocks, self.template.structure)
            pj.add_likelihood(add_setup(setup), pj.add_parameters(setup), self.effects)
        return model


def uniformity(study: pj.Study) -> pd.DataFrame:
    """By parameter: the ranks, and how far the data narrowed the prior."""
    rows = study.estimates.dropna(subset="rank")
    by = rows[~rows.index.get_level_values("parameter").str.startswith("effect_chol")].groupby(
        "parameter", sort=False
    )
    return pd.DataFrame({
        "ranks": by["rank"].agg(sorted),
        "p": by["rank"].agg(lambda ranks: stats.kstest(ranks, "uniform").pvalue),
        "central_50": by["rank"].agg(lambda ranks: ranks.between(0.25, 0.75).mean()),
        "central_95": by["rank"].agg(lambda ranks: ranks.between(0.025, 0.975).mean()),
        "narrowing": by["sd"].mean() / by["truth"].std(),
    })  # fmt: skip


def departures(tables: dict[str, pd.DataFrame]) -> plt.Figure:
    figure, axes = plt.subplots(
        1,
        len(tables),
        figsize=(2.2 * len(tables), 2.7),
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for ax, (name, table) in zip(axes[0], tables.items(), strict=True):
        grid = np.linspace(0, 1, 101)
        for ranks in table["ranks"]:
            ax.plot(
                grid, np.searchsorted(ranks, grid, "right") / len(ranks) - grid, c="#0072B2", lw=0.6
            )
        limit = stats.kstwo.isf(0.05 / len(table), len(ranks))
        ax.axhspan(-limit, limit, color="0.92", zorder=0)
        ax.set(title=name, xlabel="Share below the truth", xlim=(0, 1), xticks=[0, 0.5, 1])
    axes[0, 0].set_ylabel("ECDF minus uniform")
    return figure


def run(settings: Settings) -> None:
    tables, rows = {}, {}
    for name, arguments in settings.chosen(CASES).items():
        case, seed = Case(*arguments, settings.subjects), 1 + list(CASES).index(name)
        study = settings.study(f"calibration-{name}", case.draw, case.model, seed)
        report_fits(name, study)
        tables[name] = table = uniformity(study)
        rows[name] = {
            "Data sets": len(study.fits),
            "Parameters": len(table),
            "Smallest p": table["p"].min(),
            "Adjusted": min(1.0, table["p"].min() * len(table)),
            "In central 50%": table["central_50"].mean(),
            "In central 95%": table["central_95"].mean(),
            "Posterior SD / prior SD": table["narrowing"].median(),
        }
    show("Calibration", pd.DataFrame.from_dict(rows, "index").rename_axis("Case"))
    settings.save(departures(tables), "calibration")


if __name__ == "__main__":
    command(run, __doc__, replicates=200, subjects=100)
