"""Values so far from the rest that they must not set a prior's scale. The likelihood keeps them."""

import numpy as np

_REACH = 2.0  # times the central 90% range, beyond that range: 8 SDs from a normal's mean


def fences(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest ordinary value that each column could have."""
    low = np.quantile(values, 0.05, axis=0, method="higher")
    high = np.quantile(values, 0.95, axis=0, method="lower")
    # A column that is nearly always one value, such as a rare level's, has no outliers.
    reach = np.where(high > low, _REACH * (high - low), np.inf)
    return low - reach, high + reach


def winsorised(values: np.ndarray) -> np.ndarray:
    """With each outlier moved to its fence."""
    return np.clip(values, *fences(values))


def is_ordinary(matrix: np.ndarray) -> np.ndarray:
    """Whether each row is free of outliers."""
    return (winsorised(matrix) == matrix).all(axis=1)
