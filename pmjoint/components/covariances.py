"""Priors for the covariance of the random effects."""

import dataclasses
from collections.abc import Sequence

from pmjoint.arguments import require_flag, require_positive
from pmjoint.components.priors import Component


class Covariance(Component):
    """Base of the covariances. With ``by_marker=True`` different markers' effects are independent."""

    by_marker: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag("by_marker", self.by_marker)


class LKJ(Covariance):
    """Half-normal SDs and an LKJ correlation. Priors: ``"sd"`` or ``"variance"``.

    By default they are on standard effects, which do not depend on where time zero lies, and
    ``eta`` is 2. With ``eta`` or a prior given, they are on the effects as reported.
    """

    eta: float | None = None
    prior_names = ("sd", "variance")

    def check(self) -> None:
        if self.eta is not None:
            require_positive("eta", self.eta)

    @property
    def concentration(self) -> float:
        return 2.0 if self.eta is None else self.eta

    @property
    def is_standard(self) -> bool:
        return self.eta is None and not self.priors


class Diagonal(Covariance):
    """Independent effects with half-normal SDs. Priors: ``"sd"`` or ``"variance"``."""

    prior_names = ("sd", "variance")


class Cholesky(Covariance):
    """Priors directly on Γ, where the covariance is ΓΓ' (Sheikh et al. 2021).

    Priors: ``"diagonal"`` (half-normal by default) and ``"off_diagonal"`` (normal).
    """

    prior_names = ("diagonal", "off_diagonal")


class InverseWishart(Covariance):
    """The conjugate prior of Pham et al. (2020), with a diagonal scale matrix.

    ``df`` defaults to the number of effects plus one. ``scale`` is that diagonal, as variances: one
    number or one per effect. By default it is (0.1 × natural unit)² for each standard effect.
    """

    df: float | None = None
    scale: float | Sequence[float] | None = None

    def check(self) -> None:
        if self.df is not None:
            require_positive("df", self.df)
        if self.scale is not None:
            for value in self.scale if isinstance(self.scale, tuple) else [self.scale]:
                require_positive("scale", value)
