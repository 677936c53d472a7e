"""Write the table of array operations that a first run compiles side by side. It needs a GPU.

It runs some sweeps into an empty kernel cache, and reads the operations from CuPy's sources.
"""

import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

import gpuflow

PACKAGE = Path(gpuflow.__file__).parent
EXAMPLES = "floquet", "rabi-chevron", "mathieu", "damped-qubit"
WORKFLOWS = [
    *(PACKAGE.parent / "workflows" / f"{name}.yaml" for name in EXAMPLES),
    *sorted(PACKAGE.glob("bench/dynamics/systems/*.yaml")),
]
TYPES = {
    "bool": "bool",
    "unsigned char": "uint8",
    "int": "int32",
    "long long": "int64",
    "unsigned long long": "uint64",
    "double": "float64",
    "thrust::complex<double>": "complex128",
}


def operation_in(source: str) -> str | None:
    """A kernel's name gives the types of all its operands, and its parameters those of arrays."""
    kernel = re.search(r"__global__ void cupy_(\w+?)(?:__(\w+))?\((.*?)\)\s*\{", source, re.DOTALL)
    if kernel is None:
        return None
    found = re.findall(r"CArray<(.+?), (\d), (\d)", kernel[3])
    if any(c_type not in TYPES for c_type, _, _ in found):
        return None
    arrays = [f"{TYPES[x]}:{rank}{'s' * (contiguous == '0')}" for x, rank, contiguous in found]
    operands = [
        arrays.pop(0) if arrays[1:] and arrays[0].startswith(f"{name}:") else name
        for name in (kernel[2] or "").split("_")[:-1]
    ]
    return " ".join([kernel[1], *(x if x != "uint" else "int" for x in operands), *arrays])


def table_of(sources: Iterable[str]) -> str:
    from gpuflow.backends.cuda.array_operations import can_try

    lines = dict.fromkeys(filter(None, map(operation_in, sources)))
    return "".join(f"{line}\n" for line in lines if can_try(line.split()[0]))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"CUPY_CACHE_DIR": folder, "CUPY_CACHE_SAVE_CUDA_SOURCE": "1"}
        from gpuflow.backends.cuda import array_operations

        with mock.patch.object(array_operations, "compile_side_by_side"):
            for path in WORKFLOWS:
                output = f"{folder}/out.zarr"
                gpuflow.sweep(path, output=output, overwrite=True, cluster="direct", quiet=True)
        files = sorted(Path(folder).glob("*.cu"), key=os.path.getmtime)
        array_operations.TABLE.write_text(table_of(x.read_text() for x in files))


if __name__ == "__main__":
    main()
