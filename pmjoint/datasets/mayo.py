"""The Mayo Clinic trial in primary biliary cirrhosis. CREDITS.md gives its source and licence."""

from importlib.resources import files

import numpy as np
import pandas as pd

_DAYS_PER_YEAR = 365.25


def pbc() -> tuple[pd.DataFrame, pd.DataFrame]:
    """The 1,945 visits of 312 patients in the Mayo Clinic PBC trial (``pbcseq`` in R's survival).

    Returns
    -------
    visits
        ``id``; ``year`` since enrolment; ``bili`` (serum bilirubin, mg/dl) and ``log_bili``;
        ``albumin``, ``alkaline_phosphatase``, ``ast``, ``cholesterol``, ``platelets`` and
        ``prothrombin``; ``ascites``, ``hepatomegaly`` and ``spiders`` (0/1); ``edema`` (0 none,
        0.5 untreated or treated successfully, 1 despite diuretics); histologic ``stage`` (1-4).
        What was not measured is blank.
    subjects
        ``id``; ``years`` of follow-up; ``status`` ("alive", "transplant" or "death"); ``drug``
        ("placebo" or "D-penicillamine"); ``age`` at enrolment; ``sex`` ("male" or "female").
    """
    visits, subjects = _read("pbc_visits.csv"), _read("pbc_subjects.csv")
    visits.insert(1, "year", visits.pop("day") / _DAYS_PER_YEAR)
    visits.insert(2, "log_bili", np.log(visits["bili"]))
    subjects.insert(1, "years", subjects.pop("days") / _DAYS_PER_YEAR)
    subjects["drug"] = pd.Categorical(subjects["drug"], ["placebo", "D-penicillamine"])
    subjects["sex"] = pd.Categorical(subjects["sex"], ["male", "female"])
    return visits, subjects


def _read(name: str) -> pd.DataFrame:
    with files("pmjoint.datasets").joinpath(name).open("rb") as file:
        return pd.read_csv(file)
