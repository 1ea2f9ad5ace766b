"""Who had which outcome: the descriptive table of a paper."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pmjoint.data import JointData, label_of


def outcome_labels(data: JointData) -> list[str]:
    """Those that occur: censored, then the causes, then unknown."""
    censored, unknown = (
        np.unique(data.outcome[rows]).tolist() for rows in (~data.is_event, data.is_unknown)
    )
    return list(dict.fromkeys([*censored, *data.causes, *unknown]))


def covariate_table(
    data: JointData, columns: str | Sequence[str], *, digits: int = 2
) -> pd.DataFrame:
    """A column of text for each outcome, as in tables 5 and 6 of Sheikh et al. (2021).

    A number gives its mean (SD). A factor, or a number with at most two values, gives each level's
    count (percentage of those with that outcome).
    """
    labels = outcome_labels(data)
    groups = [data.outcome == label for label in labels]
    rows = {("subjects", "n"): [f"{group.sum():,}" for group in groups]}
    for name, values in data.settled_covariates(columns).items():
        if values.dtype.kind == "f" and values.nunique() > 2:
            rows[name, "mean (SD)"] = [
                f"{values[g].mean():.{digits}f} ({values[g].std():.{digits}f})" for g in groups
            ]
            continue
        for level in values.astype("category").cat.categories:
            rows[name, f"{label_of(level)}, n (%)"] = [
                f"{has.sum():,} ({100 * has.mean():.1f})"
                for has in (values[g] == level for g in groups)
            ]
    index = pd.MultiIndex.from_tuples(list(rows), names=["covariate", "statistic"])
    return pd.DataFrame(list(rows.values()), index, pd.Index(labels, name="outcome"))
