"""``Scenario``: a way to draw data sets again and again."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pymc.util import RandomState, get_random_generator

from pmjoint.data import JointData
from pmjoint.simulation.simulate import simulate
from pmjoint.simulation.tables import Simulation
from pmjoint.spec import JointSpec


class Scenario:
    """A data-generating model with its true values, for ``simulation_study``.

    The arguments are those of ``simulate``. ``subjects`` may also be a function of a NumPy generator
    that returns a table, to give every data set new covariates. Calling a scenario draws one data set.
    """

    def __init__(
        self,
        source: JointSpec | xr.DataTree,
        subjects: int | pd.DataFrame | JointData | Callable[[np.random.Generator], pd.DataFrame],
        parameters: Mapping[str, Any] | None = None,
        **follow_up: Any,
    ) -> None:
        self.source, self.subjects = source, subjects
        self.parameters, self.follow_up = parameters, follow_up

    def __call__(self, random_seed: RandomState = None) -> Simulation:
        rng = get_random_generator(random_seed)
        subjects = self.subjects(rng) if callable(self.subjects) else self.subjects
        return simulate(self.source, subjects, self.parameters, random_seed=rng, **self.follow_up)
