"""Four pretend GPUs for every process that has this folder on its PYTHONPATH.

The driver, NVML and CuPy are replaced; dask-cuda and gpuflow's own cupy back end are the real ones.
Each use of a device leaves a file named PID-GPU in the folder $GPU_LOG.
"""

import ctypes
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import pynvml


def visible():
    return [int(gpu) for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")]


def use(ordinal=0):
    Path(os.environ["GPU_LOG"], f"{os.getpid()}-{visible()[ordinal]}").touch()


def answer(pointer, value):
    getattr(pointer, "_obj", pointer).value = value
    return 0


DRIVER = SimpleNamespace(
    cuInit=lambda flags: 0,
    cuDriverGetVersion=lambda out: answer(out, 12080),
    cuDeviceGetCount=lambda out: answer(out, len(visible())),
    cuDeviceGet=lambda out, ordinal: answer(out, visible()[ordinal]),
    cuDeviceGetName=lambda out, length, device: answer(out, b"Stand-in %d" % device.value),
    cuDeviceGetAttribute=lambda out, which, device: answer(out, 8 if which == 75 else 0),
    cuDeviceTotalMem_v2=lambda out, device: answer(out, 2**30),
)


class Library(ctypes.CDLL):
    def __new__(cls, name, *args, **kwargs):
        return DRIVER if name == "libcuda.so.1" else super().__new__(cls)


def unsupported(*args):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


ctypes.CDLL = Library
for name in dir(pynvml):
    if name.startswith("nvmlDevice"):
        setattr(pynvml, name, unsupported)
pynvml.nvmlInit = lambda: None
pynvml.nvmlSystemGetDriverVersion = lambda: "570.0"
pynvml.nvmlDeviceGetCount = lambda: 4
pynvml.nvmlDeviceGetHandleByIndex = lambda index: index
pynvml.nvmlDeviceGetUUID = lambda index: f"GPU-{index}"
pynvml.nvmlDeviceGetCpuAffinity = lambda index, length: [2 ** os.cpu_count() - 1]
pynvml.nvmlDeviceGetName = lambda index: "Stand-in"
pynvml.nvmlDeviceGetComputeRunningProcesses_v2 = lambda index: []
pynvml.nvmlDeviceGetUtilizationRates = lambda index: SimpleNamespace(gpu=0)
pynvml.nvmlDeviceGetMemoryInfo = lambda index: SimpleNamespace(total=2**30, used=0)


class Device:
    compute_capability = "90"
    id = 0
    attributes = MappingProxyType(
        {"MaxSharedMemoryPerBlockOptin": 0}
    )  # so that no kernel is chosen

    def __init__(self, ordinal=0):
        use(ordinal)

    def set_current(self):
        pass

    use = set_current


def eigh(matrices):
    use()
    return np.linalg.eigh(matrices)


def install(name, **attributes):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes, __spec__=ModuleSpec(name, None))


install("nvmath")
install("cupyx")
install("cupy.cuda", nvrtc=None)
install("cuda.core", Device=Device)
install("gpuflow.backends.cuda.cublas")
install("gpuflow.backends.cuda.cusolver", batched_eigh=eigh, require_batched_solvers=lambda: None)
install(
    "cupy",
    __getattr__=lambda name: getattr(np, name),
    __file__=__file__,
    __path__=[],
    ndarray=type("ndarray", (), {}),
    asnumpy=lambda array, out: np.asarray(array),
    cuda=SimpleNamespace(Device=Device, device=SimpleNamespace(get_cusolver_handle=use)),
    get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=use),
    get_default_pinned_memory_pool=lambda: SimpleNamespace(free_all_blocks=use),
)
