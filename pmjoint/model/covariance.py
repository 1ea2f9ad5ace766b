"""The covariance of the random effects, as its Cholesky factor Γ."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pmjoint.arguments import require_count
from pmjoint.components.covariances import LKJ, Cholesky, InverseWishart
from pmjoint.components.priors import Prior, half_normal, normal, pick
from pmjoint.errors import SpecError
from pmjoint.model.coefficients import Line, request_sds
from pmjoint.model.graphs import Tensor
from pmjoint.model.quantities import ZERO, Quantities, Source
from pmjoint.pilot.setup import Setup
from pmjoint.priors.blocks import WEAK
from pmjoint.priors.effects import lower_factor


class CovarianceRequest:
    """Enters a matrix of quantities in the table, and later turns their values into Γ."""

    def __init__(self, table: Quantities, setup: Setup) -> None:
        design = setup.design
        self.table, self.setup, self.start = table, setup, setup.pilot_cholesky
        self.covariance: Any = design.spec.covariance
        self.entries = np.full((design.n_effects,) * 2, ZERO)
        self.partials = self.entries.copy()
        # Γ comes from mixing @ entries, or for InverseWishart Γ⁻¹ is entries @ mixing.
        self.mixing = np.eye(design.n_effects)
        self.lines: list[Line] = []
        self.plain = np.flatnonzero(~design.smoothed)
        self.labels = [design.effect_labels[j] for j in self.plain]
        self.pairs = np.argwhere(np.tril(design.correlated, -1))
        # How many effects of its own group come after each effect.
        self.later = np.triu(design.correlated, 1).sum(axis=1)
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
            if len(knots := marker.effects[design.smoothed[marker.effects]]):
                own, which = np.unique(structure.same_sd[knots], return_inverse=True)
                labels = (
                    [design.effect_labels[j] for j in own] if len(own) > 1 else [marker.spec.name]
                )
                priors = {**marker.spec.trajectory.priors, **marker.spec.priors}
                lines = request_sds(
                    self.table, f"{marker.slug}_smoothing", "sd", priors,
                    ("smoothing", "smoothing_variance"), labels, WEAK * structure.units[own],
                    self.start[own, own],
                )  # fmt: skip
                self.entries[knots, knots] = np.array([line.handle for line in lines])[which]
                self.lines += lines

    def _separated(self) -> None:
        """SDs, and partial correlations, which under LKJ are independent betas (Lewandowski 2009)."""
        structure, start, labels = self.setup.structure, self.start, self.labels
        units = structure.units
        if isinstance(self.covariance, LKJ) and self.covariance.is_standard:
            self.mixing, units, labels = structure.basis, structure.standard_units, self._standard()
            start = lower_factor(np.linalg.solve(structure.basis, start))
        self.lines = request_sds(
            self.table, "effect_sd", "standard", self.covariance.priors, ("sd", "variance"), labels,
            WEAK * units[self.plain], np.linalg.norm(start, axis=1)[self.plain],
        )  # fmt: skip
        self.entries[self.plain, self.plain] = [line.handle for line in self.lines]
        for row, column in self.pairs:
            partial = start[row, column] / np.linalg.norm(start[row, column:])
            self.partials[row, column] = self.table.correlation(
                self._cell(row, column), self.covariance.concentration, self.later[column], partial
            )
        if len(self.pairs):
            text = f"~ LKJ({self.covariance.concentration:g})"
            self.lines.append(Line("corr", text, self.partials.max()))

    def _cell(self, row: int, column: int) -> str:
        names = self.setup.design.effect_labels
        return ", ".join(dict.fromkeys([names[row], names[column]]))

    def _standard(self) -> list[str]:
        """The labels, marking the effects that their standard ones differ from."""
        mixed = (self.setup.structure.basis != 0).sum(axis=1)[self.plain] > 1
        return [
            f"standard {label}" if differs else label
            for label, differs in zip(self.labels, mixed, strict=True)
        ]

    def _direct(self) -> None:
        table, units = self.table, self.setup.structure.units
        if "off_diagonal" in self.covariance.priors and not len(self.pairs):
            raise SpecError("The prior 'off_diagonal' would have no effect: Γ is diagonal here.")
        for key, cells in ("diagonal", np.c_[self.plain, self.plain]), ("off_diagonal", self.pairs):
            labels = [self._cell(row, column) for row, column in cells]
            for (row, column), label, prior in zip(
                cells, labels, pick(self.covariance.priors, key, labels), strict=True
            ):
                start, scale = self.start[row, column], WEAK * units[row]
                prior = prior or (half_normal(scale) if row == column else normal(0, scale))
                if not isinstance(prior, Prior):
                    raise SpecError(f"Shrinkage is for coefficients and associations, not {key!r}.")
                if row == column:
                    handle = table.positive("effect_chol", label, prior, start, role=key)
                else:
                    handle = table.real(
                        "effect_chol", label, prior, start, self.start[row, row], key
                    )
                self.entries[row, column] = handle
                self.lines.append(Line(f"{key}[{label}]", f"~ {prior}", handle))

    def _inverse_wishart(self) -> None:
        """Bartlett's decomposition: Γ⁻¹ is chi and normal entries, times the inverse scale's root."""
        given, plain, structure = self.covariance, self.plain, self.setup.structure
        scale, size = np.ones(len(structure.units)), self.setup.design.correlated.sum(axis=1)[plain]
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
            self.entries[j, j] = self.table.positive("effect_chol", label, squared, start[j, j], 2)
            text = f"~ InverseWishart(df={df:g}, scale={scale[j]:.4g})"
            self.lines.append(Line(f"covariance[{label}]", text, self.entries[j, j]))
        for row, column in self.pairs:
            self.entries[row, column] = self.table.real(
                "effect_chol", self._cell(row, column), normal(0, 1), start[row, column],
                start[column, column], "bartlett",
            )  # fmt: skip

    @property
    def sd_handles(self) -> np.ndarray | None:
        """The effects' SDs, if each is a quantity of its own."""
        is_separated = not isinstance(self.covariance, Cholesky | InverseWishart)
        is_unmixed = np.array_equal(self.mixing, np.eye(len(self.mixing)))
        return self.entries.diagonal() if is_separated and is_unmixed else None

    @property
    def is_triangular(self) -> bool:
        """Whether ``root`` is Γ itself."""
        return (self.partials == ZERO).all()

    def root(self, source: Source) -> Tensor:
        """A square root of the effects' covariance."""
        q = len(self.entries)
        if isinstance(self.covariance, InverseWishart):
            inverse = source.product(source.take(self.entries), source.constant(self.mixing))
            if self.setup.design.smoothed.any():  # those entries are SDs, not their inverses
                smoothed = source.constant(np.diag(self.setup.design.smoothed))
                inverse = inverse * (1 - smoothed) + smoothed / (inverse * smoothed + 1 - smoothed)
            return source.lower_inverse(inverse)
        if self.is_triangular:
            return source.take(self.entries)
        sds = source.take(np.tile(self.entries.diagonal(), (q, 1)).T)
        return source.product(source.constant(self.mixing), sds * self.correlation_root(source))

    def correlation_root(self, source: Source) -> Tensor:
        """The Cholesky factor of the correlations that have the prior, from the partial ones."""
        q, partial = len(self.entries), source.take(self.partials)
        halves = source.constant(np.triu(np.full((q, q), 0.5), 1))
        unexplained = source.product(pt.log1p(-(partial**2)), halves)
        return (partial + source.constant(np.eye(q))) * pt.exp(unexplained)
