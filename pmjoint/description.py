"""Specs and models in words: equations and priors, as text or as escaped HTML."""

from dataclasses import dataclass
from html import escape
from typing import Any

from pmjoint.components.associations import Association
from pmjoint.components.covariances import LKJ, Cholesky, InverseWishart
from pmjoint.components.priors import Prior, key_name
from pmjoint.data.formula import offsets_of, without_offsets


@dataclass(frozen=True, repr=False)
class Description:
    """Titled lists of (what, text) lines."""

    sections: list[tuple[str, list[tuple[str, str]]]]

    def __repr__(self) -> str:
        lines = []
        for title, rows in self.sections:
            width = max((len(what) for what, _ in rows), default=0)
            lines += [title, *(f"  {what:<{width}}  {text}" for what, text in rows)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        left, lines = 'style="text-align:left"', []
        for title, rows in self.sections:
            lines.append(f'<tr><th colspan="2" {left}>{escape(title)}</th></tr>')
            lines += [
                f"<tr><td {left}>{escape(what)}</td><td {left}>{escape(text)}</td></tr>"
                for what, text in rows
            ]
        # The classes stop notebooks from reading a label's dollar signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(lines)}</table>'


def describe_spec(spec: Any, priors: bool = True) -> Description:
    """The equations, with the user's priors and the rules by which data will scale the others."""
    sections = []
    for marker in spec.markers:
        mean = f"{_bare(marker.trajectory)} in time, with random effects b"
        scale = marker.family.link
        offsets = "".join(f" + offset({part.text})" for part in offsets_of(marker.covariates))
        rows = [
            (
                "y(t)",
                f"{_bare(marker.family)} around m(t){offsets}"
                + f", on the {scale} scale" * (scale != "identity"),
            )
        ]
        rows += [("m(t)", " + ".join(filter(None, [mean, without_offsets(marker.covariates)])))]
        defaults = {
            "coef": "Normal(0, 2.5 sd(y) / sd(term)); mean level Normal(mean(y), 2.5 sd(y))",
        }
        defaults |= {name: extra.rule for name, extra in marker.family.extras(1.0).items()}
        others = {
            "smoothing": "HalfNormal(2.5 sd(y) / sd(term))",
            "population_smoothing": "Gamma(2, 0.8 sd(term) / sd(y))",
        }
        defaults |= {key: text for key, text in others.items() if key in marker.valid_priors()}
        given = {**marker.trajectory.priors, **marker.family.priors, **marker.priors}
        sections.append((f"Marker {marker.name}", rows + _priors(defaults, given) * priors))
    for hazard in spec.hazards:
        terms = ["log h0(t)", hazard.covariates, *(_bare(link) for link in hazard.links)]
        within = f" within {hazard.strata}" if hazard.strata else ""
        rows = [("log h(t)", " + ".join(filter(None, terms)))]
        rows += [("h0(t)", f"{_bare(hazard.baseline)}{within}, at the reference subject")]
        defaults = {"level": "Normal(log crude rate, 5)"}
        defaults |= {k: text for k, text in _BASELINE.items() if k in hazard.valid_priors()}
        if hazard.covariates:
            defaults["coef"] = "Normal(0, 2.5 / sd(term at risk))"
        given = {**hazard.baseline.priors, **hazard.priors}
        for link in hazard.links:
            name = link.label() if isinstance(link, Association) else f"α*({link.marker})"
            scale = "2.5 / sd(term at risk)" if isinstance(link, Association) else "2.5"
            defaults |= (
                {} if "association" in given or link.priors else {name: f"Normal(0, {scale})"}
            )
            given |= {f"{key} of {name}": prior for key, prior in link.priors.items()}
        sections.append((f"Hazard of {hazard.cause}", rows + _priors(defaults, given) * priors))
    if spec.markers:
        rows = [("b", f"Normal(0, ΓΓ') with {_bare(spec.covariance)}")]
        given = dict(spec.covariance.priors)
        sections.append(
            ("Random effects", rows + _priors(_spread(spec.covariance), given) * priors)
        )
    shared = [("common to all causes", ", ".join(spec.common))] * bool(spec.common)
    shared += [
        (f"odds that {cause} is masked", f"× {odds}") for cause, odds in spec.masking.items()
    ]
    return Description(sections + [("Between causes", shared)] * bool(shared))


def _spread(covariance: Any) -> dict[str, str]:
    scale = "2.5 sd(y) / sd(term)"
    if isinstance(covariance, InverseWishart):
        return {}
    if isinstance(covariance, Cholesky):
        return {"diagonal": f"HalfNormal({scale})", "off_diagonal": f"Normal(0, {scale})"}
    correlation = (
        {"corr": f"LKJ({covariance.concentration:g})"} if isinstance(covariance, LKJ) else {}
    )
    return {"sd": f"HalfNormal({scale})", **correlation}


_REPLACES = {
    "variance": ("sigma", "sd"),
    "smoothing_variance": ("smoothing",),
    "rate": ("level",),
    "log_rate": ("level",),
    "baseline": ("level", "smoothing"),
}
_BASELINE = {
    "smoothing": "Gamma(2, 4)",
    "shape": "Gamma(1.5, 0.5 min(1, sd(log time)))",
    "growth": "Normal(0, 2.5 / sd(time))",
}


def _priors(defaults: dict[str, str], given: dict[str, Any]) -> list[tuple[str, str]]:
    replaced = {name for key in given if key == key_name(key) for name in _REPLACES.get(key, ())}
    shown = {name: text for name, text in defaults.items() if name not in replaced}
    shown |= {key: str(p) if isinstance(p, Prior) else repr(p) for key, p in given.items()}
    return [(name, f"~ {text}") for name, text in shown.items()]


def _bare(component: Any) -> str:
    text = repr(component.replace(priors={}))
    return text if len(text) <= 100 else f"{text[:96]}...)"
