"""The functions that a formula may call, and what each remembers of the training data."""

import numpy as np
from scipy.interpolate import BSpline, CubicSpline

ELEMENTWISE = {
    "I": np.positive,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "log10": np.log10,
    "log1p": np.log1p,
    "log2": np.log2,
    "sqrt": np.sqrt,
}
MAX_BASIS_COLUMNS = 50


class Transform:
    """A function of one column whose state, ``size`` numbers, is learnt from the training data.

    Constructors take the formula's options and raise ValueError for impossible ones.
    A basis gives ``width`` columns; the others give one value per row and have no width.
    """

    size: int
    width: int | None = None

    def learn(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def accepts(self, state: np.ndarray) -> bool:
        return state.shape == (self.size,) and bool(np.isfinite(state).all())

    def apply(self, x: np.ndarray, state: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class Center(Transform):
    """``center(x)``: x minus its training mean."""

    size = 1

    def learn(self, x: np.ndarray) -> np.ndarray:
        return np.array([x.mean()])

    def apply(self, x: np.ndarray, state: np.ndarray) -> np.ndarray:
        return x - state[0]


class Scale(Transform):
    """``scale(x)``: x in training standard deviations from its training mean."""

    size = 2

    def learn(self, x: np.ndarray) -> np.ndarray:
        return np.array([x.mean(), x.std(ddof=1) if len(x) > 1 else 0.0])

    def accepts(self, state: np.ndarray) -> bool:
        return super().accepts(state) and state[1] > 1e-12 * abs(state[0])

    def apply(self, x: np.ndarray, state: np.ndarray) -> np.ndarray:
        return (x - state[0]) / state[1]


class Poly(Transform):
    """``poly(x, degree)``: polynomials that are orthonormal over the training rows, as in R."""

    def __init__(self, degree: int = 1) -> None:
        self.width = self.degree = _count("degree", degree, 1, 10)
        self.size = 2 * degree + 1

    def learn(self, x: np.ndarray) -> np.ndarray:
        if len(np.unique(x)) <= self.degree:
            return np.empty(0)
        shifts, norms = [], [np.sqrt(len(x))]
        previous, current = np.zeros_like(x), np.full_like(x, 1 / norms[0])
        for _ in range(self.degree):
            shifts.append(x @ current**2)
            following = (x - shifts[-1]) * current - norms[-1] * previous
            norms.append(np.linalg.norm(following))
            previous, current = current, following / norms[-1]
        return np.array(shifts + norms)

    def apply(self, x: np.ndarray, state: np.ndarray) -> np.ndarray:
        shifts, norms = state[: self.degree], state[self.degree :]
        columns = [np.zeros_like(x), np.full_like(x, 1 / norms[0])]
        for k, shift in enumerate(shifts):
            columns.append(((x - shift) * columns[-1] - norms[k] * columns[-2]) / norms[k + 1])
        return np.column_stack(columns[2:])


class _Spline(Transform):
    """Boundary knots at the training range, inner ones as given or at quantiles; linear outside."""

    def __init__(self, df: int | None, knots: list[float] | None, degree: int) -> None:
        if df is not None and knots is not None:
            raise ValueError("give df or knots, not both")
        if knots is not None:
            if not isinstance(knots, list) or not all(isinstance(k, int | float) for k in knots):
                raise ValueError("knots must be a list of numbers")
            df = len(knots) + degree
        self.knots, self.degree = knots, degree
        self.width = _count("df", 3 if df is None else df, degree, MAX_BASIS_COLUMNS)
        self.size = self.width - degree + 2

    def learn(self, x: np.ndarray) -> np.ndarray:
        if self.knots is None:
            return np.quantile(x, np.linspace(0, 1, self.size))
        return np.array([x.min(), *sorted(self.knots), x.max()], dtype=np.float64)

    def accepts(self, state: np.ndarray) -> bool:
        return super().accepts(state) and bool((np.diff(state) > 0).all())

    def basis(self, knots: np.ndarray) -> BSpline | CubicSpline:
        raise NotImplementedError

    def apply(self, x: np.ndarray, state: np.ndarray) -> np.ndarray:
        basis, inside = self.basis(state), np.clip(x, state[0], state[-1])
        # The functions sum to one, so the first is left to the intercept.
        return (basis(inside) + basis(inside, 1) * (x - inside)[:, None])[:, 1:]


class BasisSpline(_Spline):
    """``bs(x, df, knots, degree)``: B-splines."""

    def __init__(
        self, df: int | None = None, knots: list[float] | None = None, degree: int = 3
    ) -> None:
        _count("degree", degree, 1, 5)
        super().__init__(degree if df is None and knots is None else df, knots, degree)

    def basis(self, knots: np.ndarray) -> BSpline:
        padded = np.pad(knots, self.degree, mode="edge")
        return BSpline(padded, np.eye(len(knots) + self.degree - 1), self.degree)


class NaturalSpline(_Spline):
    """``cr(x, df, knots)``: a natural cubic spline; a coefficient is the rise to one knot."""

    def __init__(self, df: int | None = None, knots: list[float] | None = None) -> None:
        # It has as many columns as a linear spline on the same knots.
        super().__init__(df, knots, degree=1)

    def basis(self, knots: np.ndarray) -> CubicSpline:
        return CubicSpline(knots, np.eye(len(knots)), bc_type="natural")


LEARNT: dict[str, type[Transform]] = {
    "center": Center,
    "scale": Scale,
    "poly": Poly,
    "bs": BasisSpline,
    "cr": NaturalSpline,
}


def _count(name: str, value: object, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}")
    return value
