"""Run R's JMbayes2 and FastJM, where they are installed, on the same data as pmjoint."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats

import pmjoint as pj
from pmjoint.data import Coding


def installed(package: str) -> bool:
    check = ["Rscript", "-e", f"library({package})"]
    return (
        bool(shutil.which("Rscript")) and not subprocess.run(check, capture_output=True).returncode
    )


def run_peer(package: str, spec: pj.JointSpec, data: pj.JointData) -> dict[str, float]:
    marker, formulas = spec.markers[0], [spec.markers[0].covariates, spec.hazards[0].covariates]
    columns = [Coding.columns_of(formula) for formula in formulas]
    subjects = data.subject_covariates(dict.fromkeys(sum(columns, ())))
    subjects = subjects.assign(id=np.arange(data.n_subjects) + 1)
    visits = subjects.iloc[data.visit_subject].assign(
        time=data.visit_time, y=data.marker(marker.name)
    )
    others = []
    for j, other in enumerate(spec.markers[1:]):
        visits[f"y{j + 2}"] = data.marker(other.name)
        family = {pj.Bernoulli: "binomial", pj.Poisson: "poisson"}[type(other.family)]
        others.append(f"{family},{'time' if other.trajectory.random == 'all' else 1}")
    cause = data.possible(spec.causes) @ (1 + np.arange(len(spec.causes)))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        visits.to_csv(folder / "visits.csv", index=False)
        subjects.assign(exit=data.exit, cause=cause).to_csv(folder / "subjects.csv", index=False)
        script = Path(__file__).with_suffix(".R")
        command = [
            "Rscript",
            str(script),
            package,
            name,
            *(" + ".join(names) for names in columns),
            *others,
        ]
        # Idle BLAS threads would be billed to the peer.
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        output = subprocess.run(
            command, env=env, stdout=subprocess.PIPE, text=True, check=True
        ).stdout
        result = json.loads(output.splitlines()[-1])
        if chains := [pd.read_csv(path).to_numpy() for path in sorted(folder.glob("chain*.csv"))]:
            draws = np.moveaxis(np.array(chains), 2, 0)
            draws = draws[np.ptp(draws, axis=(1, 2)) > 0]  # families with no sigma hold it fixed
            result["ess"] = array_stats.ess(draws).min()
            result |= {"r_hat": array_stats.rhat(draws).max()} if len(chains) > 1 else {}
    return result
