"""`gpuflow doctor`"""

import math
import platform

import click

from gpuflow._version import __version__
from gpuflow.text import counted, printable, size

# Each is a workflow, one of its results, and the exact values of that.
_TRIALS = (
    # A circularly driven qubit, with quasienergies ±(1 - sqrt(0.4² + 0.3²))/2.
    (
        {
            "workflow": "floquet",
            "parameters": {"omega": 1},
            "hamiltonian": "0.7*sz + 0.15*(cos(t)*sx + sin(t)*sy)",
        },
        "quasienergy",
        (-0.25, 0.25),
    ),
    # The companion matrix of (x - 2)(x² + 1).
    ({"workflow": "eig", "matrix": [[2, -1, 2], [1, 0, 0], [0, 1, 0]]}, "eigenvalue", (-1j, 1j, 2)),
    # A hopping chain, too long for gpuflow's own kernels, so that it goes to the vendor's library.
    (
        {"workflow": "eig", "structure": "hermitian", "matrix": "eye(99, 1) + eye(99, -1)"},
        "eigenvalue",
        tuple(-2 * math.cos(math.pi * k / 100) for k in range(1, 100)),
    ),
)


@click.command()
def doctor() -> None:
    """Show the GPUs and back ends here, and how to get what is missing."""
    from gpuflow.backends.choice import NAMES, missing_for_gpu
    from gpuflow.backends.cpu.cores import cpu_cores
    from gpuflow.backends.cuda.devices import find_driver, visible_gpus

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
    for backend in NAMES:
        line(f"back end {backend}", _try(backend))
    reason = missing_for_gpu("dask_cuda")
    line("cluster cuda", f"not available: {reason}" if reason else "installed")


def _try(backend: str) -> str:
    """Solve problems with known answers."""
    from gpuflow.api import sweep
    from gpuflow.backends.choice import missing_for

    if reason := missing_for(backend):
        return f"not available: {reason}"
    for workflow, name, exact in _TRIALS:
        try:
            result = sweep(workflow, backend=backend, cluster="direct", quiet=True)
        except Exception as error:  # whatever goes wrong is the diagnosis
            return f"fails: {error}"
        if not (off := abs(result[name].values - exact).max()) < 1e-8:
            return f"gives a wrong {name}, off by {off:.1e}"
    return "works"
