"""``add_parameters``: the priors, and the population parameters under their names."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs

from pmjoint.arguments import choose
from pmjoint.components.base import FrozenMap
from pmjoint.components.priors import REAL
from pmjoint.design.hazards import HazardDesign
from pmjoint.design.reporting import (
    TRIANGLES,
    as_matrix,
    dimension,
    free_entries,
    own_factor,
    reported_terms,
    sds_and_correlations,
    stars,
)
from pmjoint.design.variables import reported, variable_labels
from pmjoint.errors import SpecError
from pmjoint.model.graphs import PYTHON, Made, Tensor, double_precision
from pmjoint.model.quantities import JITTER, ZERO
from pmjoint.model.requests import Requests, request_all
from pmjoint.model.transforms import Scaled
from pmjoint.model.variates import Variate, variates_of
from pmjoint.pilot.setup import Setup


class Parameters(NamedTuple):
    """What ``add_parameters`` returns. ``read`` has the variables that the likelihood reads, with Γ
    as a matrix. ``variates`` are the free variables that it added."""

    read: Mapping[str, Tensor]
    variates: list[Variate]
    requests: Requests
    given: tuple[str, ...]


def add_dimensions(setup: Setup) -> None:
    for name, terms in reported_terms(setup.design).items():
        if terms:
            pm.modelcontext(None).add_coord(dimension(name), terms)


@double_precision()
def add_parameters(
    setup: Setup, given: Mapping[str, Tensor | ArrayLike] | None = None
) -> Parameters:
    """Add the population parameters to the current model, with their priors.

    They are ``{marker}_coef`` and ``_sigma``; ``effect_sd``, ``effect_corr`` and ``effect_chol``
    (Γ); and ``{cause}_coef``, ``_association``, ``_association_star`` (α*) and ``_baseline``.
    ``given`` puts your own PyMC variable, or numbers, in the place of any of them.
    """
    design, writer = setup.design, _Writer(setup, request_all(setup), given or {})
    read = {
        name: writer.linear(name) for name in variable_labels(design) if name not in writer.hazards
    }
    if design.markers:
        read["effect_chol"] = writer.factor()
    for name, hazard in writer.hazards.items():
        read[name] = writer.association(name, hazard, read["effect_chol"])
    writer.refuse_unused()
    added = [variate for variate in writer.variates if variate.name in writer.added]
    return Parameters(FrozenMap(read), added, writer.requests, tuple(writer.given))


class _Writer:
    """Makes each variable when it is first needed, so that one that is given brings no prior."""

    def __init__(
        self, setup: Setup, requests: Requests, given: Mapping[str, Tensor | ArrayLike]
    ) -> None:
        self.design, self.requests, self.given = setup.design, requests, given
        self.model, self.variates = pm.modelcontext(None), variates_of(setup.design, requests)
        self.terms = reported_terms(setup.design) | dict.fromkeys(requests.scales)
        self.hazards = {f"{h.slug}_association": h for h in setup.design.hazards if h.links}
        self.added: set[str] = set()
        self._made: dict[str, Tensor] = {}
        self._quantities: dict[str, Tensor] = {}
        self._owner = {h: variate for variate in self.variates for h in variate.handles}
        for name in given:
            choose("parameter to give", name, self.terms)
        if clash := [name for name in given if name.removesuffix("_star") in requests.with_common]:
            raise SpecError(
                f"{clash[0]!r} has a term that is common to the causes. Drop common= from the spec, "
                "and use one variable of your own in each cause."
            )

    def refuse_unused(self) -> None:
        if unused := [name for name in self.given if name not in self._made]:
            raise SpecError(
                f"given has {unused[0]!r}, which the others in it leave with no effect."
            )

    def _define(self, name: str, default: Callable[[], Tensor]) -> Tensor:
        """A reported variable: the user's, a free one, or a deterministic."""
        if name in self._made:
            return self._made[name]
        dims = dimension(name) if self.terms[name] else None
        free = [variate for variate in self.variates if variate.name == name]
        if name in self.given:
            self._made[name] = self._adopt(name, dims)
        elif free:
            self._made[name] = self._draw(free[0])
        else:
            self._made[name] = pm.Deterministic(name, Made(name)(default()), dims=dims)
        return self._made[name]

    def _adopt(self, name: str, dims: str | None) -> Tensor:
        tensor, terms = self._as_tensor(name), self.terms[name]
        if self.model.named_vars.get(name) is self.given[name]:
            self.model.named_vars_to_dims[name] = (dims,) if dims else ()
            return tensor
        if name in self.model.named_vars:
            raise SpecError(f"The model has a variable {name!r} that is not the one given for it.")
        tensor = pt.broadcast_to(tensor, (len(terms),)) if terms and not tensor.ndim else tensor
        if any(not isinstance(source, Constant) for source in graph_inputs([tensor])):
            return pm.Deterministic(name, tensor, dims=dims)
        return pm.Data(name, tensor.eval(mode=PYTHON), dims=dims)

    def _as_tensor(self, name: str) -> Tensor:
        value, terms = self.given[name], self.terms[name]
        if hasattr(value, "keys"):
            raise SpecError(f"Give {name!r} as a tensor or list, in the order of {terms}.")
        tensor = pt.as_tensor_variable(value).astype(float)
        shape = tuple(tensor.shape.eval(mode="FAST_COMPILE").tolist())
        q = self.design.n_effects
        is_own = self.model.named_vars.get(name) is value
        if name in TRIANGLES and shape == (q, q) and self.design.correlated.all() and not is_own:
            entries = tensor[free_entries(self.design, name)]
            self._refuse_other_matrix(name, tensor, entries)
            return entries
        if shape != ((len(terms),) if terms else ()) and (shape or is_own):
            wanted = f"one value for each of {terms}" if terms else "one number"
            raise SpecError(f"{name!r} needs {wanted}, and the one given has the shape {shape}.")
        return tensor

    def _refuse_other_matrix(self, name: str, matrix: Tensor, entries: Tensor) -> None:
        """Only the lower triangle is read, so an upper factor or a covariance would pass unseen."""
        with suppress(NotImplementedError):  # a flat prior has no draws
            rebuilt = as_matrix(self.design, name, entries)
            if not np.allclose(*pm.draw([matrix, rebuilt], random_seed=0, mode=PYTHON)):
                kind = "lower triangular" if name == "effect_chol" else "a correlation matrix"
                raise SpecError(f"The {name!r} that was given is not {kind}.")

    def _draw(self, variate: Variate) -> Tensor:
        rows = [self.requests.table.rows[handle] for handle in variate.handles]

        def column(values: list[float]) -> np.ndarray:
            return np.array(values[0] if len(set(values)) == 1 else values, float)

        prior = rows[0].prior
        options: dict[str, object] = {
            key: column([r.prior.parameters[key] for r in rows]) for key in prior.parameters
        }
        if variate.terms:
            self.model.add_coord(variate.dims, variate.terms)
            options |= {"dims": variate.dims, "shape": len(rows)}
        if prior.distribution in REAL and rows[0].shrinking is None:
            options["default_transform"] = Scaled(column([JITTER * row.unit for row in rows]))
        self.added.add(variate.name)
        return getattr(pm, prior.distribution)(variate.name, **options)

    def _values(self, variate: Variate) -> Tensor:
        """A variate's quantities, as a vector."""
        if variate.name not in self._quantities:
            drawn = (
                self._define(variate.name, pt.scalar)
                if variate.is_reported
                else self._draw(variate)
            )
            table, drawn = self.requests.table, pt.atleast_1d(drawn)
            self._quantities[variate.name] = table.from_variates(variate.handles, drawn, self)
        return self._quantities[variate.name]

    def take(self, handles: np.ndarray) -> Tensor:
        owners = {self._owner[h].name: self._owner[h] for h in handles.flat if h != ZERO}
        order = [handle for variate in owners.values() for handle in variate.handles]
        parts = [self._values(variate) for variate in owners.values()]
        if (handles == ZERO).any():
            order, parts = [*order, ZERO], [*parts, pt.zeros(1)]
        values = pt.concatenate(parts) if len(parts) > 1 else parts[0]
        if handles.tolist() == order:
            return values
        return values[np.vectorize(order.index)(handles)]

    def constant(self, values: np.ndarray) -> Tensor:
        return pt.constant(values.astype(float))

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def lower_inverse(self, matrix: Tensor) -> Tensor:
        return pt.linalg.solve_triangular(matrix, np.eye(self.design.n_effects), lower=True)

    def _part(self, name: str) -> Tensor:
        """A variable's part of the likelihood's vector, as far as it is linear."""
        at, requests = self.design.slices[name], self.requests
        part = pt.constant(requests.constant[at])
        for matrix, function in (requests.plain[at], pt.as_tensor), (requests.logged[at], pt.log):
            if len(used := np.flatnonzero(matrix.any(axis=0))):
                part += matrix[:, used] @ function(self.take(used))
        return part

    def linear(self, name: str) -> Tensor:
        return self._define(name, lambda: reported(self.design, name, self._part(name)))

    def factor(self) -> Tensor:
        """Γ. It follows from the SDs and correlations, so that either can be replaced."""
        design, covariance = self.design, self.requests.covariance
        assert covariance is not None

        def sds() -> Tensor:
            if covariance.sd_handles is None:
                return sds_and_correlations(covariance.root(self))[0]
            return self.take(covariance.sd_handles)

        def correlations() -> Tensor:
            is_mixed = covariance.sd_handles is None
            root = covariance.root(self) if is_mixed else covariance.correlation_root(self)
            return sds_and_correlations(root)[1][free_entries(design, "effect_corr")]

        def entries() -> Tensor:
            factor = self._define("effect_sd", sds)
            if "effect_corr" not in self.terms:
                return factor
            matrix = as_matrix(design, "effect_corr", self._define("effect_corr", correlations))
            return (factor[:, None] * pt.linalg.cholesky(matrix))[
                free_entries(design, "effect_chol")
            ]

        factor = as_matrix(design, "effect_chol", self._define("effect_chol", entries))
        if "effect_sd" not in self._made:  # Γ was given
            derived_sds, matrix = sds_and_correlations(factor)
            self._derive("effect_sd", derived_sds)
            self._derive("effect_corr", matrix[free_entries(design, "effect_corr")])
        return factor

    def _derive(self, name: str, values: Tensor) -> None:
        """Report a variable that the likelihood does not read."""
        if name in self.terms and name not in self._made and name not in self.given:
            pm.Deterministic(name, values, dims=dimension(name))

    def association(self, name: str, hazard: HazardDesign, factor: Tensor) -> Tensor:
        """α, of which the shared effects' may follow from α*."""
        design, star = self.design, f"{name}_star"
        handles = self.requests.stars[design.spec.cause_index(hazard.spec.cause)]
        by_link = [handles[link.marker.effects] for link in hazard.shared]
        is_star_first = star in self.given or all((own != ZERO).all() for own in by_link)

        def alphas() -> Tensor:
            is_all_stars = is_star_first and len(hazard.shared) == len(hazard.links)
            values = pt.zeros(len(hazard.association_labels)) if is_all_stars else self._part(name)
            first = 0
            for link, own in zip(hazard.shared, by_link, strict=True):
                if is_star_first:
                    whole = self._define(star, lambda: self.take(np.concatenate(by_link)))
                    own_stars, first = whole[first : first + len(own)], first + len(own)
                elif (own != ZERO).all():
                    own_stars = self.take(own)
                else:
                    continue
                lower = own_factor(design, link.marker, factor)
                values = values[link.terms].set(pt.linalg.solve_triangular(lower.T, own_stars))
            return values

        association = self._define(name, alphas)
        if hazard.shared:
            self._derive(star, stars(design, hazard, association, factor))
        return association
