"""The faults that may have spoilt a store of an earlier revision. Each workload picks its own."""

from collections.abc import Iterable, Mapping

from gpuflow.engine.workload import Correction
from gpuflow.expr.language.lattices import maps_of_sites
from gpuflow.expr.operators import Operator
from gpuflow.expr.subsystems import of_kind
from gpuflow.inputs.arrays.netcdf import VALID_RANGE
from gpuflow.inputs.names import Namespace
from gpuflow.inputs.stacks import Stack

FLOQUET_ERROR = Correction(2, "a good Floquet point could be further off than its error")
INVERSE = Correction(2, "the inverse of a nearly singular matrix passed for good")
PERIODICITY = Correction(3, "a drive was checked to be periodic over two periods only")
CLOCK = Correction(3, "t in expect began again in each period")
NON_NORMAL = Correction(3, "the eigenvalues of a non-normal matrix could be wholly wrong")
SLOW_DECAY = Correction(3, "a steady state's error left out how slow decay magnifies rounding")
CLOSE_LEVELS = Correction(3, "what was measured in close or degenerate levels could be wrong")
BATHS = Correction(3, "baths missed far sidebands, and coherences between close levels")
MOVING_BASIS = Correction(3, "track could swap levels where their basis changes along the axis")
DEGENERATE_CUT = Correction(3, "a cut through a degenerate level gave arbitrary numbers")
LAST_LEVEL = Correction(3, "a state that reached an oscillator's last level was not flagged")
EXCHANGE_SIGNS = Correction(3, "fermions lacked their exchange signs")
_VALID_RANGE = Correction(3, "entries outside a NetCDF variable's valid range were taken as good")
CHANGED_FUNCTION = Correction(3, "a changed function could keep the points of the old one")
MASK_DIGEST = Correction(3, "a product's masks were recorded in another way")
_CLUSTER = Correction(3, "repeated values could give NaN, or copies of one vector, on the CPU")


def applying(conditions: Mapping[Correction, object]) -> tuple[Correction, ...]:
    return tuple(correction for correction, holds in conditions.items() if holds)


def of_expressions(names: Namespace) -> tuple[Correction, ...]:
    operators = (x for x in names.values.values() if isinstance(x, Operator))
    fermions = [lattice for x in operators for lattice in of_kind("fermions", x.subsystems)]
    return applying(
        {
            DEGENERATE_CUT: any(map(names.varies, names.calls("lowest", "in_eigenbasis"))),
            EXCHANGE_SIGNS: fermions and names.calls(*maps_of_sites(fermions)),
        }
    )


def of_stacks(stacks: Iterable[Stack]) -> tuple[Correction, ...]:
    return applying({_VALID_RANGE: any(VALID_RANGE & x.attributes.keys() for x in stacks)})


def of_some_vectors(count: int, size: int) -> tuple[Correction, ...]:
    """LAPACK's bisection was trusted for so small a share of so large a matrix."""
    return applying({_CLUSTER: size >= 32 and 0 < count <= size // 5})
