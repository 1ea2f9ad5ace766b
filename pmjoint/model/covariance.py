"""The covariance of the random effects, as its Cholesky factor Γ."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pmjoint.arguments import require_count
from pmjoint.components.covariances import LKJ, Cholesky, InverseWishart
from pmjoint.components.priors import Prior, half_normal, normal, pick
from pmjoint.errors import SpecError
from pmjoint.model.coefficients import Lines, request_sds
from pmjoint.model.factor import to_lower
from pmjoint.model.ops import lower_inverse, product
from pmjoint.model.pool import ZERO, Pool, datum
from pmjoint.pilot.setup import Setup
from pmjoint.priors.blocks import WEAK
from pmjoint.priors.effects import lower_factor


class CovarianceRequest:
    """Asks the pool for a matrix of entries, and later turns their values into Γ and Γ⁻¹."""

    def __init__(self, pool: Pool, setup: Setup) -> None:
        design, structure = setup.design, setup.structure
        self.pool, self.setup, self.start = pool, setup, setup.pilot_cholesky
        self.covariance: Any = design.spec.covariance
        self.entries = np.full((design.n_effects,) * 2, ZERO)
        self.partials = self.entries.copy()
        # Γ comes from mixing @ entries, or for InverseWishart Γ⁻¹ is entries @ mixing.
        self.mixing = np.eye(design.n_effects)
        self.lines: Lines = []
        self.plain = np.flatnonzero(~structure.smoothed)
        self.labels = [design.effect_labels[j] for j in self.plain]
        self.pairs = np.argwhere(np.tril(structure.correlated, -1))
        # How many effects of its own group come after each effect.
        self.later = np.triu(structure.correlated, 1).sum(axis=1)
        if isinstance(self.covariance, Cholesky):
            self._direct()
        elif isinstance(self.covariance, InverseWishart):
            self._inverse_wishart()
        else:
            self._separated()
        self._smoothing()

    def _smoothing(self) -> None:
        """The SDs of penalised splines' knot effects."""
        structure, design = self.setup.structure, self.setup.design
        for marker in design.markers:
            if len(knots := marker.effects[structure.smoothed[marker.effects]]):
                own, which = np.unique(structure.same_sd[knots], return_inverse=True)
                labels = (
                    [design.effect_labels[j] for j in own] if len(own) > 1 else [marker.spec.name]
                )
                priors = {**marker.spec.trajectory.priors, **marker.spec.priors}
                handles, lines = request_sds(
                    self.pool, f"{marker.slug}_smoothing", priors, ("smoothing", "smoothing_variance"),
                    labels, WEAK * structure.units[own], self.start[own, own],
                )  # fmt: skip
                self.entries[knots, knots] = np.array(handles)[which]
                self.lines += lines

    def _separated(self) -> None:
        """SDs, and partial correlations, which under LKJ are independent betas (Lewandowski 2009)."""
        structure, start, labels = self.setup.structure, self.start, self.labels
        units = structure.units
        if isinstance(self.covariance, LKJ) and self.covariance.is_standard:
            self.mixing, units, labels = structure.basis, structure.standard_units, self._standard()
            start = lower_factor(np.linalg.solve(structure.basis, start))
        self.entries[self.plain, self.plain], self.lines = request_sds(
            self.pool, "effect_sd", self.covariance.priors, ("sd", "variance"), labels,
            WEAK * units[self.plain], np.linalg.norm(start, axis=1)[self.plain],
        )  # fmt: skip
        for row, column in self.pairs:
            partial = start[row, column] / np.linalg.norm(start[row, column:])
            self.partials[row, column] = self.pool.correlation(
                self.covariance.concentration, self.later[column], partial
            )
        if len(self.pairs):
            self.lines.append(("corr", f"~ LKJ({self.covariance.concentration:g})"))

    def _standard(self) -> list[str]:
        """The labels, marking the effects that their standard ones differ from."""
        mixed = (self.setup.structure.basis != 0).sum(axis=1)[self.plain] > 1
        return [
            f"standard {label}" if differs else label
            for label, differs in zip(self.labels, mixed, strict=True)
        ]

    def _direct(self) -> None:
        names, units = self.setup.design.effect_labels, self.setup.structure.units
        if "off_diagonal" in self.covariance.priors and not len(self.pairs):
            raise SpecError("The prior 'off_diagonal' would have no effect: Γ is diagonal here.")
        for key, cells in ("diagonal", np.c_[self.plain, self.plain]), ("off_diagonal", self.pairs):
            labels = [
                ", ".join(dict.fromkeys([names[row], names[column]])) for row, column in cells
            ]
            for (row, column), label, prior in zip(
                cells, labels, pick(self.covariance.priors, key, labels), strict=True
            ):
                start, scale = self.start[row, column], WEAK * units[row]
                prior = prior or (half_normal(scale) if row == column else normal(0, scale))
                if not isinstance(prior, Prior):
                    raise SpecError(f"Shrinkage is for coefficients and associations, not {key!r}.")
                self.entries[row, column] = (
                    self.pool.positive("effect_chol", prior, start)
                    if row == column
                    else self.pool.real("effect_chol", prior, start, self.start[row, row])
                )
                self.lines.append((f"{key}[{label}]", f"~ {prior}"))

    def _inverse_wishart(self) -> None:
        """Bartlett's decomposition: Γ⁻¹ is chi and normal entries, times the inverse scale's root."""
        given, plain, structure = self.covariance, self.plain, self.setup.structure
        scale, size = np.ones(len(structure.units)), structure.correlated.sum(axis=1)[plain]
        if isinstance(given.scale, tuple):
            require_count(
                "The length of InverseWishart's scale", len(given.scale), len(plain), len(plain)
            )
        if given.scale is None:
            scale[plain] = (0.1 * structure.standard_units[plain]) ** 2
            root, labels = lower_factor(structure.basis * np.sqrt(scale)), self._standard()
        else:
            scale[plain] = given.scale
            root, labels = np.diag(np.sqrt(scale)), self.labels
        dfs = size + 1.0 if given.df is None else np.full(len(plain), given.df)
        if (dfs <= size - 1).any():
            raise SpecError(
                f"InverseWishart needs df above {size.max() - 1} for {size.max()} effects."
            )
        start, self.mixing = np.linalg.inv(self.start) @ root, np.tril(np.linalg.inv(root))
        for j, label, df in zip(plain, labels, dfs, strict=True):
            squared = Prior("Gamma", alpha=float(df - self.later[j]) / 2, beta=0.5)
            self.entries[j, j] = self.pool.positive("effect_chol", squared, start[j, j], 2)
            self.lines.append(
                (f"covariance[{label}]", f"~ InverseWishart(df={df:g}, scale={scale[j]:.4g})")
            )
        for row, column in self.pairs:
            self.entries[row, column] = self.pool.real(
                "effect_chol", normal(0, 1), start[row, column], start[column, column]
            )

    def _matrix(self, handles: np.ndarray) -> Any:
        return self.pool.values[datum(self.pool.at(handles), int)]

    def factors(self) -> tuple[Any, Any]:
        """Γ and its inverse, once the pool has emitted."""
        q = len(self.entries)
        if isinstance(self.covariance, InverseWishart):
            inverse = product(self._matrix(self.entries), datum(self.mixing))
            if self.setup.structure.smoothed.any():  # those entries are SDs, not their inverses
                smoothed = datum(np.diag(self.setup.structure.smoothed))
                inverse = inverse * (1 - smoothed) + smoothed / (inverse * smoothed + 1 - smoothed)
            return lower_inverse(inverse), inverse
        if (self.partials == ZERO).all():
            factor = self._matrix(self.entries)
        else:
            partial = self._matrix(self.partials)
            sds = self._matrix(np.tile(self.entries.diagonal(), (q, 1)).T)
            unexplained = product(pt.log1p(-(partial**2)), datum(np.triu(np.full((q, q), 0.5), 1)))
            factor = sds * (partial + datum(np.eye(q))) * pt.exp(unexplained)
            factor = to_lower(product(datum(self.mixing), factor))
        return factor, lower_inverse(factor)
