"""The functions that terms and steps apply, with their derivatives. They are compiled only once."""

import math
from typing import Any

import numba

from pmjoint.kernel import program as pg
from pmjoint.kernel.lanes import erfc, exp, if_positive, lanes, log, maximum

_called = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)
_LOG_ROOT_2PI = math.log(2 * math.pi) / 2


@_called
def _gamma(x: Any) -> tuple[Any, Any]:
    """log Γ and its derivative, by Stirling's series eight steps up."""
    product, slope = lanes(1.0), lanes(0.0)
    for _ in range(8):
        product, slope, x = product * x, slope * x + product, x + 1.0
    inverse, logarithm = 1.0 / x, log(x)
    square = inverse * inverse
    series = 1 / 12 - square * (
        1 / 360 - square * (1 / 1260 - square * (1 / 1680 - square / 1188.0))
    )
    bend = 1 / 12 - square * (1 / 120 - square * (1 / 252 - square * (1 / 240 - square / 132.0)))
    value = (x - 0.5) * logarithm - x + _LOG_ROOT_2PI + inverse * series - log(product)
    return value, logarithm - 0.5 * inverse - square * bend - slope / product


@_called
def step_function(function: int, x: Any) -> tuple[Any, Any]:
    if function == pg.LOG_GAMMA:
        return _gamma(x)
    logarithm = log(x)
    if function == pg.LOG:
        return logarithm, 1.0 / x
    return x * logarithm, logarithm + 1.0


@_called
def term_function(kind: int, eta: Any, a: Any, b: Any) -> tuple[Any, Any, Any, Any, Any]:
    """A measurement's log density; its derivatives in eta, a and b; and a positive curvature."""
    if kind == pg.POISSON:
        mean = exp(eta)
        return a * eta - b * mean, a - b * mean, eta, -mean, b * mean
    if kind == pg.STUDENT:
        spread = 1.0 + b * eta * eta
        logarithm, bend = log(spread), 2.0 * a * b / spread
        return -a * logarithm, -bend * eta, -logarithm, -a * eta * eta / spread, bend
    if kind == pg.CENSORED_NORMAL:
        z = b * eta
        inverse, log_normal = 1.0 / maximum(z * z, 1.0), -0.5 * z * z - _LOG_ROOT_2PI
        tail = 0.5 * log(inverse) + log_normal - inverse * (1.0 - 2.5 * inverse)
        value = if_positive(z + 30.0, log(0.5 * erfc(-z * 0.5**0.5)), tail)
        ratio = exp(log_normal - value)
        return value, b * ratio, lanes(0.0), eta * ratio, b * b * maximum(ratio * (ratio + z), 0.0)
    small = exp(-maximum(eta, -eta))
    high = 1.0 / (1.0 + small)
    low = small * high
    p, rest = if_positive(eta, high, low), if_positive(eta, low, high)
    if kind == pg.BINOMIAL:
        softplus = maximum(eta, 0.0) - log(high)
        return a * eta - b * softplus, a - b * p, eta, -softplus, b * p * rest
    first, d_first = _gamma(b * p)
    second, d_second = _gamma(b * rest)
    d_eta = p * rest * (a - b * (d_first - d_second))
    bend = b * p * rest + 0.7 * (p * p + rest * rest)  # about the Fisher information
    return a * p - first - second, d_eta, p, -p * d_first - rest * d_second, bend
