"""A numba type that holds one number for each of ``WIDTH`` subjects.

numba has no vector ``exp`` and seldom vectorises a long loop body. With this type the kernels read
as code for one subject, and compile to SIMD instructions on any processor.
"""

import hashlib
import math
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing import arraydecl, templates
from numba.extending import intrinsic, lower_cast, models, register_model
from scipy import special

WIDTH = 16
Lanes = Any  # it exists only in compiled code

_DOUBLES = ir.VectorType(ir.DoubleType(), WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(64), WIDTH)
_FLAGS = ("contract",)


class _LanesType(types.Type):
    def unify(self, context: Any, other: Any) -> Any:
        return self if isinstance(other, types.Float) else None

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return numba.core.typeconv.Conversion.safe if isinstance(other, types.Float) else None


lanes_type = _LanesType("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _DOUBLES)


@lower_cast(types.Float, _LanesType)
def _broadcast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    first = builder.insert_element(_DOUBLES(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)([0] * WIDTH))


def _call(builder: Any, name: str, *args: Any) -> Any:
    kind = ir.FunctionType(_DOUBLES, [_DOUBLES] * len(args))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f64")
    return builder.call(function, args)


def _full(value: float) -> Any:
    return _DOUBLES([float(value)] * WIDTH)


def _horner(builder: Any, x: Any, coefficients: Any) -> Any:
    result = _full(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = _call(builder, "fmuladd", result, x, _full(coefficient))
    return result


def _larger(builder: Any, a: Any, b: Any) -> Any:
    """``a`` unless ``b`` is larger, so a NaN in ``a`` is kept."""
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", b, a), b, a)


def _fitted(function: Callable, degree: int, low: float, high: float) -> np.ndarray:
    series = np.polynomial.Chebyshev.interpolate(function, degree, domain=[low, high])
    return series.convert(kind=np.polynomial.Polynomial).coef


_LOG2 = math.log(2)
_EXP_SERIES = _fitted(np.exp, 9, -_LOG2 / 2, _LOG2 / 2)
_ATANH_SERIES = [2 / (2 * k + 1) for k in range(10)]
# In the share k / (k + x), erfcx(x) is that share times a smooth function.
_ERFCX_KNEE = 4.0
_ERFCX_SERIES = _fitted(
    lambda s: special.erfcx(_ERFCX_KNEE / (s + 0.5) - _ERFCX_KNEE) / (s + 0.5), 19, -0.5, 0.5
)
# Adding this rounds a double to an integer, and leaves that integer plus the bias in its low bits.
_ROUNDER = 1.5 * 2.0**52 + 1023


def _exp(builder: Any, x: Any) -> Any:
    x = _smaller(builder, _larger(builder, x, _full(-700)), _full(700))
    shifted = _call(builder, "fmuladd", x, _full(1 / _LOG2), _full(_ROUNDER))
    rest = _call(builder, "fmuladd", builder.fsub(shifted, _full(_ROUNDER)), _full(-_LOG2), x)
    power = builder.shl(builder.bitcast(shifted, _INTEGERS), _INTEGERS([52] * WIDTH))
    return builder.fmul(_horner(builder, rest, _EXP_SERIES), builder.bitcast(power, _DOUBLES))


def _log(builder: Any, x: Any) -> Any:
    def bits(value: float) -> Any:
        return _INTEGERS([int(np.float64(value).view(np.int64))] * WIDTH)

    # Split x into 2^k m with m in [sqrt(1/2), sqrt(2)), then log m = 2 atanh((m - 1) / (m + 1)).
    moved = builder.add(builder.bitcast(x, _INTEGERS), builder.sub(bits(1), bits(0.5**0.5)))
    biased = builder.or_(builder.lshr(moved, _INTEGERS([52] * WIDTH)), bits(2.0**52))
    power = builder.fsub(builder.bitcast(biased, _DOUBLES), _full(2.0**52 + 1023))
    fraction = builder.and_(moved, _INTEGERS([2**52 - 1] * WIDTH))
    m = builder.bitcast(builder.add(fraction, bits(0.5**0.5)), _DOUBLES)
    s = builder.fdiv(builder.fsub(m, _full(1)), builder.fadd(m, _full(1)))
    series = builder.fmul(s, _horner(builder, builder.fmul(s, s), _ATANH_SERIES))
    result = _call(builder, "fmuladd", power, _full(_LOG2), series)
    valid = builder.and_(
        builder.fcmp_ordered(">", x, _full(0)), builder.fcmp_ordered("<", x, _full(math.inf))
    )
    return builder.select(valid, result, _full(math.nan))


def _erfcx(builder: Any, x: Any) -> Any:
    share = builder.fdiv(_full(_ERFCX_KNEE), builder.fadd(x, _full(_ERFCX_KNEE)))
    return builder.fmul(share, _horner(builder, builder.fsub(share, _full(0.5)), _ERFCX_SERIES))


def _elementwise(emit: Callable, arity: int) -> Any:
    """An intrinsic on lanes; plain floats among its arguments are broadcast."""
    signature = lanes_type(*[lanes_type] * arity)

    def typed() -> Any:
        return signature, lambda context, builder, _, args: emit(builder, *args)

    typers = {
        1: lambda context, a: typed(),
        2: lambda context, a, b: typed(),
        3: lambda context, a, b, c: typed(),
    }
    return intrinsic(typers[arity])


exp = _elementwise(_exp, 1)
"""Exponential, to 1e-13 relative. Arguments are clipped to ±700."""
log = _elementwise(_log, 1)
"""Logarithm; NaN unless the argument is positive and finite."""
sqrt = _elementwise(lambda builder, x: _call(builder, "sqrt", x), 1)
erfcx = _elementwise(_erfcx, 1)
"""exp(x²) erfc(x), to 1e-13 relative, where x is not negative."""
lanes = _elementwise(lambda builder, x: x, 1)
maximum = _elementwise(_larger, 2)
minimum = _elementwise(_smaller, 2)
if_positive = _elementwise(
    lambda builder, x, a, b: builder.select(builder.fcmp_ordered(">", x, _full(0)), a, b), 3
)


def _type_first(function: Callable, typer: Callable) -> None:
    """numba tries the CPU's rules before its generic ones, which take a quarter of a compile."""

    @templates.infer_global(function)
    class Rule(templates.AbstractTemplate):
        metadata: ClassVar = {"target": "cpu"}

        def generic(self, args: tuple, kws: dict) -> Any:
            return typer(*args)


def _type_item(array: Any, index: Any) -> Any:
    """numba's own rule for indexing, on the kinds of array that the kernels read."""
    if not isinstance(array, types.Array):
        return None
    ours = array.dtype in (lanes_type, types.uint32) or isinstance(array.dtype, types.Record)
    if ours and all(isinstance(i, types.Integer) for i in getattr(index, "types", [index])):
        found = arraydecl.get_array_index_type(array, index)
        return templates.signature(found.result, array, found.index)
    return None


def _define(operators: tuple, instruction: str) -> None:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # The loops are short and already wide, so unrolling them only slows compiling.
        builder.function.attributes.add("optsize")
        a, b = (
            context.cast(builder, value, kind, lanes_type)
            for value, kind in zip(args, signature.args, strict=True)
        )
        return getattr(builder, instruction)(a, b, flags=_FLAGS)

    def typer(*kinds: Any) -> Any:
        fits = lanes_type in set(kinds) <= {lanes_type, types.float64}
        return templates.signature(lanes_type, *kinds) if fits else None

    for function in operators:
        _type_first(function, typer)
        for pair in (_LanesType, _LanesType), (_LanesType, types.Float), (types.Float, _LanesType):
            numba.extending.lower_builtin(function, *pair)(emit)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub, operator.isub), "fsub")
_define((operator.mul, operator.imul), "fmul")
_define((operator.truediv, operator.itruediv), "fdiv")
_type_first(operator.neg, lambda x: templates.signature(x, x) if x == lanes_type else None)
_type_first(operator.getitem, _type_item)


@numba.extending.lower_builtin(operator.neg, _LanesType)
def _negative(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.fneg(args[0])


@intrinsic
def total(context: Any, x: Any) -> Any:
    """The sum over subjects."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.DoubleType(), _DOUBLES])
        name = f"llvm.vector.reduce.fadd.v{WIDTH}f64"
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(function, [ir.DoubleType()(0), args[0]], fastmath=("reassoc",))

    return types.float64(lanes_type), emit


@intrinsic
def view(context: Any, array: Any) -> Any:
    """See a C-ordered float array of shape (..., WIDTH) as lanes of shape (...).

    The view does not own its memory: the caller keeps the array alive.
    """
    result = types.Array(lanes_type, array.ndim - 1, "C", aligned=False)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = context.make_array(array)(context, builder, args[0])
        target = context.make_array(result)(context, builder)
        context.populate_array(
            target,
            data=builder.bitcast(source.data, _DOUBLES.as_pointer()),
            shape=cgutils.unpack_tuple(builder, source.shape)[:-1],
            strides=cgutils.unpack_tuple(builder, source.strides)[:-1],
            itemsize=context.get_constant(types.intp, 8 * WIDTH),
            meminfo=None,
        )
        return target._getvalue()

    return result(array), emit


@intrinsic
def floats(context: Any, array: Any) -> Any:
    """The reverse of ``view``: see lanes of shape (row,) as floats of shape (row, WIDTH)."""
    result = types.Array(types.float64, 2, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = context.make_array(array)(context, builder, args[0])
        target = context.make_array(result)(context, builder)
        width, size = (context.get_constant(types.intp, n) for n in (WIDTH, 8))
        context.populate_array(
            target,
            data=builder.bitcast(source.data, ir.DoubleType().as_pointer()),
            shape=[source.nitems, width],
            strides=[source.itemsize, size],
            itemsize=size,
            meminfo=None,
        )
        return target._getvalue()

    return result(array), emit


@intrinsic
def keep(context: Any, arrays: Any) -> Any:
    """Use a tuple of arrays, so that numba does not free them earlier, while they have views."""
    return types.none(arrays), lambda context, *_: context.get_dummy_value()


# numba's cache watches only the file that defines a kernel, so entry points close over this too.
_SOURCES = (
    "lanes.py",
    "program.py",
    "densities.py",
    "blocks.py",
    "gaussian.py",
    "nodes.py",
    "terms.py",
    "evaluation.py",
    "sites.py",
)
SOURCE_HASH = hashlib.sha256(
    b"".join(Path(__file__).with_name(name).read_bytes() for name in _SOURCES)
).hexdigest()[:16]

helper = numba.njit(
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    _nrt=False,
    forceinline=True,
)
"""Decorator for the parts of a kernel. They allocate nothing, so need no reference counting."""
body = numba.njit(inline="always")
"""Decorator for code that is pasted into its caller. A main loop would otherwise compile twice."""
