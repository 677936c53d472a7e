"""Whether U(T) equals its transpose, when the period starts at the right time."""

from gpuflow.dynamics.survey import Surveyor
from gpuflow.dynamics.system import Segment, System
from gpuflow.expr.points import Points
from gpuflow.expr.sketches import Sketches
from gpuflow.operators.sector_basis import SectorBasis

_ROUNDING = 1e-14


def symmetric_after(system: System, point: Points, tolerance: float) -> float | None:
    """The fraction of the first segment at which that time is, or None."""

    def is_symmetric(segment: Segment) -> bool:
        if len(segment.drives):
            return bool(Surveyor(segment, tolerance).survey(point).mirrored[0])
        sketch = Sketches(segment.hamiltonian).at(point)[0]
        return bool(abs(sketch.imag).max() <= _ROUNDING * abs(sketch).max())

    # A large sector's operators are sketched in the whole space.
    if isinstance(basis := system.embedding, SectorBasis) and not basis.is_real:
        return None
    first, *rest = system.segments
    if len(rest) > 1 or (rest and len(first.drives)) or not all(map(is_symmetric, system.segments)):
        return None
    return 0.5 if rest else 0.0
