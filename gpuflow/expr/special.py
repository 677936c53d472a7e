"""The functions of expressions that NumPy and CuPy do not have in common."""

import math

import numpy as np

from gpuflow.backends.base import Array, ArrayModule


def erf(x: Array, xp: ArrayModule) -> Array:
    # Both modules are slow to import, and few workflows need them.
    if xp is np:
        from scipy.special import erf
    else:
        from cupyx.scipy.special import erf
    return erf(x)


def besselj(order: Array, x: Array, xp: ArrayModule) -> Array:
    """CuPy has only the orders 0 and 1, so this runs on the host."""
    from scipy.special import jv

    return jv(order, x) if xp is np else xp.asarray(jv(xp.asnumpy(order), xp.asnumpy(x)))


def ohmic(frequency: Array, temperature: Array, xp: ArrayModule) -> Array:
    """ν / (1 - exp(-ν / T)), which tends to T at ν = 0 and to max(ν, 0) at T = 0."""
    ratio = xp.divide(frequency, abs(temperature))
    at_zero = (frequency == 0) | (ratio == 0)
    value = xp.where(at_zero, temperature, frequency / -xp.expm1(-ratio))
    return xp.where(temperature < 0, math.nan, value)
