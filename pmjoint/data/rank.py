"""Which columns of a covariate matrix say nothing that the intercept and the others do not."""

from collections.abc import Sequence

import numpy as np

from pmjoint.data.labels import quoted

_CONSTANT = 1e-12
_COLLINEAR = 1e-7


def rank_problems(matrix: np.ndarray, names: Sequence[str]) -> list[str]:
    """A message for each constant or collinear column, whatever the columns' units and origins."""
    if not names:
        return []
    size = np.abs(matrix).max(axis=0)
    matrix = matrix / np.where(size > 0, size, 1)
    constant = np.ptp(matrix, axis=0) <= _CONSTANT
    problems = [
        f"Term {names[k]!r} is constant. Remove it." for k in np.flatnonzero(constant).tolist()
    ]
    centred = matrix - matrix.mean(axis=0)
    # R has the columns' geometry in at most as many rows as there are columns.
    r = np.linalg.qr(centred / np.where(constant, 1, np.linalg.norm(centred, axis=0)), mode="r")
    kept: list[int] = []
    basis = np.empty((len(r), 0))
    for k in np.flatnonzero(~constant).tolist():
        residual = r[:, k]
        for _ in range(2):  # A second pass removes the rounding error of the first.
            residual = residual - basis @ (basis.T @ residual)
        if (length := np.linalg.norm(residual)) > _COLLINEAR:
            kept.append(k)
            basis = np.column_stack([basis, residual / length])
            continue
        weights = np.linalg.lstsq(r[:, kept], r[:, k])[0]
        others = [names[j] for j, weight in zip(kept, weights, strict=True) if abs(weight) > 1e-6]
        problems.append(
            f"Term {names[k]!r} is collinear with {quoted(others, 8)}, so their effects cannot be "
            "told apart. Remove one of them."
        )
    return problems
