"""Keep one study's fits out of another's file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pmjoint.components.base import to_record
from pmjoint.errors import StorageError
from pmjoint.posterior.fit import describe
from pmjoint.simulation.tables import Simulation
from pmjoint.spec import JointSpec
from pmjoint.workflows.replicates import Analysis, Protocol
from pmjoint.workflows.store import Store

_DATA = "simulated data"


def claim(store: Store, protocol: Protocol, models: Mapping[str, Analysis]) -> None:
    """Record what the study is, and refuse a file that holds the fits of another."""
    first = protocol.draw(1)
    common = _common(protocol, first)
    own = {f"model {name!r}": _described(protocol, model, first) for name, model in models.items()}
    # Only what gave a fit is binding, so that a mistake which gave none can be put right.
    fitted = {f"model {key[0]!r}" for key in store if isinstance(key, list)}
    for what, value in (common | own).items():
        binding = what in fitted or (fitted and what in common)
        if binding and not _same(what, store[what], value):
            raise StorageError(
                f"{store.path} holds a study that differs in its {what}. Give another path, or "
                "delete that file to start again."
            )
    store.update(common | own)


def _same(what: str, stored: Any, value: Any) -> bool:
    if what == _DATA:
        return len(stored) == len(value) and np.allclose(stored, value, 1e-7, 0)
    return stored == value


def _common(protocol: Protocol, first: Simulation) -> dict[str, Any]:
    """The scenario is known by what it returns."""
    tables = [first.truth.to_frame(), first.subjects, first.visits]
    options = sorted(protocol.options.items())
    return {
        "seed": protocol.seed,
        "settings": repr([protocol.scores, protocol.prob, protocol.effects, options]),
        "outcomes": first.subjects["cause"].value_counts().to_dict(),
        # Sums, not a hash, since another processor may round the last digit its own way.
        _DATA: [
            x for t in tables for x in [len(t), *t.select_dtypes("number").abs().sum().tolist()]
        ],
    }


def _described(protocol: Protocol, analysis: Analysis, drawn: Simulation) -> Any:
    """A function is known by the model that it builds."""
    if isinstance(analysis, JointSpec):
        return to_record(analysis)
    try:
        model = protocol.model(analysis, drawn)
    except Exception as error:  # that fit fails too, and is reported with the others
        return type(error).__name__
    variables = sorted(v.name for v in [*model.basic_RVs, *model.potentials])
    possible = model["pmjoint_possible"].data.astype(int)
    outcomes = np.bincount(possible @ 2 ** np.arange(possible.shape[1])).tolist()
    return [str(describe(model)), variables, outcomes]
