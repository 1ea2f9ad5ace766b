"""Everything that the builders need to know about a spec and its data."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pmjoint.data import JointData
from pmjoint.design.cohort import Cohort
from pmjoint.design.learning import learn
from pmjoint.design.model import Design
from pmjoint.design.variables import cholesky_factor
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.units import from_entry
from pmjoint.pilot.features import (
    Spreads,
    fitted_curves,
    spreads_at_risk,
    spreads_in_population,
    unseen_spreads,
)
from pmjoint.pilot.fit import Pilot, pilot_fit, rough_orders, stand_in
from pmjoint.pilot.identification import refuse_noiseless, warn_of_confounded_errors
from pmjoint.priors.baselines import baseline_block
from pmjoint.priors.blocks import Block
from pmjoint.priors.effects import EffectStructure, effect_structure
from pmjoint.priors.extras import family_blocks, masking_block
from pmjoint.priors.hazards import hazard_block, with_limits
from pmjoint.priors.markers import marker_block
from pmjoint.spec import JointSpec

_MOST_SHIFT = 0.5  # posterior SDs, of an estimate of the pilot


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
    """The associations' priors need the subjects' curves, so the pilot runs on guessed ones."""
    design, cohort = learn(spec, data)
    structure = effect_structure(design, cohort)
    warn_of_confounded_errors(design, cohort, structure)
    guessed = spreads_in_population(design, cohort, structure.guess)
    setup = piloted(design, cohort, _blocks(design, cohort, guessed), structure)
    refuse_noiseless(design, setup.pilot.parameters)
    if not any(hazard.links for hazard in design.hazards):
        return setup
    curves = fitted_curves(design, cohort, setup.pilot.parameters, rough_orders(design))
    found = spreads_at_risk(design, cohort, curves, guessed)
    blocks = setup.blocks | _hazard_blocks(design, cohort, found)
    for k, hazard in enumerate(design.hazards):
        if hazard.links:
            unseen = unseen_spreads(design, k, cohort, curves, setup.pilot_cholesky)
            blocks[f"{hazard.slug}_coef"] = with_limits(blocks[f"{hazard.slug}_coef"], unseen)
    if any(_was_held_back(setup, block) for block in blocks.values()):
        setup = piloted(design, cohort, blocks, structure, setup.pilot)
    return replace(setup, blocks=blocks)


def _hazard_blocks(design: Design, cohort: Cohort, spreads: Spreads) -> dict[str, Block]:
    blocks = [hazard_block(design, k, cohort, own) for k, own in enumerate(spreads)]
    return {block.name: block for block in blocks if block.free}


def _blocks(design: Design, cohort: Cohort, spreads: Spreads) -> dict[str, Block]:
    blocks = [
        marker_block(design, marker, cohort, visits)
        for marker, visits in zip(design.markers, cohort.visits, strict=True)
    ]
    blocks += _hazard_blocks(design, cohort, spreads).values()
    blocks += [baseline_block(design, k, cohort) for k in range(len(design.hazards))]
    blocks += [block for marker in design.markers for block in family_blocks(design, marker)]
    blocks += [masking_block(design, cohort)] if design.spec.masking else []
    return {block.name: block for block in blocks}


def _was_held_back(setup: Setup, block: Block) -> bool:
    """Whether the pilot's prior on some coordinate was narrow enough, beside this one, to matter."""
    pilot, used = setup.pilot, setup.blocks[block.name]
    before, after = (np.array([stand_in(f)[1] for f in b.free], float) for b in (used, block))
    change = before**-2 - after**-2
    precision = pilot.information[block.name] + after**-2
    shift = np.abs(pilot.free[block.name]) * change / np.sqrt(precision)
    return bool(((shift > _MOST_SHIFT) | (change > precision)).any())


def piloted(
    design: Design,
    cohort: Cohort,
    blocks: dict[str, Block],
    structure: EffectStructure,
    earlier: Pilot | None = None,
) -> Setup:
    likelihood = Likelihood(design, cohort, from_entry(design, cohort))
    pilot = pilot_fit(likelihood, list(blocks.values()), structure, earlier)
    return Setup(design, cohort, blocks, structure, pilot)
