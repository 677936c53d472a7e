"""Which back ends work here, and how to get those that do not."""

import shutil
import threading
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from gpuflow.backends.base import Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.cuda.devices import cuda_extra, find_driver, visible_gpus
from gpuflow.backends.cuda.magma_search import HOW_TO_INSTALL, missing_for_magma
from gpuflow.errors import WorkflowError

_GPU_CLASSES = {
    "cupy": ("cuda.backend", "CupyBackend"),
    "pycuda": ("cuda.backend", "PycudaBackend"),
    "magma": ("cuda.magma", "MagmaBackend"),
}
NAMES = ("numpy", *_GPU_CLASSES)

_opening = threading.Lock()


def may_use_gpu(name: str) -> bool:
    return name == "auto" or name in _GPU_CLASSES


def missing_for_gpu(*modules: str) -> str | None:
    """Why code that needs a GPU and these modules cannot run here, and the remedy."""
    if find_driver() is None:
        return (
            "no NVIDIA driver was found; on a machine with a GPU, install the driver and "
            "gpuflow's cuda12 or cuda13 extra"
        )
    if not visible_gpus():
        return "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    extra = cuda_extra()
    if extra is None:
        return "the NVIDIA driver is older than CUDA 12; install a newer one"
    if absent := [module for module in modules if find_spec(module) is None]:
        return (
            f"{' and '.join(absent)} cannot be found; install gpuflow's {extra} extra, "
            f"in its checkout with: pip install '.[{extra}]'"
        )
    return None


def missing_for(name: str) -> str | None:
    """Why a back end is not available, or None. It imports nothing and touches no GPU."""
    if name in ("auto", "numpy"):
        return None
    reasons = [missing_for_gpu("cupy", "nvmath")]
    if name == "pycuda":
        reasons.append(_missing_for_pycuda())
    if name == "magma":
        reasons.append(missing_for_magma())
    return "; also, ".join(filter(None, reasons)) or None


def _missing_for_pycuda() -> str | None:
    if find_spec("pycuda") is None:
        return (
            "pycuda cannot be found; with the CUDA toolkit in place, install gpuflow's pycuda "
            "extra, in its checkout with: pip install '.[pycuda]'"
        )
    if shutil.which("nvcc") is None:
        return "PyCUDA compiles with nvcc, which is not on the PATH; install the CUDA toolkit"
    return None


def require(name: str) -> None:
    if reason := missing_for(name):
        raise WorkflowError(f"the {name} back end is not available: {reason}", ("backend",))


def open_backend(name: str) -> Backend:
    """This process's back end of that name. Only "auto" falls back to the CPU."""
    with _opening:
        return _open(name)


@cache
def _open(name: str) -> Backend:
    if name == "auto":
        try:
            return _open("cupy")
        except WorkflowError:
            return CPU
    require(name)
    if name == "numpy":
        return CPU
    module, class_name = _GPU_CLASSES[name]
    try:
        backend: Backend = getattr(import_module(f"{__package__}.{module}"), class_name)()
    except (ImportError, RuntimeError, OSError) as error:
        extras = (
            f"{cuda_extra()} and pycuda extras" if name == "pycuda" else f"{cuda_extra()} extra"
        )
        remedy = HOW_TO_INSTALL if name == "magma" else f"install gpuflow's {extras}"
        cause = f"the {name} back end does not start ({str(error).strip()}); {remedy}"
        raise WorkflowError(cause, ("backend",)) from None
    return backend
