"""The special functions of expressions, which NumPy and CuPy do not have in common."""

import math

import numpy as np

from gpuflow.backends.base import Array, ArrayModule


def ohmic(frequency: Array, temperature: Array, xp: ArrayModule) -> Array:
    """ν / (1 - exp(-ν / T)), which tends to T at ν = 0 and to max(ν, 0) at T = 0."""
    temperature = xp.asarray(temperature)
    ratio = xp.where(frequency == 0 * temperature, 0.0, frequency / abs(temperature))
    value = xp.where(
        ratio == 0, temperature, frequency / -xp.expm1(-xp.where(ratio == 0, 1.0, ratio))
    )
    return xp.where(temperature < 0, math.nan, value)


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
