"""`gpuflow doctor`"""

import platform

import click

from gpuflow._version import __version__
from gpuflow.report.text import counted, printable, size

# A circularly driven qubit, whose quasienergies are exactly ±(1 - sqrt(0.4² + 0.3²))/2.
_TRIAL = {
    "workflow": "floquet",
    "parameters": {"omega": 1},
    "hamiltonian": "0.7*sz + 0.15*(cos(t)*sx + sin(t)*sy)",
}
_TRIAL_LEVELS = (-0.25, 0.25)


@click.command()
def doctor() -> None:
    """Show the GPUs and back ends here, and how to get what is missing."""
    from gpuflow.backends.choice import missing_for_gpu
    from gpuflow.backends.cores import cpu_cores
    from gpuflow.backends.devices import find_driver, visible_gpus

    def line(label: str, text: str) -> None:
        print(printable(f"{label:<16} {text}"), flush=True)

    driver = find_driver()
    line("gpuflow", f"{__version__}, on Python {platform.python_version()}")
    line("CPU", counted(cpu_cores(), "core"))
    line("NVIDIA driver", "for CUDA {}.{}".format(*driver.cuda_version) if driver else "not found")
    for number, gpu in enumerate(visible_gpus()):
        line(f"GPU {number}", f"{gpu.name}, {size(gpu.memory_bytes)}")
    if not visible_gpus():
        line("GPU", "none; sweeps run on the CPU")
    for backend in ("numpy", "cupy"):
        line(f"back end {backend}", _try(backend))
    reason = missing_for_gpu("dask_cuda")
    line("cluster cuda", f"not available: {reason}" if reason else "installed")


def _try(backend: str) -> str:
    """Solve a small problem with a known answer."""
    from gpuflow.api import sweep
    from gpuflow.backends.choice import missing_for

    if reason := missing_for(backend):
        return f"not available: {reason}"
    try:
        result = sweep(_TRIAL, backend=backend, cluster="direct", quiet=True)
    except Exception as error:  # whatever goes wrong is the diagnosis
        return f"fails: {error}"
    error_found = abs(result.quasienergy.values - _TRIAL_LEVELS).max()
    return "works" if error_found < 1e-8 else f"gives a wrong answer, off by {error_found:.1e}"
