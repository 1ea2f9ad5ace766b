"""Refuse a run that cannot fit in memory, before it starts."""

import psutil
import pymc as pm

from pmjoint.errors import FitError
from pmjoint.posterior.scores import MIN_DRAWS


def refuse_too_large(
    model: pm.Model,
    n_free: int,
    n_sampled: int,
    chains: int,
    draws: int,
    tune: int,
    log_likelihood: bool,
) -> None:
    """``n_sampled`` counts the sampled effects too, which the fit does not keep."""
    subjects = len(model.coords["subject"])
    per_subject = sum(
        "subject" in model.named_vars_to_dims.get(v.name, ()) for v in model.deterministics
    )
    # The sampler's own trace has the warm-up too, and each variable is held about three times over.
    values = chains * (
        (draws + tune) * (n_free + 30) + draws * 3 * (2 * n_free + per_subject * subjects)
    )
    scores = 2 * subjects * min(chains * draws, 2 * MIN_DRAWS) * log_likelihood
    # nutpie reserves room for every coordinate of a chain's draws, and aborts if it cannot.
    reserved = (draws + tune) * n_sampled
    needed, available = 8 * (values + scores + reserved), psutil.virtual_memory().available
    if needed > available:
        advice = "pass log_likelihood=False" if scores > values else "ask for fewer draws or chains"
        raise FitError(
            f"This fit needs about {needed / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB "
            f"is free. To make it smaller, {advice}."
        )
