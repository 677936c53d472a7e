"""The GPUs that this process may use, found without creating a CUDA context."""

import ctypes
from functools import cache
from typing import NamedTuple

OLDEST_FOR_CUDA_13 = 75
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


class Gpu(NamedTuple):
    name: str
    memory_bytes: int
    capability: int  # the compute capability, times ten

    def batch_bytes(self) -> int:
        """A share that leaves room for libraries' workspaces, and for a second worker."""
        return min(self.memory_bytes // 3, 16 * 2**30)


class Driver(NamedTuple):
    cuda_version: tuple[int, int]  # the newest that the driver supports
    gpus: tuple[Gpu, ...]  # only those that CUDA_VISIBLE_DEVICES allows


@cache
def find_driver() -> Driver | None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, count = ctypes.c_int(), ctypes.c_int()
    if cuda.cuDriverGetVersion(ctypes.byref(version)):
        return None
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        count.value = 0
    gpus = tuple(_describe(cuda, ordinal) for ordinal in range(count.value))
    return Driver((version.value // 1000, version.value % 1000 // 10), gpus)


def _describe(cuda: ctypes.CDLL, ordinal: int) -> Gpu:
    device, name, memory = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_size_t()
    cuda.cuDeviceGet(ctypes.byref(device), ordinal)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    major, minor = ctypes.c_int(), ctypes.c_int()
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(errors="replace"), memory.value, 10 * major.value + minor.value)


def visible_gpus() -> tuple[Gpu, ...]:
    driver = find_driver()
    return driver.gpus if driver else ()


def cuda_extra() -> str | None:
    """The package extra that suits the driver and the cards."""
    driver = find_driver()
    if driver is None or not driver.gpus or driver.cuda_version[0] < 12:
        return None
    # A driver for CUDA 13 runs older cards, but that toolkit cannot compile for them.
    has_old_card = any(gpu.capability < OLDEST_FOR_CUDA_13 for gpu in driver.gpus)
    return "cuda12" if driver.cuda_version[0] == 12 or has_old_card else "cuda13"


if __name__ == "__main__":  # scripts/setup runs this file before anything is installed
    print(cuda_extra() or "")
