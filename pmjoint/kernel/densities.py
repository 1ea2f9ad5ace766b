"""The functions that terms and steps apply, with their derivatives. They are compiled only once."""

import math
from typing import NamedTuple

import numba

from pmjoint.kernel.lanes import Lanes, erfcx, exp, if_positive, lanes, log, maximum
from pmjoint.kernel.program import Function, Kind

_called = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)
_ROOT_2PI = math.sqrt(2 * math.pi)
_LOG_ROOT_2PI = math.log(_ROOT_2PI)


class Measurement(NamedTuple):
    """A measurement's log density, and its derivatives."""

    value: Lanes
    slope: Lanes  # in η
    slope_a: Lanes
    slope_b: Lanes
    bend: Lanes  # about minus the second in η, but never negative; it only places the nodes


@_called
def _gamma(x: Lanes) -> tuple[Lanes, Lanes]:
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
def step_function(function: int, x: Lanes) -> tuple[Lanes, Lanes]:
    """The value and the derivative. ``run_steps`` does IDENTITY and EXP itself."""
    if function == Function.LOG_GAMMA:
        return _gamma(x)
    if function == Function.SQUARE:
        return x * x, 2.0 * x
    logarithm = log(x)
    if function == Function.LOG:
        return logarithm, 1.0 / x
    return x * logarithm, logarithm + 1.0  # X_LOG_X


@_called
def measurement(kind: int, eta: Lanes, a: Lanes, b: Lanes) -> Measurement:
    if kind == Kind.LOG_RATE:  # a η − b e^η
        rate = exp(eta)
        return Measurement(a * eta - b * rate, a - b * rate, eta, -rate, b * rate)

    if kind == Kind.STUDENT:  # −a log(1 + b η²)
        spread = 1.0 + b * eta * eta
        logarithm, bend = log(spread), 2.0 * a * b / spread
        return Measurement(-a * logarithm, -bend * eta, -logarithm, -a * eta * eta / spread, bend)

    if kind == Kind.CENSORED_NORMAL:  # log Φ(b η)
        z = b * eta
        # Φ(−|z|) = scaled × bell. Below zero only their logs are taken, which cannot underflow.
        scaled, bell = 0.5 * erfcx(maximum(z, -z) * 0.5**0.5), exp(-0.5 * z * z)
        chance = if_positive(z, 1.0 - scaled * bell, scaled)
        value = log(chance) - if_positive(z, 0.0, 0.5 * z * z)
        ratio = if_positive(z, bell, 1.0) / (chance * _ROOT_2PI)  # φ(z) / Φ(z)
        bend = b * b * maximum(ratio * (ratio + z), 0.0)
        return Measurement(value, b * ratio, lanes(0.0), eta * ratio, bend)

    # p = expit(η) and rest = 1 − p, neither by cancellation.
    small = exp(-maximum(eta, -eta))
    high = 1.0 / (1.0 + small)
    low = small * high
    p, rest = if_positive(eta, high, low), if_positive(eta, low, high)

    if kind == Kind.BINARY:  # −log(1 + e^η)
        return Measurement(log(high) - maximum(eta, 0.0), -p, lanes(0.0), lanes(0.0), p * rest)

    if kind == Kind.LOG_ODDS:  # a η − b log(1 + e^η)
        softplus = maximum(eta, 0.0) - log(high)
        return Measurement(a * eta - b * softplus, a - b * p, eta, -softplus, b * p * rest)

    if kind == Kind.BETA:  # a p − log Γ(b p) − log Γ(b (1 − p))
        first, d_first = _gamma(b * p)
        second, d_second = _gamma(b * rest)
        slope = p * rest * (a - b * (d_first - d_second))
        bend = b * p * rest + 0.7 * (p * p + rest * rest)  # about the Fisher information
        return Measurement(a * p - first - second, slope, p, -p * d_first - rest * d_second, bend)

    unknown = lanes(math.nan)
    return Measurement(unknown, unknown, unknown, unknown, unknown)
