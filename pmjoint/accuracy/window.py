"""Who is scored between a landmark and a horizon, and with what weights."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pymc.util import RandomState, get_random_generator

from pmjoint import parallel
from pmjoint.accuracy.unknown import CauseShares
from pmjoint.arguments import require_count, require_probability
from pmjoint.data import JointData, some
from pmjoint.data.rounding import lower_bound, snapped_to_any, upper_bound
from pmjoint.errors import DataError, SpecError

_CELLS = 500_000  # replicates × subjects at a time
_ARRAYS = 12  # of that size, which a statistic and its weights hold at once


class Weights(NamedTuple):
    """Each is (replicate, subject).

    ``counts`` sum to 1. ``uncensored`` is the chance of escaping censoring until just before the
    subject's exit, and ``events`` the weight of an event by the horizon, or zero.
    """

    counts: np.ndarray
    uncensored: np.ndarray
    events: np.ndarray


class Window:
    """The subjects under observation and event-free at the landmark, in the order of their exits.

    ``rows`` are their positions in the data. ``cases`` (subject, cause) marks events of known cause
    by the horizon.
    """

    def __init__(self, data: JointData, causes: Sequence[str], landmark: Any, horizon: Any) -> None:
        _check_times(landmark, horizon)
        self.causes, self.landmark, self.horizon = causes, float(landmark), float(horizon)
        # 5.1 + 2.2 is not 7.3, and must not turn those censored at the horizon into dropouts.
        self._scale, ends = float(data.exit.max()), np.array([self.landmark, self.horizon])
        exit, entry = (
            snapped_to_any(times, ends, self._scale)
            for times in (data.exit, np.zeros(1) if data.entry is None else data.entry)
        )
        rows = np.flatnonzero((entry <= landmark) & (exit > landmark))
        if not len(rows):
            raise DataError(
                f"Nobody is under observation and event-free at the landmark, {landmark:g}. Choose "
                f"one from the first entry, {lower_bound(entry.min())}, to before the last exit, "
                f"{upper_bound(exit.max())}."
            )
        # At a tie the event comes first: someone censored then is known to have outlived it.
        self.rows = rows[np.lexsort((~data.is_event[rows], exit[rows]))]
        self.ids, self.exit = data.ids[self.rows], exit[self.rows]
        self.censored = ~data.is_event[self.rows]
        if self.censored[-1] and self.exit[-1] < horizon:
            raise DataError(
                f"Nobody is followed to the horizon, {horizon:g}, so accuracy there cannot be "
                f"estimated. Choose a horizon of at most {upper_bound(self.exit[-1])}."
            )
        self.ended = ~self.censored & (self.exit <= horizon)
        self.possible = data.possible(causes, require_events=False)[self.rows] & self.ended[:, None]
        self.unknown = self.possible.sum(axis=1) > 1
        self.cases = self.possible & ~self.unknown[:, None]
        self._shares = CauseShares(self.exit[self.ended], self.possible[self.ended])

    def __len__(self) -> int:
        return len(self.rows)

    def aligned(self, times: np.ndarray) -> np.ndarray:
        """``times``, made exactly the landmark, the horizon or an exit where only rounding differs."""
        exact = np.unique(np.r_[self.landmark, self.horizon, self.exit])
        return snapped_to_any(times, exact, self._scale)

    def require_known(self, cause: int) -> None:
        stranded = self._shares.stranded & self._shares.possible[:, cause]
        if stranded.any():
            raise DataError(
                f"The event of id {some(self.ids[self.ended][stranded])} may be of cause "
                f"{self.causes[cause]!r}, and no event of known cause from {self.landmark:g} to "
                f"{self.horizon:g} can stand in for it. Choose a later horizon."
            )

    def weights(self, counts: np.ndarray) -> Weights:
        """For subjects counted ``counts`` (replicate, subject) times each."""
        counts = counts / counts.sum(axis=1, keepdims=True)
        at_risk = np.cumsum(counts[:, ::-1], axis=1)[:, ::-1]
        steps = np.where(self.censored[:-1], at_risk[:, 1:] / at_risk[:, :-1], 1)
        uncensored = np.column_stack([np.ones(len(counts)), np.cumprod(steps, axis=1)])
        events = np.zeros_like(counts)
        events[:, self.ended] = self._shares.reweighted((counts / uncensored)[:, self.ended])
        return Weights(counts, uncensored, events)

    def at(self, weights: Weights, time: float) -> np.ndarray:
        """The weight of each subject's status at ``time``: zero if censored before it."""
        first = min(int(np.searchsorted(self.exit, time)), len(self) - 1)
        free = (self.exit > time) | ((self.exit == time) & self.censored)
        return np.where(
            free,
            weights.counts / weights.uncensored[:, [first]],
            weights.events * (self.exit <= time),
        )

    def estimate(
        self,
        statistic: Callable[[Weights], np.ndarray],
        bootstrap: int,
        prob: float,
        random_seed: RandomState,
    ) -> np.ndarray:
        """The estimate, lower and upper bound of a ``statistic`` that returns (replicate, ...).

        The bootstrap is Rubin's, with exponential counts: no replicate loses all its cases, or
        everyone who reaches the horizon, so none has to be thrown away.
        """
        require_count("bootstrap", bootstrap, 0, 100_000)
        require_probability(prob)
        size = max(_CELLS // len(self), 1)
        sizes = [min(size, left) for left in range(bootstrap, 0, -size)]
        streams = parallel.streams(get_random_generator(random_seed), len(sizes))

        def replicated(part: int) -> np.ndarray:
            counts = streams[part].standard_exponential((sizes[part], len(self)))
            return statistic(self.weights(counts))

        value = statistic(self.weights(np.ones((1, len(self)))))
        with parallel.using(parallel.affordable(_ARRAYS * size * len(self))):
            replicates = parallel.each(replicated, range(len(sizes)), "Bootstrapping")
        replicates = replicates or [value * np.nan]
        bounds = np.quantile(np.concatenate(replicates), [(1 - prob) / 2, (1 + prob) / 2], axis=0)
        return np.concatenate([value, bounds])


def _check_times(landmark: Any, horizon: Any) -> None:
    if not all(isinstance(t, numbers.Real) and np.isfinite(float(t)) for t in (landmark, horizon)):
        raise SpecError("landmark and horizon must each be one finite number.")
    if not 0 <= landmark < horizon:
        raise SpecError(
            f"The landmark, {landmark:g}, must be 0 or more and before the horizon, {horizon:g}. "
            "Both count from time zero: three years ahead of landmark=5 is horizon=8."
        )
