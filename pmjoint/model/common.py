"""Hazard coefficients that several causes share."""

from pmjoint.components.priors import Prior
from pmjoint.design.model import Design
from pmjoint.errors import SpecError
from pmjoint.priors.blocks import Block


class CommonTerms:
    """The first cause with a common term draws its coefficient, and the others reuse it."""

    def __init__(self, design: Design) -> None:
        self._names = design.spec.common
        self._terms: dict[tuple[str, int], tuple[str, str]] = {}
        self._first: dict[str, tuple[int, tuple]] = {}
        self._reused: set[str] = set()
        self.variables: set[str] = set()
        for hazard in design.hazards:
            for j, label in enumerate(hazard.labels + hazard.association_labels):
                keys = (
                    ["association"]
                    if j >= len(hazard.labels)
                    else [label, label.partition("[")[0] * (":" not in label)]
                )
                if name := next((key for key in keys if key in self._names), None):
                    self._terms[f"{hazard.slug}_coef", j] = name, label
                    kind = "association" if name == "association" else "coef"
                    self.variables.add(f"{hazard.slug}_{kind}")

    def earlier(self, block: Block, index: int) -> int | None:
        """The handle of this coordinate, if it is common and another cause has drawn it."""
        if (term := self._terms.get((block.name, index))) is None:
            return None
        (name, label), free = term, block.free[index]
        if not isinstance(free.prior, Prior) or (block.mixing[index] != 0).sum() > 1:
            raise SpecError(
                f"{label!r} cannot be common: it is shrunken, varies or has an interaction."
            )
        if label not in self._first:
            return None
        handle, (prior, effect) = self._first[label]
        if (free.is_given and free.prior != prior) or effect != free.effect:
            raise SpecError(
                f"{label!r} is common to the causes, so give its prior on the first of them."
            )
        self._reused.add(name)
        return handle

    def note(self, block: Block, index: int, handle: int) -> None:
        if term := self._terms.get((block.name, index)):
            self._first.setdefault(
                term[1], (handle, (block.free[index].prior, block.free[index].effect))
            )

    def check(self) -> None:
        if idle := [name for name in self._names if name not in self._reused]:
            raise SpecError(
                f"common names {idle[0]!r}, which is not a term of two or more hazards."
            )
