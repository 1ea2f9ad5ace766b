"""How a model, and so every fit of it, describes itself: a JSON record and the cohort's arrays.

They are the model's data, which survive ``model.copy()``, ``pm.sample`` and netCDF. Nothing is pickled.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.drift import Steps
from pmjoint.design.episodes import START, Episodes
from pmjoint.design.model import Design
from pmjoint.errors import StorageError

FORMAT_VERSION = 2
RECORD = "pmjoint_record"


def encode(record: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(json.dumps({"format": FORMAT_VERSION, **record}).encode(), np.uint8)


def decode(values: np.ndarray) -> dict[str, Any]:
    record = json.loads(np.asarray(values).astype(np.uint8).tobytes())
    if record["format"] > FORMAT_VERSION:
        raise StorageError(
            f"This fit has format {record['format']}, and this pmjoint reads up to format "
            f"{FORMAT_VERSION}. Upgrade pmjoint."
        )
    if record["format"] == 1:
        # Its priors were on pooled variables, which it kept in the posterior. None was tapered.
        record |= {"auxiliary": sorted({row[2] for row in record["priors"]}), "limits": []}
    return record


def cohort_arrays(cohort: Cohort) -> dict[str, np.ndarray]:
    episodes = cohort.episodes
    arrays = {
        "pmjoint_follow_up": np.column_stack([cohort.entry, cohort.exit, *cohort.strata.values()]),
        "pmjoint_covariates": np.hstack(list(cohort.covariates.values())),
        "pmjoint_possible": episodes.possible.astype(float),
    }
    if not episodes.is_unbroken((START,)):  # otherwise the entries and exits say it all
        columns = episodes.subject, episodes.state, episodes.start, episodes.stop
        arrays["pmjoint_episodes"] = np.column_stack(columns)
    arrays |= {f"pmjoint_visits_{m}": np.column_stack(v) for m, v in enumerate(cohort.visits)}
    arrays |= {
        f"pmjoint_steps_{j}": np.column_stack(s) for j, s in enumerate(cohort.steps.values())
    }
    return {name: array for name, array in arrays.items() if array.size}


def _read_episodes(entry: np.ndarray, exit: np.ndarray, arrays: Mapping[Any, Any]) -> Episodes:
    possible = np.asarray(arrays["pmjoint_possible"]) > 0
    if "pmjoint_episodes" not in arrays:
        return Episodes.competing(entry, exit, possible)
    subject, state, start, stop = np.asarray(arrays["pmjoint_episodes"]).T.copy()
    return Episodes(subject.astype(int), state.astype(int), start, stop, possible)


def read_cohort(design: Design, ids: np.ndarray, arrays: Mapping[Any, Any]) -> Cohort:
    entry, exit, *strata = np.asarray(arrays["pmjoint_follow_up"]).T.copy()
    matrix = np.asarray(arrays.get("pmjoint_covariates", np.empty((len(exit), 0))))
    ends = np.cumsum([len(coding.names) for coding in design.codings.values()])
    tables = [
        np.asarray(arrays[f"pmjoint_visits_{m}"]).T.copy() for m in range(len(design.markers))
    ]
    changing = [text for text in design.codings if text in design.changing]
    steps = {text: np.asarray(arrays[f"pmjoint_steps_{j}"]) for j, text in enumerate(changing)}
    return Cohort(
        ids,
        dict(zip(design.codings, np.split(matrix, ends[:-1], axis=1), strict=True)),
        {name: codes.astype(int) for name, codes in zip(design.strata, strata, strict=True)},
        tuple(Visits(subject.astype(int), time, value) for subject, time, value in tables),
        _read_episodes(entry, exit, arrays),
        {
            text: Steps(rows[:, 0].astype(int), rows[:, 1].copy(), rows[:, 2:])
            for text, rows in steps.items()
        },
    )
