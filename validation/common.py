"""What the studies share: their command line, their files and their Markdown output."""

import argparse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd

import pmjoint as pj


@dataclass
class Settings:
    replicates: int
    subjects: int
    folder: Path
    executor: Any = None
    cases: list[str] = field(default_factory=list)

    def chosen(self, cases: dict) -> dict:
        return {name: cases[name] for name in self.cases or cases}

    def study(self, name: str, scenario: Any, models: Any, seed: int, **options: Any) -> pj.Study:
        options = {"replicates": self.replicates, "scores": (), "cores": 1} | options
        return pj.simulation_study(
            scenario, models, path=self.folder / f"{name}-{self.subjects}.db", random_seed=seed,
            executor=self.executor, progressbar=False, **options,
        )  # fmt: skip

    def save(self, figure: Any, name: str) -> None:
        figure.savefig(self.folder / f"{name}.png", dpi=110)


def show(title: str, table: pd.DataFrame, digits: int = 3) -> None:
    def cell(value: Any) -> str:
        text = f"{value:z,.{digits}f}" if isinstance(value, float) else str(value)
        return "" if text == "nan" else text.replace("-", "−" if isinstance(value, float) else "-")

    table = table.reset_index().astype(object)
    rows = [list(table), ["---"] * table.shape[1], *table.to_numpy()]
    print(
        f"\n{title}\n", *(f"| {' | '.join(map(cell, row))} |" for row in rows), sep="\n", flush=True
    )


def report_fits(name: str, study: pj.Study) -> None:
    fits = study.fits
    print(
        f"{name}: {len(fits)} fits in {fits['seconds'].sum():,.0f} s, {len(study.failed)} failed, "
        f"{(~fits['converged']).sum()} missed a convergence check; worst R-hat "
        f"{fits['max_r_hat'].max():.3f}, {fits['divergences'].sum()} divergences",
        flush=True,
    )


def command(
    run: Callable[[Settings], None], doc: str | None, replicates: int, subjects: int
) -> None:
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("cases", nargs="*", help="only these cases")
    parser.add_argument("--replicates", type=int, default=replicates)
    parser.add_argument("--subjects", type=int, default=subjects)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("output", "validation"))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    many = args.workers > 1
    with ProcessPoolExecutor(args.workers, get_context("spawn")) if many else nullcontext() as pool:
        run(Settings(args.replicates, args.subjects, args.folder, pool, args.cases))
