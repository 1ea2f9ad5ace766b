"""Events of unknown cause, shared out among the known events near them in time. No model is used."""

import numpy as np
from scipy import sparse

_MOST_STEPS = 1_000


def membership(group: np.ndarray, size: int) -> sparse.csr_array:
    """(member, group), so that ``weights @ membership`` sums each row by group."""
    members = np.arange(len(group))
    return sparse.csr_array((np.ones(len(group)), (members, group)), (len(group), size))


class CauseShares:
    """Events at ``time`` whose cause is among ``possible`` (event, cause).

    It assumes that within a period, whether a cause was recorded depends on neither the cause nor
    the subject. ``stranded`` marks the events none of whose possible causes is ever seen.
    """

    def __init__(self, time: np.ndarray, possible: np.ndarray) -> None:
        self.possible, self.known = possible, possible.sum(axis=1) == 1
        self.sets, self.set_of = np.unique(possible, axis=0, return_inverse=True)
        self.stranded = ~(possible & possible[self.known].any(axis=0)).any(axis=1)
        self.period = self._periods(time)

    def _periods(self, time: np.ndarray) -> np.ndarray:
        """Both their number and their size grow with the data, so bias and noise both vanish."""
        for count in range(int(self.known.sum() ** 0.5 / 3), 1, -1):
            period = np.searchsorted(np.quantile(time, np.arange(1, count) / count), time)
            seen = membership(period, count).T @ (self.possible & self.known[:, None])
            if ((seen[period] * self.possible).any(axis=1) | self.stranded).all():
                return period
        return np.zeros(len(time), int)

    def _totals(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each cause's weight of known events, and of all events by EM: (row, period, cause)."""
        shape = (self.period.max() + 1, len(self.sets))
        cells = membership(self.period * shape[1] + self.set_of, shape[0] * shape[1])
        mass, sets = (weights @ cells).reshape(-1, *shape), self.sets.astype(float)
        known = total = (mass * (sets.sum(axis=1) == 1)) @ sets
        for _ in range(_MOST_STEPS):
            previous, total = total, total * (_ratio(mass, total @ sets.T) @ sets)
            if np.allclose(total, previous, rtol=1e-10, atol=0):
                break
        return known, total

    def reweighted(self, weights: np.ndarray) -> np.ndarray:
        """``weights`` (row, event), with those of unknown cause handed to the known events.

        Giving an unknown event a fraction of each cause would instead blur the link between a
        subject's risk and their cause, and shrink the AUC.
        """
        if self.known.all():
            return weights
        known, total = self._totals(weights)
        inflation = _ratio(total, known)[:, self.period, self.possible.argmax(axis=1)]
        return weights * np.where(self.known, inflation, self.stranded)

    def fractions(self, weights: np.ndarray) -> np.ndarray:
        """Each event's share in each cause, (event, cause), from one row of ``weights``."""
        if self.known.all():
            return self.possible.astype(float)
        shares = self._totals(weights[None])[1][0, self.period] * self.possible
        shares = np.where(shares.any(axis=1, keepdims=True), shares, self.possible)
        return shares / shares.sum(axis=1, keepdims=True)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0)
