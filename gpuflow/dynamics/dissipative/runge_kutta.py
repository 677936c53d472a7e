"""Whole slices of a Lindblad equation in one CUDA kernel, by Dormand and Prince's order 8.

A Liouvillian has few entries in a row. An explicit step takes only products with it, where a Magnus
step takes about fourteen dense ones.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.exponential import Scaled
from gpuflow.backends.kernels import Kernel, Struct, team_kernel
from gpuflow.dynamics.slices import Slices
from gpuflow.dynamics.system import Segment
from gpuflow.expr.drives import Drives
from gpuflow.expr.real import ONE, Real
from gpuflow.operators.matrix import FixedMatrix

MOST_FIRST_STEPS = 2**13  # in a slice. A kernel takes them in turn, and Magnus steps side by side
_LARGEST = 1024  # rows: the most threads in a block
_REGISTERS_OF_A_BLOCK, _REGISTERS_OF_A_THREAD = 2**16, 255
_REGISTERS_FOR_A_COLUMN, _REGISTERS_FOR_AN_ENTRY, _OTHER_REGISTERS = 32, 3, 24
_MOST_COLUMNS, _MOST_ENTRIES, _MOST_DRIVES = 4, 96, 16
_ARGUMENTS = Struct(
    points="const long long*",  # (slices,)
    starts="const double*",
    widths="const double*",
    steps="const long long*",
    inputs="const double*",  # (points, INPUTS)
    columns="const int*",  # (N, ENTRIES): where each row's entries are
    entries="const double*",  # (points, N, ENTRIES)
    results="double*",  # (slices, 1 + INTEGRALS, N, N)
)


def kernel_for(
    size: int, drives: Drives, entry_drives: Sequence[int], integrals: Sequence[int]
) -> Kernel:
    """Drives go by their number, and the constant 1 comes after the last."""
    from scipy.integrate import DOP853  # slow to import, and only open systems need it

    registers = min(_REGISTERS_OF_A_THREAD, _REGISTERS_OF_A_BLOCK // size)
    spare = registers - _OTHER_REGISTERS - _REGISTERS_FOR_AN_ENTRY * len(entry_drives)
    columns = int(
        np.clip(
            spare // (_REGISTERS_FOR_A_COLUMN + 2 * len(integrals)), 1, min(size, _MOST_COLUMNS)
        )
    )
    return team_kernel(
        Path(__file__).with_name("runge_kutta.cu"),
        size,
        ARGUMENTS=_ARGUMENTS,
        LEVELS=math.isqrt(size),
        N=size,
        COLUMNS=columns,
        TILES=math.ceil(size / columns),
        ENTRIES=len(entry_drives),
        ENTRY_DRIVES=tuple(entry_drives),
        INTEGRALS=len(integrals),
        INTEGRAL_DRIVES=(*integrals, 0),  # C has no empty arrays
        STAGES=DOP853.n_stages,
        STAGE_NODES=tuple(DOP853.C.tolist()),
        STAGE_WEIGHTS=tuple(DOP853.B.tolist()),
        STAGE_MATRIX=tuple(DOP853.A.ravel().tolist()),
        **drives.cuda_macros(),
    )


class Sparsity:
    """Where a segment's matrices can have entries, at any point. Built once on each worker."""

    def __init__(self, segment: Segment) -> None:
        size = self.size = segment.hamiltonian.size
        patterns = {drive: np.zeros((size, size), bool) for drive in segment.matrices}
        for drive, _, matrix in segment.terms:
            pattern = patterns[(*segment.drives.functions, ONE)[drive]]
            pattern |= matrix.dense() != 0 if isinstance(matrix, FixedMatrix) else True
        # Short rows are filled up with columns at which they are 0.
        self.columns = {
            drive: np.argsort(~x, axis=1, kind="stable")[:, : x.sum(axis=1).max()]
            for drive, x in patterns.items()
        }

    @classmethod
    def for_kernel(cls, segment: Segment, backend: Backend) -> "Sparsity | None":
        """None if the kernel cannot take the segment, or if one exponential is exact for it."""
        is_driven = 0 < len(segment.drives) <= _MOST_DRIVES
        if backend.launcher is None or not is_driven or segment.hamiltonian.size > _LARGEST:
            return None
        found = cls(segment)
        return (
            found if 0 < sum(x.shape[1] for x in found.columns.values()) <= _MOST_ENTRIES else None
        )


class FusedSteps:
    """`terms` holds each drive's matrices (points, m, m). The rows below A integrate over x."""

    def __init__(
        self,
        sparsity: Sparsity,
        terms: Mapping[Real, Array],
        integrated: Sequence[Real],
        drives: Drives,
        inputs: Array,
        backend: Backend,
    ) -> None:
        """`integrated` are the drives that have entries in those rows."""
        xp, size, self._backend = backend.xp, sparsity.size, backend
        numbers = {drive: j for j, drive in enumerate((*drives.functions, ONE))}
        entry_drives = [numbers[drive] for drive, x in sparsity.columns.items() for _ in x.T]
        self._kernel = kernel_for(size, drives, entry_drives, [numbers[x] for x in integrated])
        rows = xp.arange(size)[:, None]
        entries = [terms[drive][:, rows, xp.asarray(x)] for drive, x in sparsity.columns.items()]
        self._fields = {
            "inputs": drives.cuda_inputs(inputs, xp),
            "columns": xp.asarray(np.hstack([*sparsity.columns.values()]), np.int32, order="C"),
            "entries": xp.ascontiguousarray(xp.concatenate(entries, axis=2)),
        }
        self._below = [terms[drive][:, size:, :size] for drive in integrated]
        self._size, self._whole = size, terms[ONE].shape[1]

    def maps(self, slices: Slices, steps: Array) -> Scaled:
        """The maps (slices, m, m) across whole slices, in so many steps (slices,)."""
        xp, size, launcher = self._backend.xp, self._size, self._backend.launcher
        assert launcher is not None
        results = xp.empty((len(steps), 1 + len(self._below), size, size))
        points, starts, widths, steps = map(xp.ascontiguousarray, (*slices, steps))
        fields = {"points": points, "starts": starts, "widths": widths, "steps": steps}
        teams = len(steps) * self._kernel.macros["TILES"]
        launcher.run(self._kernel, teams, results=results, **fields, **self._fields)
        maps = Scaled.identity(len(steps), self._whole, results.dtype, xp)
        maps.matrix[:, :size, :size] = results[:, 0]
        for k, rows in enumerate(self._below, start=1):
            maps.matrix[:, size:, :size] += rows[points] @ results[:, k]
        return maps
