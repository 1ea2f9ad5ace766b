"""The simulation of Sheikh et al. (2021): recovery of the truth, ΔDIC and ΔWAIC.

python -m validation.sheikh [DATA_SETS [SUBJECTS]]
"""

import sys

import numpy as np
import pandas as pd

import pmjoint as pj

DESIGNS = {
    "printed time scale": {"time_scale": "printed"},
    "months": {"time_scale": "months"},
    "no association": {"association": False},
}


def replicate(seed: int, n: int, design: dict) -> tuple[dict, np.ndarray]:
    """The criteria, and each parameter's error in posterior SDs."""
    simulated, spec = pj.datasets.sheikh(n, random_seed=seed, **design), pj.datasets.sheikh_spec()
    joint, null = (
        pj.sample(pj.build_model(s, simulated.data), random_seed=seed, progressbar=False)
        for s in (spec, spec.survival_only())
    )
    table, errors = pj.summary(joint, baseline_at="zero"), []
    for name, truth in simulated.parameters.items():
        rows = table[table.index.str.partition("[").get_level_values(0) == name]
        truth = truth[np.tril_indices(2)] if name == "effect_chol" else truth
        errors += list((rows["mean"] - truth) / rows["sd"])
    waic = pj.delta_waic(joint, null)["delta"]
    criteria = {"ΔDIC": pj.delta_dic(joint, null)["delta"], **waic.add_prefix("ΔWAIC ")}
    return criteria, np.array(errors)


def main(data_sets: int = 5, n: int = 6_000) -> None:
    for name, design in DESIGNS.items():
        criteria, errors = zip(
            *(replicate(s, n, design) for s in range(1, data_sets + 1)), strict=True
        )
        z = np.abs(errors)
        print(
            f"\n{name}: {z.size} estimates, {(z < 1.96).mean():.1%} within 1.96 SD, worst {z.max():.2f}"
        )
        table = pd.DataFrame(list(criteria))
        print(pd.concat([table, table.median().to_frame("median").T]).round(1), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
