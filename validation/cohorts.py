"""Simulated cohorts of many ordinary kinds, drawn with NumPy and SciPy alone.

Everything is drawn on a clock of years since the origin, and then put on the data set's own scale.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import integrate, interpolate, optimize, special

OPTIONS = {
    "scale": ["years", "days", "age"],
    "trajectory": ["level", "line", "line by arm", "quadratic", "cubic", "spline", "broken"],
    "association": ["value", "slope", "value and slope", "area", "lagged", "shared"],
    "family": ["normal"] * 4
    + ["limited", "student", "binary", "rare", "poisson", "overdispersed", "gamma", "beta", "ordinal"],
    "baseline": ["exponential", "weibull", "gompertz", "piecewise", "spline"],
    "visits": ["regular", "irregular", "few", "early"],
    "outlier": ["none"] * 4 + ["marker", "covariate", "covariate"],
    "causes": ["one", "two", "two, some unknown"],
}  # fmt: skip
SCALES = {"years": (0, 1), "days": (0, 365.25), "age": (65, 1)}  # the origin, and units to a year
FOLLOW_UP, LAST_ENTRY, LAG, WINDOW, DETECTED = 8.0, 10.0, 1.0, 3.0, -0.3
LEAST_EVENTS = 50
_STEP = 0.02  # years, of the grid on which hazards are summed

type Truth = dict[str, tuple[float, float]]  # the rows of ``Cohort.truth``


class Kind(NamedTuple):
    scale: str
    trajectory: str
    association: str
    family: str
    baseline: str
    visits: str
    outlier: str
    causes: str
    n: int

    @property
    def cause_names(self) -> list[str]:
        return ["a"] if self.causes == "one" else ["a", "b"]

    @property
    def last_entry(self) -> float:
        return LAST_ENTRY * (self.scale == "age")

    @property
    def knots(self) -> np.ndarray:
        """Of a curved trajectory, the outer two included."""
        return np.linspace(0, self.last_entry + FOLLOW_UP / (2 if self.visits == "early" else 1), 4)

    @property
    def cuts(self) -> np.ndarray:
        return (self.last_entry + FOLLOW_UP) * np.array([0.2, 0.4, 0.65])

    def clock(self, years: np.ndarray) -> np.ndarray:
        origin, unit = SCALES[self.scale]
        return origin + unit * years


class Cohort(NamedTuple):
    """``truth`` has a row for each coefficient and association, under the labels of ``summary``:
    its ``value``, and the SD of its term between subjects (``spread``)."""

    kind: Kind
    visits: pd.DataFrame
    subjects: pd.DataFrame
    truth: pd.DataFrame


def kind_of(number: int) -> Kind:
    """Options at random, bar combinations that no data could identify."""
    rng = np.random.default_rng([number, 0])
    while True:
        chosen = {name: str(rng.choice(options)) for name, options in OPTIONS.items()}
        kind = Kind(**chosen, n=int(np.exp(rng.uniform(np.log(200), np.log(1_000)))))
        # Only heavy tails allow for a wild value, so that outlier brings its family.
        kind = kind._replace(family="student") if kind.outlier == "marker" else kind
        # A few ones among zeros say nothing of a subject's own slope.
        kind = kind._replace(trajectory="level") if kind.family == "rare" else kind
        needs_slope = "slope" in kind.association
        curved = kind.trajectory in ("quadratic", "broken")
        coarse = kind.family in ("binary", "rare", "ordinal")
        if not (
            (kind.trajectory == "level" and needs_slope)
            or (curved and (coarse or kind.visits == "few"))
            or (kind.trajectory == "broken" and kind.association == "shared")
        ):
            return kind


class _Curves:
    """Each subject's curve: a mean in time and by arm, plus random effects."""

    def __init__(self, kind: Kind, n: int, arm: np.ndarray, rng: np.random.Generator) -> None:
        self.kind, self.arm, end = kind, arm, kind.knots[-1]
        self.size = 2.0 if kind.family in ("binary", "rare", "ordinal") else 1.0
        self.size = 0.6 if kind.family in ("poisson", "overdispersed", "gamma") else self.size
        # The effects multiply powers of the time since a typical entry, in units of ``window``.
        self.centre, self.window = kind.last_entry / 2, min(end, FOLLOW_UP)
        sds = {"level": [1], "quadratic": [1, 1.6, 1.2], "broken": [1, 1.2, 1, 1]}
        sds = self.size * np.array(sds.get(kind.trajectory, [1, 1.2]))
        self.effects = rng.standard_normal((n, len(sds)))
        if len(sds) > 1:
            self.effects[:, 1] = 0.3 * self.effects[:, 0] + 0.91**0.5 * self.effects[:, 1]
        self.effects *= sds
        self.end, self.level = (
            end,
            {"rare": -5.0, "poisson": 1, "overdispersed": 1}.get(kind.family, 0),
        )
        self.arm_effect = 0.4 * self.size
        self.arm_slope = -0.5 * self.size * (kind.trajectory == "line by arm")

    def _mean(self, share: np.ndarray) -> np.ndarray:
        if self.kind.trajectory == "spline":
            spline = interpolate.CubicSpline(
                np.linspace(0, 1, 4), [0, 0.6, 0.5, 0.9], bc_type="natural"
            )
            inside = np.clip(share, 0, 1)
            return spline(inside) + spline(inside, 1) * (share - inside)
        powers = {"quadratic": [0, 0.9, -0.4], "cubic": [0, 1.2, -1.1, 0.35]}
        return np.polynomial.polynomial.polyval(share, powers.get(self.kind.trajectory, [0, 0.6]))

    def __call__(self, years: np.ndarray) -> np.ndarray:
        """``years`` is (subject, time), or one row for all."""
        share = years / self.end
        since = (years - self.centre) / self.window
        terms = [since**0, since, since**2]
        if self.kind.trajectory == "broken":
            terms[2:] = [
                np.maximum(years - knot, 0) / self.window for knot in self.kind.knots[1:-1]
            ]
        own = sum(b[:, None] * term for b, term in zip(self.effects.T, terms, strict=False))
        by_arm = self.arm[:, None] * (self.arm_effect + self.arm_slope * share)
        return self.level + self.size * self._mean(share) + by_arm + own


def _features(kind: Kind, curves: _Curves, grid: np.ndarray) -> dict[str, np.ndarray]:
    """Each association's feature (subject, time), in the data set's units."""
    origin, unit = SCALES[kind.scale]
    if kind.association == "shared":
        # The effects as a fit reports them: coefficients of powers of the data set's own time.
        since = np.polynomial.Polynomial([-kind.clock(curves.centre), 1]) / (unit * curves.window)
        q = curves.effects.shape[1]
        powers = np.array([np.pad((since**p).coef, (0, q - p - 1)) for p in range(q)])
        names = ["y: Intercept", "y: time", "y: time^2"]
        return {
            n: b[:, None] + 0 * grid
            for n, b in zip(names, (curves.effects @ powers).T, strict=False)
        }

    def earlier(years: float) -> np.ndarray:
        return np.maximum(grid - years, -origin)[None]

    if kind.association == "lagged":
        return {f"value(y, lag={LAG * unit})": curves(earlier(LAG))}
    if kind.association == "area":
        shares = np.linspace(0, 1, 21)
        values = [curves(earlier(WINDOW) * (1 - s) + grid * s) for s in shares]
        length = unit * (grid - earlier(WINDOW))
        return {
            f"area(y, window={WINDOW * unit})": integrate.simpson(values, x=shares, axis=0) * length
        }
    slope = (curves(grid[None] + 1e-5) - curves(grid[None] - 1e-5)) / (2e-5 * unit)
    found = {"value(y)": curves(grid[None]), "slope(y)": slope}
    return {name: values for name, values in found.items() if name[:5] in kind.association}


def _log_baseline(kind: Kind, years: np.ndarray, cause: int) -> np.ndarray:
    span = kind.last_entry + FOLLOW_UP
    if kind.baseline == "weibull":
        shape = [7.0, 4.0] if kind.scale == "age" else [1.4, 0.8]
        return (shape[cause] - 1) * np.log(kind.clock(years))
    if kind.baseline == "piecewise":
        return np.array([[0, 0.5, 0.2, 0.9], [0, -0.5, -0.2, 0.3]])[
            cause, np.searchsorted(kind.cuts, years)
        ]
    growth = [1.2, -0.6][cause] * years / span * (kind.baseline != "exponential")
    return growth + 0.4 * np.sin(2 * np.pi * years / span) * (kind.baseline == "spline")


def _schedule(kind: Kind, n: int, rng: np.random.Generator) -> np.ndarray:
    """Years since entry: (subject, visit)."""
    if kind.visits == "irregular":
        return np.c_[np.zeros(n), rng.exponential(1.0, (n, 11)).cumsum(axis=1)]
    planned = {"regular": np.arange(8.0), "few": np.array([0, 2, 5.0]), "early": np.arange(6) * 0.7}
    times = planned[kind.visits]
    return times + rng.uniform(-0.1, 0.1, (n, len(times))) * (times > 0)


def _measure(family: str, curve: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    size, chance = curve.shape, special.expit(curve)
    draws = {
        "normal": lambda: rng.normal(curve, 0.5),
        "limited": lambda: np.maximum(rng.normal(curve, 0.5), DETECTED),
        "student": lambda: curve + 0.4 * rng.standard_t(4, size),
        "binary": lambda: rng.binomial(1, chance),
        "rare": lambda: rng.binomial(1, chance),
        "poisson": lambda: rng.poisson(np.exp(curve)),
        "overdispersed": lambda: rng.poisson(np.exp(curve) * rng.gamma(4, 1 / 4, size)),
        "gamma": lambda: rng.gamma(8, np.exp(curve) / 8),
        "beta": lambda: np.clip(rng.beta(30 * chance, 30 * (1 - chance)), 1e-300, 1 - 1e-16),
        "ordinal": lambda: 1 + np.searchsorted([0, 1.5, 3], curve + rng.logistic(size=size)),
    }
    return draws[family]()


def _marker_truth(kind: Kind, curves: _Curves) -> Truth:
    if kind.trajectory != "line by arm":
        return {"y_coef[arm]": (curves.arm_effect, 0.5 / curves.size)}
    origin, unit = SCALES[kind.scale]
    per_time = curves.arm_slope / (unit * curves.end)
    return {
        "y_coef[arm]": (curves.arm_effect - origin * per_time, np.nan),
        "y_coef[time:arm]": (per_time, 0.15 * unit * curves.end / curves.size),
    }


def _associations(
    curves: _Curves, features: dict[str, np.ndarray], rng: np.random.Generator
) -> Truth:
    """Of 0.2 to 1 per SD, in either direction."""
    strengths = rng.uniform(0.2, 1.0, len(features)) * rng.choice([-1, 1], len(features))
    spreads = np.array([values[:, values.shape[1] // 3].std() for values in features.values()])
    alphas = strengths / spreads
    if curves.kind.association == "shared":  # the strengths are those of the simulator's effects
        reported = np.column_stack([values[:, 0] for values in features.values()])
        standard = curves.effects / curves.effects.std(axis=0)
        alphas = np.linalg.lstsq(reported / spreads, standard @ strengths * 0.7)[0] / spreads
        spreads = np.linalg.inv(np.atleast_2d(np.cov(reported.T))).diagonal() ** -0.5
    return dict(zip(features, zip(alphas, spreads, strict=True), strict=True))


def _hazards(
    curves: _Curves, score: np.ndarray, grid: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, Truth]:
    """Up to a common rate: (cause, subject, time)."""
    kind, logs, truth = curves.kind, [], {}
    features = _features(kind, curves, grid)
    for k, cause in enumerate(kind.cause_names):
        terms = {"arm": ([-0.5, 0.3][k], curves.arm), "score": ([-0.03, -0.015][k], score)}
        log_hazard = _log_baseline(kind, grid, k) + sum(b * x[:, None] for b, x in terms.values())
        truth |= {f"{cause}_coef[{name}]": (b, x[1:].std()) for name, (b, x) in terms.items()}
        for name, (alpha, spread) in _associations(curves, features, rng).items():
            log_hazard = log_hazard + alpha * features[name]
            truth[f"{cause}_association[{name}]"] = (alpha, spread)
        logs.append(log_hazard - np.median(log_hazard))
    return np.exp(logs), truth


def _event_times(
    kind: Kind, hazards: np.ndarray, entry: np.ndarray, limit: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each cause's latent time (cause, subject), at a rate that gives enough events."""
    n_causes, n, steps = hazards.shape
    cumulative = np.pad(hazards.cumsum(axis=2) * _STEP, [(0, 0), (0, 0), (1, 0)])
    by_entry, by_limit = (
        cumulative[:, np.arange(n), (t / _STEP).astype(int)] for t in (entry, limit)
    )
    wanted = min(max(0.4, 85 * n_causes / kind.n), 0.75)

    def share_with_events(log_rate: float) -> float:
        enters, lasts = (np.exp(-np.exp(log_rate) * h.sum(axis=0)) for h in (by_entry, by_limit))
        return 1 - lasts.sum() / enters.sum()

    rate = np.exp(optimize.brentq(lambda log_rate: share_with_events(log_rate) - wanted, -12, 1))
    budgets = rng.standard_exponential((n_causes, n)) / rate
    edges = np.arange(steps + 1) * _STEP
    return np.array([
        [np.interp(budget, path, edges, right=np.inf) for budget, path in zip(*pair, strict=True)]
        for pair in zip(budgets, cumulative, strict=True)
    ])  # fmt: skip


def _attempt(kind: Kind, rng: np.random.Generator) -> Cohort | None:
    n = kind.n * (4 if kind.scale == "age" else 1)  # some do not live to enter
    arm, score = rng.integers(2, size=n), rng.normal(50, 10, n)
    entry = rng.uniform(0, kind.last_entry, n)
    limit = entry + np.minimum(rng.uniform(3, 16, n), FOLLOW_UP)
    if kind.outlier == "covariate":
        score[0], entry[0], limit[0] = 500, 0, FOLLOW_UP  # 45 SDs out, and at next to no risk
    curves = _Curves(kind, n, arm, rng)
    middles = np.arange(0, kind.last_entry + FOLLOW_UP + _STEP, _STEP)[1:] - _STEP / 2
    hazards, hazard_truth = _hazards(curves, score, middles, rng)
    times = _event_times(kind, hazards, entry, limit, rng)

    exit = np.minimum(times.min(axis=0), limit)
    first = np.array(kind.cause_names, object)[times.argmin(axis=0)]
    cause = np.where(exit < limit, first, "censored")
    kept = np.flatnonzero(exit > entry)[: kind.n]
    fewest = min((cause[kept] == name).sum() for name in kind.cause_names)
    if len(kept) < kind.n or fewest < LEAST_EVENTS:
        return None
    if kind.causes == "two, some unknown":
        cause[(exit < limit) & (rng.random(n) < 0.3)] = "unknown"

    planned = entry[:, None] + _schedule(kind, n, rng)
    values = _measure(kind.family, curves(planned), rng)
    subject, visit = np.nonzero((planned <= exit[:, None]) & np.isin(np.arange(n), kept)[:, None])
    visits = pd.DataFrame(
        {"id": subject, "time": kind.clock(planned[subject, visit]), "y": values[subject, visit]}
    )
    if kind.outlier == "marker":
        visits.loc[17, "y"] = 999.0
    subjects = pd.DataFrame({
        "id": np.arange(n), "entry": kind.clock(entry), "exit": kind.clock(exit), "cause": cause,
        "arm": arm, "score": score,
    }).iloc[kept]  # fmt: skip
    truth = _marker_truth(kind, curves) | hazard_truth
    return Cohort(kind, visits, subjects, pd.DataFrame(truth, ["value", "spread"]).T)


def draw(number: int) -> Cohort:
    """The first cohort of that number's kind that has enough events of each cause."""
    attempts = (_attempt(kind_of(number), np.random.default_rng([number, j])) for j in range(1, 99))
    return next(cohort for cohort in attempts if cohort is not None)
