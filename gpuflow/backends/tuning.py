"""The sizes and costs at which each kind of device works best. They depend on no single machine."""

from typing import NamedTuple

import numpy as np

from gpuflow.backends.cpu.cores import blas_threads


class Tuning(NamedTuple):
    largest_dense: int  # up to this size a dense product is the fastest, however sparse the matrix
    largest_factor: int  # of a Kronecker product: its product takes as long as its memory traffic
    least_lanczos_block: int  # that keeps it busy, for states that are not large
    panel_bytes: int  # of a masked product's matrices at a time
    score_bytes: int  # of attention's scores at a time
    stacked_bytes: int  # of the phases or states of many times that are worked on together
    entries_of_a_call: int  # up to so many, a splitting flow costs little more than its calls
    writers: int  # the host's threads that write one batch while the device computes the next
    computes_on_the_host: bool  # then a batch is shared among the cores
    # For planning, in seconds on one core, or in what a GPU does meanwhile.
    launch_seconds: float  # of stepping a batch, however small
    call_seconds: float  # of one stage of a step, however small
    entry_seconds: float  # of one array operation on one number
    product_seconds: float  # of a multiplication and addition in a matrix product
    table_bytes: int  # the most for the interpolation tables that one row of a grid crosses

    @property
    def threads(self) -> int:
        """That may each take a part of a batch."""
        return blas_threads() if self.computes_on_the_host else 1


OF_A_CPU = Tuning(
    largest_dense=64,
    largest_factor=16,
    least_lanczos_block=4,
    panel_bytes=2**20,  # these three stay in a core's cache
    score_bytes=2**21,
    stacked_bytes=2**17,
    entries_of_a_call=2**12,
    writers=0,
    computes_on_the_host=True,
    launch_seconds=0.015,
    call_seconds=1e-5,
    entry_seconds=2e-9,
    product_seconds=2e-10,
    table_bytes=2**27,
)
OF_A_GPU = Tuning(
    largest_dense=512,
    largest_factor=64,
    least_lanczos_block=16,
    panel_bytes=2**29,
    score_bytes=2**29,
    stacked_bytes=2**25,
    entries_of_a_call=0,  # small systems have a kernel
    writers=4,
    computes_on_the_host=False,
    launch_seconds=20.0,
    call_seconds=0.012,
    entry_seconds=1e-8,
    product_seconds=3e-10,
    table_bytes=2**30,
)


def tuning_of(xp: object) -> Tuning:
    """For code that has only an array module."""
    return OF_A_CPU if xp is np else OF_A_GPU
