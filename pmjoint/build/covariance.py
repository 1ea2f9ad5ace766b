"""The covariance of the random effects, as its Cholesky factor Γ."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmjoint.build.ops import lower_inverse
from pmjoint.build.priors import datum, draw, draw_sds, sd_priors, started
from pmjoint.build.setup import Setup

from pmjoint.components.base import require_count
from pmjoint.components.covariances import LKJ, Cholesky, InverseWishart
from pmjoint.components.priors import Prior, half_normal, normal, pick
from pmjoint.design.priors import WEAK
from pmjoint.errors import SpecError

_TITLE = "Priors of the random effects"


def add_covariance(setup: Setup) -> None:
    """Add ``effect_sd``, ``effect_corr`` and Γ, as ``effect_chol``, to the current model."""
    design, model = setup.design, pm.modelcontext(None)
    if not design.n_effects:
        return
    model.add_coords({"effect": design.effect_labels, "effect_bis": design.effect_labels})
    setup.priors[_TITLE] = []
    builders = {Cholesky: _direct, InverseWishart: _inverse_wishart}
    factor = builders.get(type(design.spec.covariance), _separated)(setup)
    pm.Deterministic("effect_chol", factor, dims=("effect", "effect_bis"))
    sds = pm.Deterministic("effect_sd", pt.sqrt((factor**2).sum(axis=1)), dims="effect")
    rows = factor / sds[:, None]
    pm.Deterministic("effect_corr", rows @ rows.T, dims=("effect", "effect_bis"))


def _placed(q: int, *entries: tuple[Any, Any, Any]) -> Any:
    """A matrix that is zero but for each (rows, columns, values)."""
    index, values, count = np.zeros((q, q), int), [datum([0.0])], 1
    for rows, columns, part in entries:
        if len(rows):
            index[rows, columns] = count + np.arange(len(rows))
            values.append(part)
            count += len(rows)
    return pt.concatenate(values)[datum(index, int)]


def _pairs(setup: Setup) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = np.nonzero(np.tril(setup.structure.correlated, -1))
    return rows, columns


def _describe(setup: Setup, kinds: tuple[str, str], labels: Any, priors: list) -> None:
    lines = zip(labels, priors, strict=True)
    setup.priors[_TITLE] += [(f"{kinds[second]}[{label}]", f"~ {prior}") for label, (prior, second) in lines]


def _smoothing(setup: Setup, power: int = 1) -> list[tuple[Any, Any, Any]]:
    """The diagonal entries of the penalised splines' knot effects."""
    structure, entries = setup.structure, []
    for marker in setup.design.markers:
        if len(knots := marker.effects[structure.smoothed[marker.effects]]):
            own, which = np.unique(structure.same_sd[knots], return_inverse=True)
            labels = [setup.design.effect_labels[j] for j in own]
            kinds, given = ("smoothing", "smoothing_variance"), {**marker.spec.trajectory.priors, **marker.spec.priors}
            priors = sd_priors(given, kinds, labels, WEAK * structure.units[own])
            _describe(setup, kinds, labels if len(own) > 1 else [marker.spec.name], priors)
            sds = draw_sds(f"{marker.slug}_smoothing", priors, setup.pilot_cholesky[own, own])
            entries.append((knots, knots, sds[datum(which, int)] ** power))
    return entries


def _plain(setup: Setup) -> tuple[np.ndarray, list[str]]:
    plain = np.flatnonzero(~setup.structure.smoothed)
    return plain, [setup.design.effect_labels[j] for j in plain]


def _separated(setup: Setup) -> Any:
    """SDs times the Cholesky factor of a correlation, built from partial correlations."""
    covariance, q, start = setup.design.spec.covariance, setup.design.n_effects, setup.pilot_cholesky
    (plain, labels), (rows, columns) = _plain(setup), _pairs(setup)
    priors = sd_priors(covariance.priors, ("sd", "variance"), labels, WEAK * setup.structure.units[plain])
    _describe(setup, ("sd", "variance"), labels, priors)
    sds = draw_sds("effect_sd", priors, np.linalg.norm(start, axis=1)[plain])
    entries = [(plain, plain, sds), *_smoothing(setup)]
    if not len(rows):
        return _placed(q, *entries)
    assert isinstance(covariance, LKJ)
    setup.priors[_TITLE].append(("corr", f"~ LKJ({covariance.eta:g})"))
    order = np.argsort(np.concatenate([entry[0] for entry in entries]))
    sds = pt.concatenate([entry[2] for entry in entries])[datum(order, int)] if len(entries) > 1 else sds
    # Under LKJ the partial correlations are independent betas (Lewandowski et al. 2009).
    later = np.triu(setup.structure.correlated, 1).sum(axis=1)[columns]
    shape = datum(covariance.eta + (later - 1) / 2)
    unit_rows = start / np.linalg.norm(start, axis=1, keepdims=True)
    guess = unit_rows[rows, columns] / np.sqrt(1 - np.cumsum(unit_rows**2, axis=1) + unit_rows**2)[rows, columns]
    partial = 2 * started(pm.Beta("effect_corr_raw", shape, shape), 2 * np.arctanh(guess), 0.1) - 1
    partial = _placed(q, (rows, columns, partial))
    unexplained = pt.log1p(-(partial**2)) @ datum(np.triu(np.ones((q, q)), 1))
    return sds[:, None] * (partial + datum(np.eye(q))) * pt.exp(unexplained / 2)


def _direct(setup: Setup) -> Any:
    given, start, units = setup.design.spec.covariance.priors, setup.pilot_cholesky, setup.structure.units
    (plain, labels), (rows, columns) = _plain(setup), _pairs(setup)
    names = setup.design.effect_labels
    pairs = [f"{names[r]}, {names[c]}" for r, c in zip(rows, columns, strict=True)]
    entries = _smoothing(setup)
    for key, at, terms in ("diagonal", (plain, plain), labels), ("off_diagonal", (rows, columns), pairs):
        on_diagonal, scales = key == "diagonal", WEAK * units[at[0]]
        defaults = [half_normal(s) if on_diagonal else normal(0, s) for s in scales]
        priors = [p or default for p, default in zip(pick(given, key, terms), defaults, strict=True)]
        if not all(isinstance(prior, Prior) for prior in priors):
            raise SpecError(f"Shrinkage is for coefficients and associations, not {key!r}.")
        _describe(setup, (key, key), terms, [(prior, False) for prior in priors])
        if priors:
            values = draw(f"effect_{key}", priors, start[at], start[at[0], at[0]], on_diagonal)
            entries.append((*at, values))
    return _placed(setup.design.n_effects, *entries)


def _inverse_wishart(setup: Setup) -> Any:
    """Bartlett's decomposition of the precision: chi-squared and normal entries, scaled."""
    covariance: Any = setup.design.spec.covariance
    (plain, labels), (rows, columns) = _plain(setup), _pairs(setup)
    correlated, q = setup.structure.correlated, setup.design.n_effects
    scale = (0.1 * setup.structure.units) ** 2
    if isinstance(covariance.scale, tuple):
        require_count("The length of InverseWishart's scale", len(covariance.scale), len(plain), len(plain))
    scale[plain] = scale[plain] if covariance.scale is None else covariance.scale
    size = correlated.sum(axis=1)[plain]
    df = size + 1.0 if covariance.df is None else np.full(len(plain), covariance.df)
    if (df <= size - 1).any():
        raise SpecError(f"InverseWishart needs df above {size.max() - 1} for {size.max()} effects.")
    setup.priors[_TITLE] += [
        (f"covariance[{label}]", f"~ InverseWishart(df={d:g}, scale={s:.4g})")
        for label, d, s in zip(labels, df, scale[plain], strict=True)
    ]
    root = np.sqrt(scale)
    start = np.linalg.inv(setup.pilot_cholesky) * root
    later = np.triu(correlated, 1).sum(axis=1)[plain]
    squares = [Prior("Gamma", alpha=float(d) / 2, beta=0.5) for d in df - later]
    diagonal = pt.sqrt(draw("effect_wishart_diagonal", squares, start[plain, plain] ** 2))
    entries = [(plain, plain, diagonal / datum(root[plain])), *_smoothing(setup, -1)]
    if len(rows):
        lower = draw("effect_wishart", [normal(0, 1)] * len(rows), start[rows, columns], start[columns, columns])
        entries.append((rows, columns, lower / datum(root[columns])))
    return lower_inverse(_placed(q, *entries))
