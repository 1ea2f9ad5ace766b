"""One fit of a simulation study: draw the data, sample, and keep a few numbers."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm

from pmjoint.arguments import require_kind
from pmjoint.design.labels import labelled
from pmjoint.design.model import Design
from pmjoint.model.builders import build_model
from pmjoint.posterior.criteria import dic, waic
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.scores import add_log_likelihood
from pmjoint.posterior.summary import estimates, labelled_draws
from pmjoint.simulation.tables import Simulation
from pmjoint.spec import JointSpec
from pmjoint.workflows.running import diagnostics, sample_quietly

Analysis = JointSpec | Callable[[Simulation], pm.Model]


class Protocol(NamedTuple):
    """What every fit of a study shares. A replicate's seeds depend only on ``seed`` and its number."""

    scenario: Callable[..., Simulation]
    seed: int
    scores: list[str]
    prob: float
    effects: Any
    options: dict[str, Any]

    def draw(self, replicate: int) -> Simulation:
        drawn = self.scenario(random_seed=np.random.default_rng([self.seed, replicate, 0]))
        require_kind("What a scenario returns", drawn, Simulation, "the result of simulate")
        return drawn

    def model(self, analysis: Analysis, drawn: Simulation) -> pm.Model:
        if isinstance(analysis, JointSpec):
            return build_model(analysis, drawn.data, self.effects)
        model = analysis(drawn)
        require_kind("What an analysis returns", model, pm.Model, "build_model(spec, drawn.data)")
        return model


def fit_replicate(protocol: Protocol, analysis: Analysis, replicate: int) -> dict[str, Any]:
    """JSON-ready: ``estimates`` by column, and the numbers that describe the whole ``fit``."""
    drawn, started = protocol.draw(replicate), time.perf_counter()
    seed = int(np.random.default_rng([protocol.seed, replicate, 1]).integers(2**31))
    options = protocol.options | {"log_likelihood": False}
    idata = sample_quietly(seed, protocol.model(analysis, drawn), options)
    found = diagnostics(idata) | {"events": drawn.data.is_event.sum()}
    idata = add_log_likelihood(idata, protocol.scores, random_seed=seed)  # type: ignore[arg-type]
    if "conditional" in protocol.scores:
        found |= dic(idata)[["dic", "p_d"]].to_dict()
    for score in protocol.scores:
        found[f"waic_{score}"] = waic(idata, score=score)["waic"]  # type: ignore[arg-type]

    fit = Fit(idata)
    draws = labelled_draws(fit, "zero")
    table = estimates(draws, protocol.prob)
    table.insert(0, "truth", _comparable(drawn, fit.design))
    below = [(draws[label] < truth).mean() for label, truth in table["truth"].items()]
    table["rank"] = np.where(table["truth"].isna(), np.nan, below)
    found["seconds"] = time.perf_counter() - started
    return {
        "estimates": table.reset_index().to_dict("list"),
        "fit": {name: np.asarray(value).item() for name, value in found.items()},
    }


def _comparable(drawn: Simulation, fitted: Design) -> pd.Series:
    """The truth, less any baseline term whose label stands for another function of time in the fit.

    "spline 3" does, for one, when the knots follow each data set's own follow-up.
    """
    time = drawn._design.span[1] * np.linspace(0.01, 1, 50)
    true, used = (
        {
            label: basis
            for hazard in design.hazards
            for label, basis in labelled(
                design,
                f"{hazard.slug}_baseline",
                np.tile(hazard.spec.baseline.dense_basis(time), max(len(hazard.strata), 1)),
                [hazard.baseline_labels],
            ).items()
        }
        for design in (drawn._design, fitted)
    )
    return drawn.truth.drop([k for k in true if k in used and not np.allclose(true[k], used[k])])
