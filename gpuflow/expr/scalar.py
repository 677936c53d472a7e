"""Complex numbers as pairs of real nodes, so that everything downstream is real."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from gpuflow.errors import WorkflowError
from gpuflow.expr import real
from gpuflow.expr.real import ONE, ZERO, Real, add, apply, divide, multiply, negate

FOR_JUMPS = "write a drive with jumps with square or samples, or as steps"
_HALF, _TWO = real.constant(0.5), real.constant(2)


@dataclass(frozen=True)
class Scalar:
    re: Real
    im: Real = ZERO

    @classmethod
    def of(cls, number: complex) -> "Scalar":
        return cls(real.constant(number.real), real.constant(number.imag))

    @property
    def constant(self) -> complex | None:
        if self.re.constant is None or self.im.constant is None:
            return None
        return complex(self.re.constant, self.im.constant)

    @property
    def timed(self) -> bool:
        return self.re.timed or self.im.timed

    def as_real(self, what: str) -> Real:
        """The real part, and NaN at any point where there is an imaginary one."""
        if self.im == ZERO:
            return self.re
        if (z := self.constant) is not None and abs(z.imag) > real.REAL_WITHIN * abs(z.real):
            raise WorkflowError(f"{what} must be real, but is {z:g}")
        return apply("if_real", self.re, self.im)

    def __add__(self, other: "Scalar") -> "Scalar":
        return total([self, other])

    def __neg__(self) -> "Scalar":
        return Scalar(negate(self.re), negate(self.im))

    def __mul__(self, other: "Scalar") -> "Scalar":
        a, b, c, d = self.re, self.im, other.re, other.im
        if b == d == ZERO:
            return Scalar(multiply(a, c))
        real_part = real.subtract(multiply(a, c), multiply(b, d))
        return Scalar(real_part, add(multiply(a, d), multiply(b, c)))

    def __truediv__(self, other: "Scalar") -> "Scalar":
        if other.im == ZERO:
            return Scalar(divide(self.re, other.re), divide(self.im, other.re))
        return self * conj(other) / Scalar(_squared_modulus(other))

    def __mod__(self, other: "Scalar") -> "Scalar":
        if self.timed or other.timed:
            raise WorkflowError(f"% and // cannot act on t; {FOR_JUMPS}")
        return Scalar(apply("remainder", self.as_real("a side of %"), other.as_real("a side of %")))

    def __floordiv__(self, other: "Scalar") -> "Scalar":
        """As in Python, it is the quotient that leaves the remainder of %."""
        quotient = (self + -(self % other)) / other
        return Scalar(apply("floor", add(quotient.as_real("a side of //"), _HALF)))

    def __pow__(self, other: "Scalar") -> "Scalar":
        if self.im == other.im == ZERO and (self.re.low >= 0 or other.re.whole):
            return Scalar(real.power(self.re, other.re))
        n = other.constant
        if n is not None and n.imag == 0 and other.re.whole and 0 < abs(n) <= 16:
            raised = reduce(Scalar.__mul__, [self] * int(abs(n)))
            return raised if n.real > 0 else Scalar(ONE) / raised
        size, angle = modulus(self).re, apply("angle", self.im, self.re)
        turn = multiply(other.re, angle)
        if other.im != ZERO:
            turn = add(turn, multiply(other.im, apply("log", size)))
        damping = apply("exp", negate(multiply(other.im, angle)))
        return _polar(multiply(real.power(size, other.re), damping), turn)


def total(terms: list[Scalar]) -> Scalar:
    return Scalar(add(*(z.re for z in terms)), add(*(z.im for z in terms)))


def conj(z: Scalar) -> Scalar:
    return Scalar(z.re, negate(z.im))


def _squared_modulus(z: Scalar) -> Real:
    return add(real.power(z.re, _TWO), real.power(z.im, _TWO))


def _polar(size: Real, angle: Real) -> Scalar:
    return Scalar(multiply(size, apply("cos", angle)), multiply(size, apply("sin", angle)))


def modulus(z: Scalar) -> Scalar:
    return Scalar(apply("abs", z.re) if z.im == ZERO else apply("sqrt", _squared_modulus(z)))


def exp(z: Scalar) -> Scalar:
    return _polar(apply("exp", z.re), z.im)


def log(z: Scalar) -> Scalar:
    return Scalar(apply("log", modulus(z).re), apply("angle", z.im, z.re))


def sqrt(z: Scalar) -> Scalar:
    if z.im == ZERO:
        return Scalar(*(apply("sqrt", apply("maximum", x, ZERO)) for x in (z.re, negate(z.re))))
    return _polar(apply("sqrt", modulus(z).re), multiply(_HALF, apply("angle", z.im, z.re)))


def _pair(z: Scalar, first: str, second: str) -> Real:
    return multiply(apply(first, z.re), apply(second, z.im))


def sin(z: Scalar) -> Scalar:
    return Scalar(_pair(z, "sin", "cosh"), _pair(z, "cos", "sinh"))


def cos(z: Scalar) -> Scalar:
    return Scalar(_pair(z, "cos", "cosh"), negate(_pair(z, "sin", "sinh")))


def sinh(z: Scalar) -> Scalar:
    return Scalar(_pair(z, "sinh", "cos"), _pair(z, "cosh", "sin"))


def cosh(z: Scalar) -> Scalar:
    return Scalar(_pair(z, "cosh", "cos"), _pair(z, "sinh", "sin"))


def tan(z: Scalar) -> Scalar:
    return Scalar(apply("tan", z.re)) if z.im == ZERO else sin(z) / cos(z)


def tanh(z: Scalar) -> Scalar:
    return Scalar(apply("tanh", z.re)) if z.im == ZERO else sinh(z) / cosh(z)


def _of_real(name: str, z: Scalar) -> Scalar:
    x = z.as_real(f"the argument of {name}")
    if name == "floor" and x.timed:
        raise WorkflowError(f"floor cannot act on t; {FOR_JUMPS}")
    return Scalar(apply(name, x))


FUNCTIONS: dict[str, Callable[[Scalar], Scalar]] = {
    **{name: partial(_of_real, name) for name in ("arcsin", "arccos", "arctan", "erf", "floor")},
    **{f.__name__: f for f in (sin, cos, tan, exp, log, sqrt, sinh, cosh, tanh, conj)},
    "abs": modulus,
    "real": lambda z: Scalar(z.re),
    "imag": lambda z: Scalar(z.im),
    "dag": conj,
}
