"""One factor of a formula, such as ``log(dose + 1)``, as a tree that is never run as Python."""

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pmjoint.data.labels import label_of
from pmjoint.data.transforms import ELEMENTWISE, LEARNT, Transform

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_MAX_DEPTH = 50
ALLOWED = (
    "a formula may hold only column names, numbers, arithmetic, comparisons and the functions "
    + ", ".join(["C", "offset", *ELEMENTWISE, *LEARNT])
)


@dataclass(frozen=True)
class Expression:
    """A column, a number, or a function or transform of ``arguments``; identified by its text."""

    text: str
    column: str | None = field(default=None, compare=False)
    number: float | None = field(default=None, compare=False)
    function: Callable[..., Any] | None = field(default=None, compare=False)
    transform: Transform | None = field(default=None, compare=False)
    arguments: tuple["Expression", ...] = field(default=(), compare=False)
    is_factor: bool = field(default=False, compare=False)
    reference: str | None = field(default=None, compare=False)
    is_offset: bool = field(default=False, compare=False)

    @property
    def width(self) -> int | None:
        """The number of columns of a basis; None for anything else."""
        return None if self.transform is None else self.transform.width

    def walk(self) -> Iterator["Expression"]:
        yield self
        for argument in self.arguments:
            yield from argument.walk()


def quote(name: str) -> str:
    """A column's name as a formula spells it."""
    return name if name.isidentifier() and name.isascii() else f"`{name.replace('`', '``')}`"


def read_expression(code: str, columns: Mapping[str, str]) -> Expression:
    """Read a factor whose column names were replaced by the keys of ``columns``.

    Raises ValueError or SyntaxError for anything outside the allowed language.
    """
    return _read(ast.parse(code, mode="eval").body, columns, depth=0)


def _read(node: ast.expr, columns: Mapping[str, str], depth: int) -> Expression:
    if depth > _MAX_DEPTH:
        raise ValueError(f"an expression is nested more than {_MAX_DEPTH} deep")
    text = ast.unparse(node)
    for placeholder, name in columns.items():
        text = text.replace(placeholder, quote(name))

    def read(*operands: ast.expr) -> tuple[Expression, ...]:
        arguments = tuple(_read(operand, columns, depth + 1) for operand in operands)
        if inner := [a.text for a in arguments if a.is_factor or a.width]:
            raise ValueError(f"{inner[0]} gives several columns, so it cannot be inside {text}")
        return arguments

    match node:
        case ast.Name(id=name) if name in columns:
            return Expression(text, column=columns[name])
        case ast.Constant(value=int() | float() as number):
            return Expression(text, number=float(number))
        case ast.BinOp(op=ast.BitXor()):
            raise ValueError("write a power with **, as in I(age ** 2)")
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return Expression(text, function=_OPERATORS[type(op)], arguments=read(left, right))
        case ast.Compare(left, [test], [right]) if type(test) in _OPERATORS:
            return Expression(text, function=_OPERATORS[type(test)], arguments=read(left, right))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return Expression(text, function=_OPERATORS[type(sign)], arguments=read(operand))
        case ast.Call(ast.Name(id=name), [operand], []) if name in ELEMENTWISE:
            return Expression(text, function=ELEMENTWISE[name], arguments=read(operand))
        case ast.Call(ast.Name(id=name), [operand, *options], keywords) if name in LEARNT:
            transform = _transform(name, options, keywords)
            return Expression(text, transform=transform, arguments=read(operand))
        case ast.Call(ast.Name(id="offset"), [operand], []):
            arguments = read(operand)
            if learnt := [part.text for part in arguments[0].walk() if part.transform]:
                raise ValueError(f"an offset is known beforehand, so make {learnt[0]} a column")
            return Expression(text, arguments=arguments, is_offset=True)
        case ast.Call(ast.Name(id="offset")):
            raise ValueError("offset takes one argument, as in offset(log(exposure))")
        case ast.Call(ast.Name(id="C"), [ast.Name(id=name), *options], keywords) if name in columns:
            reference = _reference(options, keywords)
            return Expression(text, column=columns[name], is_factor=True, reference=reference)
    raise ValueError(f"{text} is not allowed; {ALLOWED}")


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise ValueError("a function's options must be numbers or quoted labels") from None


def _transform(name: str, options: list[ast.expr], keywords: list[ast.keyword]) -> Transform:
    signature = inspect.signature(LEARNT[name])
    named = {str(keyword.arg): _literal(keyword.value) for keyword in keywords}
    try:
        bound = signature.bind(*map(_literal, options), **named)
    except TypeError:
        raise ValueError(f"{name} takes ({', '.join(['x', *signature.parameters])})") from None
    return LEARNT[name](*bound.args, **bound.kwargs)


def _reference(options: list[ast.expr], keywords: list[ast.keyword]) -> str | None:
    match options, keywords:
        case [], []:
            return None
        case [ast.Call(function, inner, named)], [] if ast.unparse(function) in (
            "Treatment",
            "contr.treatment",
        ):
            return _reference(inner, named)
        case ([level], []) | ([], [ast.keyword("ref" | "reference" | "base", level)]):
            return label_of(_literal(level))
    raise ValueError('C takes a column and a reference level, as in C(sex, ref="male")')
