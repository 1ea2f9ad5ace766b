"""The joint model again, uncentred and slowly, from raw tables and scipy.

It reads the fields of a spec whose knots and cuts are fixed, and calls none of pmjoint's methods.
Formulas may only add numeric columns.
"""

import itertools
from math import comb, factorial

import numpy as np
from scipy import integrate, special, stats

from tests.study import POSSIBLE

VALUE, SLOPE, AREA = 0, -1, 1
_SHARE, _WEIGHT = special.roots_sh_legendre(24)


def kind(component):
    return type(component).__name__


def columns(formula):
    return [name.strip() for name in formula.split("+") if name.strip()]


def power(t, degree, knot=None, order=VALUE):
    """t^degree or (t − knot)₊^degree; or its slope, or its area from zero."""
    if degree + order < 0:
        return 0 * t
    base = t ** (degree + order) if knot is None else (t > knot) * (t - knot) ** (degree + order)
    return base * factorial(degree) / factorial(degree + order)


def cardinal(t, knots, order=VALUE):
    """Natural splines that are 1 at one knot, from truncated powers."""

    def natural(t, order):
        last = power(t, 3, knots[-1], order)
        d = [(power(t, 3, knot, order) - last) / (knots[-1] - knot) for knot in knots[:-1]]
        lines = [power(t, 0, None, order), power(t, 1, None, order)]
        return np.column_stack([*lines, *(term - d[-1] for term in d[:-1])])

    return natural(t, order) @ np.linalg.inv(natural(np.array(knots), VALUE))


def curve(shape, t, order=VALUE):
    """The intercept and time terms: (time, term)."""
    degree = getattr(shape, "degree", int(kind(shape) in ("Linear", "Spline")))
    terms = [power(t, p, None, order) for p in range(degree + 1)]
    if kind(shape) == "PenalizedSpline":
        terms += [power(t, degree, knot, order) for knot in shape.knots]
    elif kind(shape) == "Spline":
        terms += list(cardinal(t, shape.knots, order).T[1:-1])
    elif kind(shape) == "Plateau":
        left = np.exp(-t / shape.time_scale)
        forms = {VALUE: 1 - left, SLOPE: left / shape.time_scale}
        terms.append(forms.get(order, t - shape.time_scale * (1 - left)))
    return np.column_stack(terms)


def feature(link, shape, t):
    t = np.maximum(t - link.lag, 0)
    if kind(link) == "Change":
        return curve(shape, t) - curve(shape, 0 * t)
    if kind(link) != "Area":
        return curve(shape, t, {"Value": VALUE, "Slope": SLOPE}[kind(link)])
    start = np.maximum(t - link.window, 0) if link.window else 0 * t
    area = curve(shape, t, AREA) - curve(shape, start, AREA)
    if not link.average:
        return area
    length = (t - start)[:, None]
    return np.where(length > 1e-7, area / np.maximum(length, 1e-7), curve(shape, t))


def log_baseline(baseline, values, t):
    if kind(baseline) == "Exponential":
        return np.log(values[0]) + 0 * t
    if kind(baseline) == "Weibull":
        return np.log(values[0] * values[1] * t ** (values[1] - 1))
    if kind(baseline) == "Gompertz":
        return np.log(values[0]) + values[1] * t
    if kind(baseline) == "Piecewise":
        return np.log(values[(t[:, None] > np.array(baseline.cuts)).sum(axis=1)])
    if kind(baseline) == "EarlyRisk":
        return values[0] + values[1] * np.maximum(1 - t / baseline.until, 0)
    # Even B-splines are differences of truncated powers.
    (low, high), p = baseline.span, baseline.degree
    x = (np.clip(t, low, high) - low) / (high - low) * (baseline.df - p)
    x = np.clip(x[:, None] + p - np.arange(baseline.df), 0, p + 1)
    bumps = sum((-1) ** j * comb(p + 1, j) * np.maximum(x - j, 0) ** p for j in range(p + 2))
    return bumps @ values / factorial(p)


def n_knot_terms(shape):
    return len(shape.knots) if kind(shape) == "PenalizedSpline" else 0


def n_terms(shape):
    return curve(shape, np.ones(1)).shape[1]


def random_columns(shape):
    size, plain = n_terms(shape), n_terms(shape) - n_knot_terms(shape)
    count = plain - 1 if shape.random == "all" else shape.random
    chosen = range(count) if isinstance(count, int) else count
    return [0, *(1 + term for term in chosen), *range(plain, size)]


def placement(marker, subject):
    """What each population coefficient adds to each term of the curve: (term, coefficient)."""
    shape = marker.trajectory
    eye, plain = np.eye(n_terms(shape)), n_terms(shape) - n_knot_terms(shape)
    parts = list(eye if getattr(shape, "population", False) else eye[:plain])
    parts += [eye[0] * subject[name] for name in columns(marker.covariates)]
    parts += [eye[j] * subject[name] for name in columns(shape.by) for j in range(1, plain)]
    return np.column_stack(parts)


class Oracle:
    """``parameters`` have the posterior's names. Subjects are positions in order of id.

    Baselines are the reference subject's, as in a posterior, unless ``at_zero``.
    """

    def __init__(self, spec, study, parameters, at_zero=False):
        self.spec, self.parameters, self.at_zero = spec, parameters, at_zero
        self.table = study.subjects.sort_values("id")
        self.subjects = self.table.to_dict("records")
        self.origin = self.table["entry"].min() if spec.origin is None else spec.origin
        self.end = self.table["exit"].max()
        self.markers, self.effects, self.visits, self.placed, self.q = {}, {}, {}, {}, 0
        for marker in spec.markers:
            name, count = marker.name, len(random_columns(marker.trajectory))
            self.markers[name], self.effects[name] = marker, slice(self.q, self.q + count)
            rows = study.visits[["id", "time", name]].dropna().to_numpy()
            self.visits[name] = [rows[rows[:, 0] == s["id"], 1:].T for s in self.subjects]
            self.placed[name] = [placement(marker, subject) for subject in self.subjects]
            self.q += count
        links = [link for hazard in spec.hazards for link in hazard.association]
        self.references = {a: self._reference(a) for a in links if kind(a) != "SharedEffects"}
        self.means = self.table.mean(numeric_only=True).to_dict()
        self.breaks = self._breaks(links)

    def _reference(self, link):
        """The feature of the least-squares curve at mean covariates, averaged over the visits."""
        shape, placed = self.markers[link.marker].trajectory, self.placed[link.marker]
        t, y = np.hstack(self.visits[link.marker])
        rows = np.repeat(placed, [v.shape[1] for v in self.visits[link.marker]], axis=0)
        rows[:, n_terms(shape) - n_knot_terms(shape) :] = 0
        coef = np.linalg.lstsq(np.einsum("vt,vtc->vc", curve(shape, t), rows), y)[0]
        return feature(link, shape, t).mean(axis=0) @ rows.mean(axis=0) @ coef

    def _varying_knots(self, link):
        return np.linspace(self.origin, self.end, 6 if link.varying is True else link.varying)

    def _breaks(self, links):
        times = []
        for baseline in (hazard.baseline for hazard in self.spec.hazards):
            times += [*getattr(baseline, "cuts", ()), getattr(baseline, "until", 0)]
            if kind(baseline) == "SplineHazard":
                times += list(np.linspace(*baseline.span, baseline.df - baseline.degree + 1))
        for link in self.references:
            knots = [0, *getattr(self.markers[link.marker].trajectory, "knots", ())]
            shifts = [link.lag, link.lag + (getattr(link, "window", 0) or 0)]
            times += [*np.add.outer(knots, shifts).ravel(), *self._varying_knots(link)]
        return np.unique(times)

    def state(self, name, i, b):
        """A subject's coefficients on the curve's terms, for effects (node, effect)."""
        state = np.tile(self.placed[name][i] @ self.parameters[f"{name}_coef"], (len(b), 1))
        state[:, random_columns(self.markers[name].trajectory)] += b[:, self.effects[name]]
        return state

    def log_hazard(self, i, k, b, t):
        """(node, time)."""
        hazard, subject = self.spec.hazards[k], self.subjects[i]
        values = np.asarray(self.parameters[f"{hazard.cause}_baseline"])
        if hazard.strata:
            levels = sorted({s[hazard.strata] for s in self.subjects})
            values = values.reshape(len(levels), -1)[levels.index(subject[hazard.strata])]
        total, reference = np.tile(log_baseline(hazard.baseline, values, t), (len(b), 1)), 0
        coef = self.parameters.get(f"{hazard.cause}_coef", ())
        for name, beta in zip(columns(hazard.covariates), coef, strict=True):
            total, reference = total + beta * subject[name], reference + beta * self.means[name]
        alphas = iter(self.parameters.get(f"{hazard.cause}_association", ()))
        for link in hazard.association:
            if kind(link) == "SharedEffects":
                total += sum(next(alphas) * e for e in b[:, self.effects[link.marker]].T)[:, None]
                continue
            shape, typical = self.markers[link.marker].trajectory, self.references[link]
            term = self.state(link.marker, i, b) @ feature(link, shape, t).T
            if link.varying:
                knots = self._varying_knots(link)
                total += cardinal(t, knots) @ [next(alphas) for _ in knots] * (term - typical)
            else:
                alpha = next(alphas)
                total, reference = total + alpha * term, reference + alpha * typical
            for name, gamma in zip(columns(link.by), alphas, strict=False):
                total += gamma * subject[name] * term
                reference += gamma * self.means[name] * typical
        return total if self.at_zero else total - reference

    def _inside(self, low, high):
        return self.breaks[(self.breaks > low) & (self.breaks < high)]

    def quad(self, i, k, b, low, high):
        """The cumulative hazard for one vector of effects, by adaptive quadrature."""

        def hazard(t):
            return np.exp(self.log_hazard(i, k, b[None], np.array([t]))).item()

        points = self._inside(low, high)
        return integrate.quad(hazard, low, high, points=points, epsabs=0, epsrel=1e-9, limit=200)[0]

    def cumulative(self, i, k, b, low, high):
        """``quad`` for many effects at once, by a dense fixed rule. Tests hold the two together."""
        if high <= low:
            return np.zeros(len(b))
        # In the root of time a Weibull hazard has no singularity to speak of.
        root = 10 if kind(self.spec.hazards[k].baseline) == "Weibull" else 1
        edges = np.unique([low, *self._inside(low, high), (low + high) / 2, high]) ** (1 / root)
        u = (edges[:-1, None] + np.diff(edges)[:, None] * _SHARE).ravel()
        weights = np.outer(np.diff(edges), _WEIGHT).ravel() * root * u ** (root - 1)
        return np.exp(self.log_hazard(i, k, b, u**root)) @ weights

    def log_survival(self, i, b, low, high):
        return -sum(self.cumulative(i, k, b, low, high) for k in range(len(self.spec.hazards)))

    def log_event(self, i, b):
        subject = self.subjects[i]
        hazards = [
            self.log_hazard(i, k, b, np.array([subject["exit"]]))[:, 0]
            for k, hazard in enumerate(self.spec.hazards)
            if hazard.cause in POSSIBLE[subject["cause"]]
        ]
        return np.logaddexp.reduce(hazards, axis=0) if hazards else np.zeros(len(b))

    def log_visits(self, i, b, seen=np.inf):
        total = np.zeros(len(b))
        for name, marker in self.markers.items():
            t, y = self.visits[name][i][:, self.visits[name][i][0] <= seen]
            mean = self.state(name, i, b) @ curve(marker.trajectory, t).T
            total += stats.norm.logpdf(y, mean, self.parameters[f"{name}_sigma"]).sum(axis=1)
        return total

    def log_effects(self, b):
        if not self.q:
            return np.zeros(len(b))
        covariance = stats.Covariance.from_cholesky(self.parameters["effect_chol"])
        return np.atleast_1d(stats.multivariate_normal.logpdf(b, np.zeros(self.q), covariance))

    def start(self, i):
        return self.subjects[i]["entry"] if self.spec.entry == "from_entry" else self.origin

    def conditional(self, i, b):
        """log p(outcome | effects, at risk at entry)."""
        subject = self.subjects[i]
        return self.log_event(i, b) + self.log_survival(i, b, subject["entry"], subject["exit"])

    def complete(self, i, b):
        """log p(visits, outcome, effects), before conditioning on entry."""
        before = self.log_survival(i, b, self.start(i), self.subjects[i]["entry"])
        return self.log_effects(b) + self.log_visits(i, b) + before + self.conditional(i, b)

    def grid(self, i, seen=np.inf, size=41):
        """Even nodes over ±7 SDs of the effects given the visits, and the log volume of a cell."""
        if not self.q:
            return np.zeros((1, 0)), 0.0
        factor, pull = np.asarray(self.parameters["effect_chol"]), np.zeros(self.q)
        precision = np.linalg.inv(factor @ factor.T)
        for name, marker in self.markers.items():
            t, y = self.visits[name][i][:, self.visits[name][i][0] <= seen]
            basis, own = curve(marker.trajectory, t), self.effects[name]
            z, sigma = basis[:, random_columns(marker.trajectory)], self.parameters[f"{name}_sigma"]
            precision[own, own] += z.T @ z / sigma**2
            pull[own] += (
                z.T @ (y - basis @ self.state(name, i, np.zeros((1, self.q)))[0]) / sigma**2
            )
        root = np.linalg.cholesky(np.linalg.inv(precision))
        axis = np.linspace(-7, 7, size)
        nodes = np.stack(np.meshgrid(*[axis] * self.q), axis=-1).reshape(-1, self.q)
        nodes = nodes[np.linalg.norm(nodes, axis=1) <= 7]
        volume = np.log(root.diagonal() * (axis[1] - axis[0])).sum()
        return np.linalg.solve(precision, pull) + nodes @ root.T, volume

    def log_entry(self, i):
        """The log chance of reaching entry."""
        if self.start(i) == self.subjects[i]["entry"]:
            return 0.0
        b, volume = self.grid(i, -np.inf)
        survival = self.log_survival(i, b, self.start(i), self.subjects[i]["entry"])
        return special.logsumexp(self.log_effects(b) + survival) + volume

    def joint(self, i):
        b, volume = self.grid(i)
        return special.logsumexp(self.complete(i, b)) + volume - self.log_entry(i)

    def sequential(self, i):
        entry, exit = self.subjects[i]["entry"], self.subjects[i]["exit"]
        times = {t for visits in self.visits.values() for t in visits[i][0] if entry < t < exit}
        total = 0.0
        for low, high in itertools.pairwise([entry, *sorted(times), exit]):
            b, _ = self.grid(i, low)
            known = self.log_effects(b) + self.log_visits(i, b, low)
            known += self.log_survival(i, b, self.start(i), low)
            following = self.log_survival(i, b, low, high) + (high == exit) * self.log_event(i, b)
            total += special.logsumexp(known + following) - special.logsumexp(known)
        return total
