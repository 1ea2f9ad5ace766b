"""Print what a program computes for one unit."""

import numpy as np

from pmjoint.design.model import Design
from pmjoint.kernel.program import (
    ONE,
    PARAMETERS,
    ZERO,
    Function,
    Kind,
    Program,
    Record,
    Tables,
    read,
)

_INPUTS = {Kind.HAZARD: ("total", "after", "event"), Kind.SITE: ("pull",)}
_MEASUREMENT_INPUTS = ("a", "b", "mask")


def listing(program: Program, design: Design, unit: int = 0) -> str:
    """The shared steps, then the steps, pairs and terms of the unit's block, with its lane's data.

    Steps whose data is zero in that lane are left out, and so are a term's slots that are ``ZERO``.
    """
    if not 0 <= unit < program[-1].units.stop:
        raise IndexError(f"The program's units are 0 to {program[-1].units.stop - 1}, not {unit}.")
    part = next(part for part in program if unit < part.units.stop)
    tables = read(part.buffers)
    index, lane = np.argwhere(tables.units == unit - part.units.start)[0]
    block, names = tables.blocks[index], _slot_names(tables, design)
    shared_steps = tables.steps[: tables.header.n_shared_steps]
    own_steps = tables.steps[block.first_step : block.end_step]
    terms = tables.terms[block.first_term : block.end_term]
    pairs = tables.pairs[: block.n_pairs]
    sections = {
        "shared steps": _steps(tables, shared_steps, lane, names),
        "steps": _steps(tables, own_steps, lane, names),
        "pairs": [f"Q[{pair.row}, {pair.column}] += {names[pair.slot]}" for pair in pairs],
        "terms": [_term(tables, term, names) for term in terms],
    }
    effects = f"{block.n_nodes} nodes" if block.n_nodes else "sampled effects"
    lines = [f"unit {unit}: block {index}, lane {lane}, {effects}"]
    for title, section in sections.items():
        if section:
            lines += [title, *(f"  {line}" for line in section)]
    return "\n".join(lines)


def _slot_names(tables: Tables, design: Design) -> list[str]:
    header = tables.header
    names = [f"s{slot}" for slot in range(header.max_slots)]
    names[ZERO], names[ONE] = "0", "1"
    for name, positions in design.slices.items():
        for j, position in enumerate(positions):
            names[PARAMETERS + position] = f"{name}[{j}]"
    names[header.constant_slot] = "constant"
    names[header.censored_slot] = "censored"
    names[header.weight_slot] = "weight"
    for column in range(len(tables.effect_of)):
        names[header.first_state_slot + column] = f"fixed[{column}]"
        names[header.first_linear_slot + column] = f"linear[{column}]"
    for column in range(header.n_offsets):
        names[header.first_offset_slot + column] = f"offset[{column}]"
    return names


def _steps(tables: Tables, steps: np.ndarray, lane: int, names: list[str]) -> list[str]:
    lines = []
    for step in steps:
        data = tables.data[step.data_row, lane]
        if data == 0:
            continue
        source = names[step.source]
        if step.function != Function.IDENTITY:
            source = f"{Function(step.function).name.lower()}({source})"
        factors = [factor for factor in (f"{data:.4g}", source) if factor != "1"]
        lines.append(f"{names[step.target]} += {' * '.join(factors) or '1'}")
    return lines


def _term(tables: Tables, term: Record, names: list[str]) -> str:
    parts = [names[slot] for slot in (term.intercept, term.common) if slot != ZERO]
    for c in range(term.n_columns):
        column = tables.columns[term.first_column + c]
        parts.append(f"{names[term.first_loading + c]} * state[{column}]")
    kind = Kind(term.kind)
    fields = [f"eta = {' + '.join(parts) or '0'}"]
    for field in _INPUTS.get(kind, _MEASUREMENT_INPUTS):
        if term[field] != ZERO:
            fields.append(f"{field} = {names[term[field]]}")
    if term.follows:
        fields.append("follows")
    return f"{kind.name}: {', '.join(fields)}"
