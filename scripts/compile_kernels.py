"""Compile every CUDA source with NVRTC, as a run does. It needs no GPU."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuda.bindings import nvrtc

from gpuflow.backends.cuda import hermitian_kernels
from gpuflow.backends.cuda.sources import KERNELS, cuda_source
from gpuflow.backends.cuda.teams import TeamKernel
from gpuflow.expr.drives import Drives
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.syntax import parse
from gpuflow.expr.language.values import as_scalar
from gpuflow.floquet.stepping.fused_stepper import Structure
from gpuflow.linalg.dense.eig import eig_kernel
from gpuflow.linalg.dense.svd import gram_kernels, svd_kernel
from gpuflow.linalg.masked import patches

ARCHITECTURES = (75, 80, 90)  # without FP64 tensor cores, with narrow tiles, with wide ones
SHARED_BYTES = 96 * 1024
EVERY_OPERATION = (
    "sin(t)^2*cos(t)^3 + tan(t)/exp(t) + log(sinh(t) - 1) + cosh(t)^1.5 + tanh(abs(t - 1))"
    " + min(t, max(sqrt(t - 1), 2))"
)

Variant = tuple[str, dict[str, str]]


def drives_of(text: str) -> Drives:
    value = as_scalar(interpret(parse(text), {}, load=Path), "the drive")
    return Drives([part for part in (value.re, value.im) if part.timed])


def team_kernels() -> Iterator[TeamKernel]:
    for problem in ((1, 0, 0, 0), (5, 1, 1, 1), (64, 0, 0, 1), (200, 1, 1, 0)):
        yield eig_kernel.variant(*problem, SHARED_BYTES)[0]
    for problem in ((1, 1, 0, 0), (32, 32, 1, 1), (4096, 64, 0, 1)):
        yield svd_kernel.variant(*problem, SHARED_BYTES)[0]
    for problem in ((1, 1, 0), (20, 8, 1), (100, 100, 0)):
        yield gram_kernels.small(*problem)
    yield from (gram_kernels.step(200, True), gram_kernels.step(1024, False))
    yield gram_kernels.bisection(1001)
    for problem in ((5, 1), (20, 0), (32, 1)):
        yield hermitian_kernels.eigh_variant(*problem)
        yield hermitian_kernels.unitary_variant(*problem, vectors=problem[0] != 5)


def variants(architecture: int) -> Iterator[Variant]:
    yield "column_products.cu", {}
    yield "vectors.cu", {}
    yield "turn.cu", {"COLUMNS": "100"}
    yield "eigh_thread.cu", {"N": "1", "COMPLEX": "0"}
    yield "eigh_thread.cu", {"N": "4", "COMPLEX": "1"}
    for kernel in team_kernels():
        yield kernel.file, kernel.definitions
    if architecture >= patches.LEAST_CAPABILITY:
        for bits, on in ((16, "1"), (32, "0"), (32, "1"), (64, "0")):
            macros = dict.fromkeys(("TRANSPOSED", "A_IS_MASKED", "B_IS_MASKED", "ALIGNED"), on)
            yield "masked_product.cu", macros | {"BITS": str(bits), "OUT_BITS": str(bits)}
            yield "masked_softmax.cu", {"BITS": str(max(bits, 32)), "ALIGNED": on}
    simple, every = drives_of("cos(t)"), drives_of(EVERY_OPERATION)
    one, two, three = [(0, 0)], [(0, -1), (1, 0)], [(0, -1), (1, 0), (2, 1)]
    for structure in (
        Structure(1, one, drives_of("t"), False),
        Structure(2, two, simple, False),
        Structure(4, three, every, True),
        Structure(5, one, simple, False),
        Structure(20, three, every, True),
        Structure(64, two, simple, False),
        Structure(81, three, every, True, (3, 3, 3, 3)),
        Structure(2048, two, simple, False, (4, 4, 4, 4, 4, 2)),
    ):
        if structure.has_kernel(architecture):
            yield structure.variant(structure.size, architecture)[:2]


def problems(variant: Variant, architecture: int) -> str:
    """The compiler's errors and warnings."""
    file, macros = variant
    _, program = nvrtc.nvrtcCreateProgram(
        cuda_source(file, macros).encode(), file.encode(), 0, [], []
    )
    options = [b"--std=c++17", f"--gpu-architecture=sm_{architecture}".encode()]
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
    sources = {name for name in KERNELS if name.endswith(".cu")}
    if missed := sources - {file for (file, _), _ in jobs}:
        sys.exit(f"add a variant for {', '.join(sorted(missed))} to {__file__}")
    with ThreadPoolExecutor() as pool:
        found = [text for text in pool.map(lambda job: problems(*job), jobs) if text]
    if found:
        sys.exit("\n".join(found))
    print(f"{len(sources)} CUDA sources compiled in {len(jobs)} variants")


if __name__ == "__main__":
    main()
