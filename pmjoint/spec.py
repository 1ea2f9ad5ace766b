"""The description of a joint model, checked as far as it can be without data."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from pmjoint.arguments import choose, require_count, require_kind, require_positive
from pmjoint.components.associations import Association, Link, SharedEffects
from pmjoint.components.base import FrozenMap, Part
from pmjoint.components.baselines import Baseline
from pmjoint.components.covariances import LKJ, Covariance
from pmjoint.components.families import Family, Normal
from pmjoint.components.linearity import require_linear
from pmjoint.components.priors import Component, Prior
from pmjoint.components.trajectories import Curve, Trajectory
from pmjoint.data import check_formula, label_key, label_of, position_of
from pmjoint.description import Description, describe_spec
from pmjoint.errors import SpecError

MAX_CAUSES = 20
MAX_EFFECTS = 40


class Marker(Component):
    """A repeated measurement: the column ``name``, with a curve for each subject.

    ``covariates`` is a formula or a list of columns. A term ``offset(log(exposure))`` is added to
    the curve at each visit, with no coefficient; associations read the curve without it.
    ``priors`` may set ``"coef"``, ``"coef[age]"`` and any prior of the trajectory or family.
    """

    name: str
    trajectory: Trajectory
    covariates: str | Sequence[str] = ""
    family: Family = Normal()

    def check(self) -> None:
        require_kind("A marker's name", self.name, str, '"log_bili"')
        require_kind("A marker's trajectory", self.trajectory, Trajectory, "Linear()")
        require_kind("A marker's family", self.family, Family, "Normal()")
        if not type(self.family).__module__.startswith("pmjoint."):
            raise SpecError(
                "Families are compiled into the likelihood, so they cannot be subclassed."
            )
        self.normalise("covariates", check_formula(self.covariates, allow_offset=True))

    def valid_priors(self) -> tuple[str, ...]:
        names = ("coef", *self.trajectory.valid_priors(), *self.family.valid_priors())
        return tuple(dict.fromkeys(names))


class Hazard(Component):
    """The hazard of one cause.

    ``association`` is one association or a list. ``strata`` names a column whose levels each get
    their own baseline. ``priors`` may set ``"coef"``, ``"coef[age]"``, ``"association"`` and any
    prior of the baseline.
    """

    cause: Any
    baseline: Baseline
    covariates: str | Sequence[str] = ""
    association: Link | Sequence[Link] = ()
    strata: str | None = None

    def check(self) -> None:
        if not isinstance(self.cause, str | int | float):
            raise SpecError(f"A hazard's cause is one label from the data, not {self.cause!r}.")
        self.normalise("cause", label_of(self.cause))
        require_kind("A hazard's baseline", self.baseline, Baseline, "Piecewise(5)")
        self.normalise("covariates", check_formula(self.covariates))
        if not isinstance(self.association, tuple):
            self.normalise("association", () if self.association is None else (self.association,))
        for link in self.links:
            require_kind("An association", link, Link, 'Value("log_bili")')
        if self.strata is not None:
            require_kind("strata", self.strata, str, '"centre"')

    @property
    def links(self) -> tuple[Link, ...]:
        return self.association  # type: ignore[return-value]

    def valid_priors(self) -> tuple[str, ...]:
        own = ("coef",) * bool(self.covariates) + ("association",) * bool(self.links)
        return own + self.baseline.valid_priors()


class JointSpec(Part):
    """Markers, one hazard for each cause, and the covariance of the markers' random effects.

    ``entry`` matters under delayed entry. With ``"conditional"`` the hazard runs from ``origin``
    (by default the earliest entry) and the likelihood is conditioned on surviving to entry. With
    ``"from_entry"`` the hazard runs from each subject's entry, as in JMbayes2.

    ``common`` lists hazard terms that have one coefficient for all causes: covariates by column or
    label, and ``"association"`` for the associations. ``masking`` lets the chance that a cause is
    unknown depend on it: ``{"death": 2}`` gives deaths twice the odds of the causes not named, and
    a ``Prior`` may stand for the number.
    """

    markers: Sequence[Marker]
    hazards: Sequence[Hazard]
    covariance: Covariance = LKJ()
    entry: Literal["conditional", "from_entry"] = dataclasses.field(
        default="conditional", kw_only=True
    )
    origin: float | None = dataclasses.field(default=None, kw_only=True)
    common: Sequence[str] = dataclasses.field(default=(), kw_only=True)
    masking: Mapping[Any, float | Prior] = dataclasses.field(default=FrozenMap(), kw_only=True)

    def check(self) -> None:
        for name, kind, example in (
            ("markers", Marker, 'Marker("log_bili", Linear())'),
            ("hazards", Hazard, 'Hazard("death", Piecewise(5))'),
        ):
            if not isinstance(getattr(self, name), tuple):
                self.normalise(name, (getattr(self, name),))
            for part in getattr(self, name):
                require_kind(f"Each of the {name}", part, kind, example)
        require_kind("covariance", self.covariance, Covariance, "LKJ()")
        choose("entry", self.entry, ["conditional", "from_entry"])
        if self.origin is not None:
            require_positive("origin", self.origin, zero=True)
        require_count("The number of hazards", len(self.hazards), 1, MAX_CAUSES)
        _refuse_repeats("marker", [marker.name for marker in self.markers])
        _refuse_repeats("cause", [hazard.cause for hazard in self.hazards])

        self.normalise("common", (self.common,) if isinstance(self.common, str) else self.common)
        require_kind("masking", self.masking, Mapping, '{"death": 2.0}')
        masking = {self.causes[self.cause_index(c)]: odds for c, odds in self.masking.items()}
        self.normalise("masking", FrozenMap(masking))
        for odds in masking.values():
            if not isinstance(odds, Prior):
                require_positive("The relative odds of being masked", odds)
        if masking and len(masking) == len(self.causes):
            raise SpecError("masking gives odds relative to the causes left out: leave one out.")

        probe = _probe_times(self)
        shapes = {marker.name: marker.trajectory.resolve(probe) for marker in self.markers}
        n_effects = sum(1 + len(shape.random_terms()) for shape in shapes.values())
        require_count("The number of random effects", n_effects, 0, MAX_EFFECTS)
        for hazard in self.hazards:
            for link in hazard.links:
                choose(f"marker for the hazard of {hazard.cause!r}", link.marker, shapes)
            for name, shape in shapes.items():
                links = [link for link in hazard.links if link.marker == name]
                _refuse_collinear(hazard.cause, links, shape, probe)

    @property
    def causes(self) -> tuple[str, ...]:
        return tuple(hazard.cause for hazard in self.hazards)

    def survival_only(self) -> Self:
        """The same hazards with no markers: the null model of ΔDIC and ΔWAIC."""
        hazards = [
            hazard.replace(
                association=(),
                priors={k: v for k, v in hazard.priors.items() if not k.startswith("association")},
            )
            for hazard in self.hazards
        ]
        common = [name for name in self.common if name != "association"]
        return self.replace(markers=(), hazards=hazards, covariance=LKJ(), common=common)

    def with_marker(self, name: str, /, **changes: Any) -> Self:
        """A copy in which one marker has other fields, such as ``trajectory=Spline(3)``."""
        choose("marker", name, [marker.name for marker in self.markers])
        markers = [m.replace(**changes) if m.name == name else m for m in self.markers]
        return self.replace(markers=markers)

    def with_hazard(self, cause: Any, /, **changes: Any) -> Self:
        """A copy in which one cause's hazard has other fields, such as ``baseline=Weibull()``."""
        hazards, index = list(self.hazards), self.cause_index(cause)
        hazards[index] = hazards[index].replace(**changes)
        return self.replace(hazards=hazards)

    def cause_index(self, cause: Any) -> int:
        return position_of("cause", cause, self.causes)

    def _description(self) -> Description:
        return describe_spec(self)

    def __str__(self) -> str:
        return str(self._description())

    def _repr_html_(self) -> str:
        return self._description()._repr_html_()


def _refuse_repeats(what: str, labels: list[str]) -> None:
    keys = [label_key(label) for label in labels]
    for label, key in zip(labels, keys, strict=True):
        if keys.count(key) > 1:
            raise SpecError(f"The {what} {label!r} is in the spec twice.")


def _probe_times(spec: JointSpec) -> np.ndarray:
    """Stand-in visit times that reach well past every lag, window and knot in the spec."""
    parts = [marker.trajectory for marker in spec.markers]
    parts += [link for hazard in spec.hazards for link in hazard.links]  # type: ignore[misc]
    scales = [getattr(part, name, None) for part in parts for name in ("lag", "window")]
    scales += [k[-1] for part in parts if isinstance(k := getattr(part, "knots", 0), tuple)]
    return np.linspace(0, 4 * max(filter(None, scales), default=2.5), 201)


def _refuse_collinear(cause: str, links: list[Link], shape: Trajectory, probe: np.ndarray) -> None:
    """Each coefficient must weigh the random effects in its own way, or data cannot find it."""
    columns = [0, *(1 + term for term in shape.random_terms())]
    curve = Curve(shape)
    probe = probe[probe > max([getattr(link, "lag", 0) for link in links], default=0)]
    scale = np.abs(curve.value(probe)).max(axis=0)[columns] + 1e-300
    rows: list[np.ndarray] = []
    for index, link in enumerate(links):
        if isinstance(link, Association):
            weights = link.lagged_features(curve, probe)
            if weights.shape != (len(probe), 1 + shape.size()):
                raise SpecError(
                    f"The features of {link!r} must have the shape of curve.value(time)."
                )
            rows.append((weights[:, columns] / scale).ravel())
        elif isinstance(link, SharedEffects):
            rows += list(np.tile(np.eye(len(columns)), len(probe)))
        if not rows[-1].any():
            _blame_nonlinear([link], shape, probe)
            raise SpecError(
                f"{link!r} in the hazard of {cause!r} is the same for every subject under "
                f"{type(shape).__name__}, so its effect cannot be estimated. Use a trajectory with "
                "a random time term."
            )
        if not np.isfinite(rows[-1]).all():
            _blame_nonlinear([link], shape, probe)
            raise SpecError(f"The features of {link!r} must be finite at every time after zero.")
        unit = np.array(rows) / np.linalg.norm(rows, axis=1, keepdims=True)
        if np.linalg.matrix_rank(unit, tol=1e-9) < len(rows):
            _blame_nonlinear(links, shape, probe)
            others = ", ".join(map(repr, links[:index]))
            raise SpecError(
                f"{link!r} in the hazard of {cause!r} is collinear with {others}: under "
                f"{type(shape).__name__} they carry the same information. Keep one of them."
            )


def _blame_nonlinear(links: list[Link], shape: Trajectory, probe: np.ndarray) -> None:
    """Features that are not linear can look constant or collinear, and are then the real fault."""
    for link in links:
        if isinstance(link, Association):
            require_linear(link, shape, probe)
