"""Which back ends work here, and how to get those that do not."""

import threading
from functools import cache
from importlib.util import find_spec

from gpuflow.backends.base import Backend
from gpuflow.backends.cpu import CPU
from gpuflow.backends.devices import cuda_extra, find_driver, visible_gpus
from gpuflow.errors import WorkflowError

_opening = threading.Lock()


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
    if name in ("pycuda", "magma"):
        return "this version of gpuflow does not have it; use cupy, which the cuda extras install"
    return missing_for_gpu("cupy", "nvmath") if name == "cupy" else None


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
    try:
        from gpuflow.backends.cuda import CupyBackend

        return CupyBackend()
    except (ImportError, RuntimeError) as error:
        raise WorkflowError(
            f"the {name} back end does not start ({str(error).strip()}); "
            f"install gpuflow's {cuda_extra()} extra",
            ("backend",),
        ) from None
