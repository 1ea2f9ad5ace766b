"""Read a fit's description of itself."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pmjoint.arguments import choose, require_count
from pmjoint.components.base import REGISTRY
from pmjoint.description import Description, describe_spec
from pmjoint.design.cohort import Cohort
from pmjoint.design.markers import MarkerDesign
from pmjoint.design.model import Design
from pmjoint.design.record import RECORD, decode, read_cohort
from pmjoint.design.reporting import TRIANGLES, as_matrix, dimension, free_entries, reported_terms
from pmjoint.design.variables import defining_names, parameter_vector
from pmjoint.errors import FitError
from pmjoint.kernel.calls import NONE
from pmjoint.model.built import Inventory
from pmjoint.spec import JointSpec


@lru_cache(maxsize=16)
def _read_design(record: bytes, classes: tuple[Any, ...]) -> Design:
    """``classes`` is only part of the key, so that redefining a component is noticed."""
    return Design.from_record(decode(np.frombuffer(record, np.uint8))["design"])


class Fit:
    """A view of a DataTree as a design, a cohort and draws of the likelihood's parameters."""

    def __init__(self, idata: xr.DataTree) -> None:
        groups = idata.children if isinstance(idata, xr.DataTree) else {}
        if "posterior" not in groups or RECORD not in groups.get("constant_data", ()):
            raise FitError(
                "This is not a pmjoint fit. Pass the whole DataTree that sample returned, with its "
                "posterior and constant_data groups."
            )
        self.idata, self.posterior = idata, idata["posterior"].to_dataset()
        if not {"chain", "draw"} <= set(self.posterior.dims):
            raise FitError("The posterior needs its chain and draw dimensions: select with lists.")
        values = idata["constant_data"][RECORD].to_numpy().astype(np.uint8)
        self.record = decode(values)
        self.design = _read_design(values.tobytes(), tuple(REGISTRY.values()))  # type: ignore[arg-type]
        self.shape = (self.posterior.sizes["chain"], self.posterior.sizes["draw"])
        self.n_draws = self.shape[0] * self.shape[1]
        self.posterior = self.posterior.assign(self._held()).assign(self._free_entries())

    def _held(self) -> dict[str, xr.DataArray]:
        """The parameters that are held at numbers, as by ``pm.do``, as if they had been drawn."""
        data, draws = self.idata["constant_data"], self.posterior[["chain", "draw"]]
        held, terms = {}, reported_terms(self.design)
        for name in (name for name in terms if name in data and name not in self.posterior):
            array = data[name] if terms[name] else data[name].squeeze(drop=True)
            held[name] = array.broadcast_like(draws).transpose("chain", "draw", ...)
        return held

    def _free_entries(self) -> dict[str, xr.DataArray]:
        """Format 1 stored whole matrices, constants and all."""
        entries, labels = {}, np.array(self.design.effect_labels)
        for name in TRIANGLES if self.record["format"] == 1 else ():
            if name in self.posterior and "effect_bis" in self.posterior[name].dims:
                dim, cells = dimension(name), free_entries(self.design, name)
                rows, columns = (xr.DataArray(labels[at], dims=dim) for at in cells)
                array = self.posterior[name].sel(effect=rows, effect_bis=columns)
                terms = np.array(reported_terms(self.design).get(name, []), str)
                entries[name] = array.drop_vars(["effect", "effect_bis"]).assign_coords(
                    {dim: terms}
                )
        return entries

    @cached_property
    def cohort(self) -> Cohort:
        if "pmjoint_follow_up" not in self.idata["constant_data"]:
            raise FitError("This needs the patients' data, and the fit was saved without them.")
        data = self.idata["constant_data"].to_dataset()
        ids = data["subject"].to_numpy()
        cohort = read_cohort(self.design, ids if ids.dtype.kind == "i" else ids.astype(str), data)
        if not np.array_equal(data["pmjoint_position"], np.arange(len(cohort.exit))):
            raise FitError("This fit's subjects have been reordered or cut. Pass the whole fit.")
        return cohort

    def values(self, name: str) -> np.ndarray:
        """(chain, draw, ...), with its terms in the design's order whatever the user has selected."""
        if name not in self.posterior:
            raise FitError(f"The posterior has no {name!r}. Keep all of pmjoint's variables in it.")
        array = self.posterior[name].transpose("chain", "draw", ...)
        labels = reported_terms(self.design).get(name)
        if labels and any(array[dim].to_numpy().tolist() != labels for dim in array.dims[2:]):
            raise FitError(f"The terms of {name!r} have been reordered or cut. Pass the whole fit.")
        return array.to_numpy()

    @cached_property
    def parameters(self) -> np.ndarray:
        """(chain, draw, parameter)."""
        values = {name: self.values(name) for name in defining_names(self.design)}
        if self.design.markers:
            values["effect_chol"] = as_matrix(self.design, "effect_chol", values["effect_chol"])
        return parameter_vector(self.design, values)

    def element(self, name: str, index: int) -> np.ndarray:
        """(chain, draw), of a vector or of a single number."""
        return self.values(name).reshape(*self.shape, -1)[..., index]

    @cached_property
    def centre(self) -> np.ndarray:
        return self.parameters.mean(axis=(0, 1))

    def spread(self, count: int) -> np.ndarray:
        """``count`` draws from all over the chains: (draw, parameter)."""
        flat = self.parameters.reshape(self.n_draws, -1)
        return flat[np.linspace(0, self.n_draws - 1, count).astype(int)]

    @property
    def orders(self) -> tuple[int, ...]:
        return tuple(
            np.atleast_1d(self.posterior.attrs.get("time_orders", self.record["orders"])).tolist()
        )

    def marker(self, name: str | None) -> MarkerDesign:
        """The marker of that name; with None, the only one."""
        markers = {marker.spec.name: marker for marker in self.design.markers}
        name = next(iter(markers)) if name is None and len(markers) == 1 else name
        choose("marker", name, markers)
        return markers[str(name)]

    def thinned(self, at_least: int) -> np.ndarray:
        """Evenly spaced positions in each chain that give at least so many draws in all."""
        require_count("draws", at_least, 1, 10**9)
        per_chain = min(-(-at_least // self.shape[0]), self.shape[1])
        return np.arange(per_chain) * self.shape[1] // per_chain

    def draws(self, positions: np.ndarray) -> np.ndarray:
        """(chain × position, parameter)."""
        return self.parameters[:, positions].reshape(-1, self.design.n_parameters)

    def of_subjects(
        self, name: str, positions: np.ndarray, subjects: np.ndarray | slice
    ) -> np.ndarray:
        """(chain × position, subject, ...). Only those subjects' draws are copied."""
        values = self.values(name)[:, :, subjects][:, positions]
        return values.reshape(self.shape[0] * len(positions), *values.shape[2:])

    def offsets(
        self, positions: np.ndarray, subjects: np.ndarray | slice = slice(None)
    ) -> np.ndarray | None:
        """The user's added terms, if any: (chain × position, subject, marker or cause)."""
        if not (added := self.record["added_terms"]):
            return None
        terms = {name: self.of_subjects(name, positions, subjects) for name in added}
        zero = np.zeros_like(terms[added[0]])
        return np.stack([terms.get(f"{slug}_added", zero) for slug in self.design.slugs], axis=-1)

    @cached_property
    def typical_offsets(self) -> np.ndarray:
        offsets = self.offsets(self.thinned(100))
        return NONE if offsets is None else offsets.mean(axis=0)

    def coords(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "chain": self.posterior["chain"].to_numpy(),
            "draw": self.posterior["draw"].to_numpy()[positions],
        }


def describe(fit: JointSpec | pm.Model | xr.DataTree) -> Description:
    """The equations of a model or fit, and every prior with the numbers that the data gave it.

    A spec has no data yet, so it gives the rules for those numbers.
    """
    if isinstance(fit, JointSpec):
        return describe_spec(fit)
    if isinstance(fit, pm.Model) and RECORD in fit.named_vars:
        return Inventory(fit).describe()
    return Description(Fit(fit).record["description"])
