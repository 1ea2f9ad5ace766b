"""Everything that the builders need to know about a spec and its data."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pmjoint.data import JointData
from pmjoint.design.baseline_priors import baseline_block
from pmjoint.design.cohort import Cohort
from pmjoint.design.effects import EffectStructure, effect_structure
from pmjoint.design.extra_priors import family_blocks, masking_block
from pmjoint.design.hazard_priors import hazard_block
from pmjoint.design.learning import learn
from pmjoint.design.marker_priors import marker_block
from pmjoint.design.model import Design
from pmjoint.design.priors import Block
from pmjoint.design.variables import cholesky_factor
from pmjoint.numerics.likelihood import Likelihood
from pmjoint.numerics.pilot import Pilot, pilot_fit
from pmjoint.numerics.units import whole
from pmjoint.spec import JointSpec


@dataclass(frozen=True, repr=False)
class Setup:
    """What ``add_data`` returns. ``ids`` gives the order of the subjects in every array."""

    design: Design
    cohort: Cohort
    blocks: dict[str, Block]
    structure: EffectStructure
    pilot: Pilot

    @property
    def ids(self) -> np.ndarray:
        return self.cohort.ids

    @cached_property
    def pilot_cholesky(self) -> np.ndarray:
        return cholesky_factor(self.design, self.pilot.parameters)


def prepare(spec: JointSpec, data: JointData) -> Setup:
    design, cohort = learn(spec, data)
    blocks = [
        marker_block(design, marker, cohort, visits)
        for marker, visits in zip(design.markers, cohort.visits, strict=True)
    ]
    for k, hazard in enumerate(design.hazards):
        blocks += [hazard_block(design, hazard, cohort), baseline_block(design, k, cohort)]
    blocks += [block for marker in design.markers for block in family_blocks(design, marker)]
    blocks += [masking_block(design, cohort)] if spec.masking else []
    used = {block.name: block for block in blocks if block.free}
    return piloted(design, cohort, used, effect_structure(design, cohort))


def piloted(
    design: Design, cohort: Cohort, blocks: dict[str, Block], structure: EffectStructure
) -> Setup:
    # The pilot runs each hazard from entry. Dividing by a coarsely integrated chance of reaching
    # entry would let its optimiser climb that integral's error without end.
    units = whole(design, cohort)._replace(start=cohort.entry)
    pilot = pilot_fit(Likelihood(design, cohort, units), list(blocks.values()), structure)
    return Setup(design, cohort, blocks, structure, pilot)
