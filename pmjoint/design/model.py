"""A spec with everything that it learnt from the training data, and nothing about any subject."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from pmjoint.components.associations import Association
from pmjoint.components.base import from_record, to_record
from pmjoint.data import Coding, Layout
from pmjoint.design.arrays import Array, namespace
from pmjoint.design.cohort import Cohort
from pmjoint.design.effects import Group, subject_group
from pmjoint.design.hazards import HazardDesign
from pmjoint.design.markers import MarkerDesign, offset_formula, trials_formula
from pmjoint.errors import SpecError
from pmjoint.spec import JointSpec


@dataclass(frozen=True)
class Design:
    """``span`` is the follow-up. ``centres`` has each marker's mean and SD on its link scale, and
    ``references`` the typical value of each hazard's associations; with ``means`` they define the
    reference subject. ``changing`` says where the formulas whose covariates change find them.

    The likelihood's parameters are one vector, in the user's units, laid out by ``slices``.
    """

    spec: JointSpec
    layout: Layout
    codings: dict[str, Coding]
    means: dict[str, np.ndarray]
    strata: dict[str, tuple[str, ...]]
    centres: tuple[tuple[float, float], ...]
    references: tuple[tuple[float, ...], ...]
    span: tuple[float, float]
    changing: dict[str, str]

    @cached_property
    def slugs(self) -> list[str]:
        """Legal, distinct variable names for the markers, then the causes."""
        slugs = ["effect", "masking"]
        for label in [*(marker.name for marker in self.spec.markers), *self.spec.causes]:
            stem = re.sub(r"\W+", "_", label).strip("_")[:60] or "unnamed"
            options = (stem + f"_{n}" * (n > 1) for n in range(1, len(slugs) + 2))
            slugs.append(next(slug for slug in options if slug not in slugs))
        return slugs[2:]

    @cached_property
    def markers(self) -> list[MarkerDesign]:
        designs: list[MarkerDesign] = []
        state = effect = 0
        for spec, slug, centre in zip(self.spec.markers, self.slugs, self.centres, strict=False):
            time = self.layout.time or "time"
            drifts = spec.covariates in self.changing
            designs.append(
                MarkerDesign(spec, slug, time, self.codings, *centre, drifts, state, effect)
            )
            state, effect = state + len(designs[-1].state), effect + len(designs[-1].random)
        return designs

    @cached_property
    def group(self) -> Group:
        """The subjects' random effects."""
        return subject_group(self.spec, self.markers)

    @cached_property
    def hazards(self) -> list[HazardDesign]:
        markers = {marker.spec.name: marker for marker in self.markers}
        return [
            HazardDesign(
                spec, slug, self.codings, self.means, references,
                self.strata.get(spec.strata or "", ()), markers, self.group, self.span,
                spec.covariates in self.changing,
            )
            for spec, slug, references in zip(
                self.spec.hazards, self.slugs[len(markers) :], self.references, strict=True
            )
        ]  # fmt: skip

    @property
    def effect_labels(self) -> list[str]:
        return self.group.labels

    @property
    def n_effects(self) -> int:
        return len(self.group.effects)

    @property
    def smoothed(self) -> np.ndarray:
        return self.group.smoothed

    @property
    def correlated(self) -> np.ndarray:
        return self.group.correlated

    @property
    def effect_of(self) -> np.ndarray:
        return self.group.effect_of

    @property
    def placing(self) -> np.ndarray:
        return self.group.placing

    @cached_property
    def slices(self) -> dict[str, np.ndarray]:
        """The positions of each block. A family's parameters and the masking odds are logs,
        ``baseline`` holds the coefficients of the log hazard, and ``precision`` is Γ⁻¹ by rows."""
        sizes: dict[str, int] = {}
        for marker in self.markers:
            sizes[f"{marker.slug}_coef"] = len(marker.labels)
            sizes |= {f"{marker.slug}_{n}": len(e.labels or "1") for n, e in marker.extras.items()}
        for hazard in self.hazards:
            sizes[f"{hazard.slug}_coef"] = len(hazard.labels)
            sizes[f"{hazard.slug}_association"] = len(hazard.association_labels)
            sizes[f"{hazard.slug}_baseline"] = len(hazard.baseline_labels)
        sizes["masking_odds"] = len(self.hazards) * bool(self.spec.masking)
        sizes["precision"] = self.n_effects**2
        ends = np.cumsum(list(sizes.values()))
        return dict(zip(sizes, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))

    @property
    def is_gaussian(self) -> bool:
        """Whether every marker is, so that no visit needs a term in the kernel."""
        return all(marker.is_gaussian for marker in self.markers)

    @property
    def n_parameters(self) -> int:
        return sum(map(len, self.slices.values()))

    def at(self, part: MarkerDesign | HazardDesign, name: str) -> np.ndarray:
        return self.slices[f"{part.slug}_{name}"]

    def piece_parameters(self, hazard: HazardDesign) -> np.ndarray:
        return np.r_[self.at(hazard, "association"), self.at(hazard, "coef")]

    def extras(self, marker: MarkerDesign, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """A family's own parameters, shaped to broadcast against (..., visit)."""
        values = {name: np.exp(parameters[..., self.at(marker, name)]) for name in marker.extras}
        return {n: v[..., None, :] if marker.extras[n].labels else v for n, v in values.items()}

    def states(
        self, cohort: Cohort, parameters: Array, effects: Array, offsets: Array | None = None
    ) -> Array:
        """Every state column, (..., subject, column), from effects (..., subject, effect)."""
        if isinstance(offsets, np.ndarray) and not offsets.size:
            offsets = None
        curves = []
        for index, marker in enumerate(self.markers):
            added = None if offsets is None else offsets[..., index]
            curves.append(
                marker.states(cohort, parameters[..., self.at(marker, "coef")], effects, added)
            )
        bare = effects[..., self.group.bare]
        return namespace(parameters, effects).concatenate([*curves, bare], axis=-1)

    @cached_property
    def _fingerprint(self) -> list[float]:
        """Numbers that change if a component's code does."""
        time = self.span[1] * np.linspace(0.013, 1, 23)
        matrices = [marker.curve.value(time) for marker in self.markers]
        for hazard in self.hazards:
            matrices.append(hazard.spec.baseline.dense_basis(time))
            matrices += [
                link.lagged_features(marker.curve, time)
                for link, marker, *_ in hazard.links
                if isinstance(link, Association)
            ]
        return [float(np.abs(m).ravel() @ np.sqrt(np.arange(1, m.size + 1))) for m in matrices]

    def to_record(self) -> dict[str, Any]:
        return {
            "spec": to_record(self.spec),
            "layout": self.layout.to_record(),
            "codings": [coding.to_record() for coding in self.codings.values()],
            "means": [self.means[formula].tolist() for formula in self.codings],
            "strata": self.strata,
            "centres": self.centres,
            "references": self.references,
            "span": self.span,
            "changing": self.changing,
            "slugs": self.slugs,
            "fingerprint": self._fingerprint,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        codings = [Coding.from_record(coding) for coding in record["codings"]]
        design = cls(
            from_record(record["spec"]),
            Layout.from_record(record["layout"]),
            {coding.formula: coding for coding in codings},
            {c.formula: np.array(m, float) for c, m in zip(codings, record["means"], strict=True)},
            {name: tuple(levels) for name, levels in record["strata"].items()},
            tuple(map(tuple, record["centres"])),
            tuple(map(tuple, record["references"])),
            tuple(record["span"]),
            dict(record["changing"]),
        )
        if not np.allclose(design._fingerprint, record["fingerprint"], rtol=1e-8, atol=0):
            raise SpecError(
                "A trajectory, baseline or association is not defined as it was when this fit was "
                "made. Restore that class, or fit again."
            )
        return design


def formulas(spec: JointSpec) -> list[str]:
    found = []
    for marker in spec.markers:
        found += [marker.covariates, marker.trajectory.by]
        found += [trials_formula(marker), offset_formula(marker)]
    for hazard in spec.hazards:
        found += [hazard.covariates, *(getattr(link, "by", "") for link in hazard.links)]
    return list(dict.fromkeys(map(str, ["", *found])))


def offset_formulas(spec: JointSpec) -> list[str]:
    return list(dict.fromkeys(filter(None, map(offset_formula, spec.markers))))
