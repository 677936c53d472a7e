"""Compile every CUDA source with NVRTC, as a run does. It needs no GPU."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from cuda.bindings import nvrtc

import gpuflow
from gpuflow.backends.cuda import eigh_kernels
from gpuflow.backends.kernels import Kernel
from gpuflow.bench.overheads.elementwise import VECTORS
from gpuflow.dynamics.density import fused
from gpuflow.dynamics.dissipative import runge_kutta
from gpuflow.dynamics.matrix_free import gate_passes
from gpuflow.dynamics.splitting.array_stepper import PHASE_KERNEL
from gpuflow.dynamics.splitting.fused_stepper import Structure
from gpuflow.dynamics.splitting.schemes import SIXTH_ORDER, TENTH_ORDER
from gpuflow.expr import real
from gpuflow.expr.drives import Drives
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.syntax import parse
from gpuflow.expr.language.values import as_real, as_scalar
from gpuflow.expr.observables import COLUMN_PRODUCTS
from gpuflow.expr.scalar import Scalar
from gpuflow.floquet.sidebands import even
from gpuflow.floquet.sidebands.bath import NU, spectral_density
from gpuflow.linalg import assignment
from gpuflow.linalg.attending import hopper
from gpuflow.linalg.attending import kernel as attention
from gpuflow.linalg.attending.launches import Pass
from gpuflow.linalg.dense.eig import eig_kernel, unitary
from gpuflow.linalg.dense.hermitian import tridiagonal
from gpuflow.linalg.dense.svd import gram_kernels, svd_kernel
from gpuflow.linalg.masked import patches
from gpuflow.operators import hops
from gpuflow.steady import fused_elimination

ARCHITECTURES = (75, 80, 90)  # without FP64 tensor cores, with narrow tiles, with wide ones
SHARED_BYTES = 96 * 1024
EVERY_OPERATION = (
    "sin(t)^2*cos(t)^3 + tan(t)/exp(t) + log(sinh(t) - 1) + cosh(t)^1.5 + tanh(abs(t - 1))"
    " + min(t, max(sqrt(t - 1), 2)) + arcsin(t)*arccos(t) + erf(arctan(t)) + square(t)"
)


def drives_of(text: str) -> Drives:
    value = as_scalar(interpret(parse(text), {}, load=Path), "the drive")
    return Drives([part for part in (value.re, value.im) if part.timed])


def dense_kernels() -> Iterator[Kernel]:
    jobs = (0, 0, 0, 1), (1, 1, 1, 1), (0, 1, 0, 1), (1, 0, 0, 1), (0, 0, 1, 0)
    for size, is_complex, job in zip((1, 5, 64, 200, 144), (1, 0, 1, 0, 0), jobs, strict=True):
        yield eig_kernel.kernel_for(size, bool(is_complex), eig_kernel.EigRequest(*map(bool, job)))
    for problem in ((1, 1, 0, 0), (32, 32, 1, 1), (4096, 64, 0, 1)):
        yield svd_kernel.kernel_for(*problem)
    for problem in ((1, 1, 0), (20, 8, 1), (100, 100, 0)):
        yield gram_kernels.small_kernel(*problem)
    yield from map(tridiagonal.step_kernel, (200, 1024), (True, False), (True, False))
    yield tridiagonal.small_kernel(20, True, True)
    yield from map(tridiagonal.levels_kernel, (5, 300), (5, 10), (False, True))
    yield tridiagonal.transform_kernel(70, 5, True)
    yield eigh_kernels.checking_kernel(20, np.dtype("F"))
    yield gram_kernels.bisection_kernel(1001)
    for problem in ((1, 0), (4, 1), (5, 1), (20, 0), (32, 1)):
        yield eigh_kernels.kernel_for(*problem)
        yield unitary.kernel_for(*problem, vectors=problem[0] != 5)


def variants(architecture: int) -> Iterator[Kernel]:
    yield from (VECTORS, PHASE_KERNEL, COLUMN_PRODUCTS, *dense_kernels())
    if architecture >= patches.LEAST_CAPABILITY:
        for code, on in (("e", True), ("f", False), ("f", True), ("d", False)):
            switches = dict.fromkeys(("TRANSPOSED", "A_IS_MASKED", "B_IS_MASKED", "ALIGNED"), on)
            yield patches.product_kernel(np.dtype(code), np.dtype(code), **switches)
            yield patches.softmax_kernel(np.result_type(code, "f"), on)
        for code, size, extras in (("H", 64, False), ("f", 20, True), ("d", 7, False)):
            shape = np.dtype(code), size, size, SHARED_BYTES, extras, extras
            yield from (attention.kernel_for(*shape, which) for which in list(Pass)[1:])
    if architecture == 90:
        for code, size, group in (("e", 64, 4), ("H", 128, 8)):
            yield from (hopper.kernel_for(np.dtype(code), size, which, group) for which in Pass)
    simple, every = drives_of("cos(t)"), drives_of(EVERY_OPERATION)
    yield from (
        hops.kernel_for(2, True),
        hops.kernel_for(3, False),
        *map(gate_passes.kernel_for, (8, 11, 11), (True, False, True)),
    )
    yield from (assignment.kernel_for(1), assignment.kernel_for(128))
    nu = {NU.name: Scalar(real.along(NU))}
    for text in ("1", "ohmic(nu, 2)*floor(nu)^0.5 if nu == 1 or 2 < nu <= 3 else 0"):
        spectrum = as_real(interpret(parse(text), nu, load=Path), "the spectrum")
        yield from (even.kernel_for(spectral_density(spectrum), x) for x in (False, True))
    yield from map(fused.kernel_for, (2, 100), (False, True))
    yield from (x for m in (4, 200) for x in fused_elimination.kernels_for(m, SHARED_BYTES))
    yield runge_kutta.kernel_for(4, simple, (1, 1, 0), ())
    yield runge_kutta.kernel_for(144, every, (2, 2, 2, 0, 0, 1, 1), (2, 0))
    one, two, three = [(0, 0)], [(0, -1), (1, 0)], [(0, -1), (1, 0), (2, 1)]
    for structure in (
        Structure(SIXTH_ORDER, 1, one, drives_of("t"), False),
        Structure(SIXTH_ORDER, 2, two, simple, False),
        Structure(SIXTH_ORDER, 4, three, every, True),
        Structure(SIXTH_ORDER, 5, one, simple, False),
        Structure(TENTH_ORDER, 20, three, every, True),
        Structure(TENTH_ORDER, 32, two, simple, False),
        Structure(SIXTH_ORDER, 70, two, simple, False),
        Structure(TENTH_ORDER, 81, three, every, True, (3, 3, 3, 3)),
        Structure(SIXTH_ORDER, 2048, two, simple, False, (4, 4, 4, 4, 4, 2)),
    ):
        if structure.has_kernel(architecture):
            yield structure.kernel(structure.size, architecture)


def problems(kernel: Kernel, architecture: int) -> str:
    """The compiler's errors and warnings."""
    file, source = kernel.path.name, kernel.source(SHARED_BYTES)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), file.encode(), 0, [], [])
    options = [
        b"--std=c++17",
        f"--gpu-architecture=sm_{kernel.architecture or architecture}".encode(),
    ]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    text = log.decode().strip(" \0\n")
    return f"{file} for sm_{architecture}: {status}\n{text}" if status or text else ""


def main() -> None:
    jobs = [
        (variant, architecture)
        for architecture in ARCHITECTURES
        for variant in variants(architecture)
    ]
    sources = {path.name for path in Path(gpuflow.__file__).parent.rglob("*.cu")}
    if missed := sources - {kernel.path.name for kernel, _ in jobs}:
        sys.exit(f"add a variant for {', '.join(sorted(missed))} to {__file__}")
    with ThreadPoolExecutor() as pool:
        found = [text for text in pool.map(lambda job: problems(*job), jobs) if text]
    if found:
        sys.exit("\n".join(found))
    print(f"{len(sources)} CUDA sources compiled in {len(jobs)} variants")


if __name__ == "__main__":
    main()
