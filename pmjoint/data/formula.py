"""Covariate formulas. formulaic expands their terms; it never evaluates any of them."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.formula import Formula, SimpleFormula
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode

from pmjoint.data.expressions import ALLOWED, Expression, quote, read_expression
from pmjoint.errors import SpecError

MAX_LENGTH = 5_000
MAX_TERMS = 1_000

Term = tuple[Expression, ...]

_TOKEN = re.compile(
    r"""
    "[^"]*" | '[^']*' | %in%
    | `(?P<quoted>(?:[^`]|``)+)`
    | (?<![\w.]) (?P<bare>[^\W\d](?:\w|\.(?!_))*+) (?!\s*\(|\s*=(?!=))  # no function or keyword
    """,
    re.VERBOSE,
)
_QUOTED = re.compile(r""" "[^"]*" | '[^']*' """, re.VERBOSE)
_OFFSET_CALL = re.compile(r"\boffset\s*\(")


def check_formula(formula: str | Sequence[str], *, allow_offset: bool = False) -> str:
    """A formula, or a list of column names, as a formula that is known to be valid.

    ``""`` means no covariates. Raises SpecError for bad syntax, for anything but column names,
    literals, arithmetic and the listed transforms, and beyond 5,000 characters or 1,000 terms.
    """
    if not isinstance(formula, str):
        names = list(formula) if isinstance(formula, Iterable) else [formula]
        if not all(isinstance(name, str) and name.strip() for name in names):
            raise SpecError(
                f"Covariates are a formula or a list of column names, not {formula!r:.80}."
            )
        formula = " + ".join(map(quote, names))
    formula = formula.strip().removeprefix("~").strip()
    if offsets_of(formula) and not allow_offset:
        raise SpecError(
            f"Cannot use the formula {formula!r:.200}: offset() belongs in a marker's covariates, "
            "not in a hazard or in by=. Without offset(), the term gets a coefficient of its own."
        )
    return formula if _parse(formula) else ""


def terms_of(formula: str) -> tuple[Term, ...]:
    """The terms that have coefficients, each a product of factors; main effects first."""
    return tuple(term for term in _parse(formula) if not term[0].is_offset)


def offsets_of(formula: str) -> tuple[Expression, ...]:
    """What is inside each ``offset(...)``."""
    return tuple(term[0].arguments[0] for term in _parse(formula) if term[0].is_offset)


def without_offsets(formula: str) -> str:
    """The formula as it was written if it has no offset, and otherwise its other terms."""
    if not offsets_of(formula):
        return formula
    return " + ".join(":".join(factor.text for factor in term) for term in terms_of(formula))


@lru_cache(maxsize=256)
def _parse(formula: str) -> tuple[Term, ...]:
    """Every term but the intercept."""
    if len(formula) > MAX_LENGTH:
        raise SpecError(f"A formula may have {MAX_LENGTH:,} characters, not {len(formula):,}.")
    try:
        return _expand(*_hide_names(formula))
    except (FormulaicError, SyntaxError, RecursionError, OverflowError, LookupError):
        reason = "its syntax is wrong. Put a name with spaces or symbols in backticks: `my name`"
    except ValueError as error:
        reason = str(error)
    raise SpecError(f"Cannot use the formula {formula!r:.200}: {reason}.")


def _hide_names(formula: str) -> tuple[str, dict[str, str]]:
    """Swap column names for plain placeholders, so that no parser takes a name for code."""
    stem = "column"
    while stem in formula:
        stem += "x"
    placeholders: dict[str, str] = {}

    def swap(match: re.Match[str]) -> str:
        name = match["bare"] or (match["quoted"] or "").replace("``", "`")
        if not name:
            return match[0]
        return f" {placeholders.setdefault(name, f'{stem}{len(placeholders)}_')} "

    hidden = _TOKEN.sub(swap, formula)
    return hidden, {placeholder: name for name, placeholder in placeholders.items()}


def _expand(formula: str, columns: dict[str, str]) -> tuple[Term, ...]:
    unquoted = _QUOTED.sub("", formula)
    if "|" in unquoted:
        raise ValueError(
            "give only the covariates, with no |. Each subject's random effects come from the "
            "trajectory, as in Linear(random=...). Random effects of other groups, such as sites, "
            "are not supported: use the group as a covariate, C(site), or as a hazard's strata="
        )
    _count_terms(DefaultFormulaParser(include_intercept=False).get_ast(formula))
    expanded = Formula(formula)
    if not isinstance(expanded, SimpleFormula):
        raise ValueError("give only the covariates, with no ~")
    products = [[factor.expr for factor in term.factors] for term in expanded]
    if ["1"] not in products:
        raise ValueError("the intercept is always part of the model, and cannot be removed")
    products.remove(["1"])
    terms = tuple(tuple(read_expression(code, columns) for code in codes) for codes in products)
    for factor in (factor for term in terms for factor in term):
        if all(part.column is None for part in factor.walk()):
            raise ValueError(f"{factor.text} uses no column; put arithmetic inside I(...)")
    offsets = [term for term in terms if len(term) == 1 and term[0].is_offset]
    crossed = any(factor.is_offset for term in terms if len(term) > 1 for factor in term)
    # A call that is not among the terms was nested, repeated or subtracted.
    if crossed or len(offsets) != len(_OFFSET_CALL.findall(unquoted)):
        raise ValueError("add each offset() once, as a term of its own: age + offset(log(days))")
    used = {part.column for term in terms for factor in term for part in factor.walk()}
    if unused := [name for name in columns.values() if name not in used]:
        raise ValueError(f"- removes {unused[0]!r} altogether; for a difference, write I(a - b)")
    return terms


def _count_terms(node: Any) -> int:
    """An upper bound on the expansion, taken first because crossing grows exponentially."""
    if not isinstance(node, ASTNode):
        return 1
    symbol, operands = node.operator.symbol, list(node.args)
    counts = [_count_terms(operand) for operand in operands]
    if not counts:
        raise ValueError(f"{symbol} is not allowed; {ALLOWED}")
    total = sum(counts)
    squared = symbol in (":", "*") and str(operands[0]) == str(operands[1])
    if counts[0] == 1 and (squared or symbol in ("**", "^")):
        raise ValueError(f"{symbol} crosses terms; for a power, write I(age ** 2)")
    if symbol in ("**", "^"):
        if not str(operands[1]).isdecimal():
            raise SyntaxError
        total = counts[0] ** min(int(str(operands[1])), MAX_TERMS)
    elif symbol in (":", "*"):
        total = counts[0] * counts[1] + (total if symbol == "*" else 0)
    if total > MAX_TERMS:
        raise ValueError(f"it expands to more than {MAX_TERMS:,} terms")
    return total
