"""Variables in MATLAB's files. Each is valid while its file is open."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scipy import sparse

from gpuflow.inputs.arrays.found import FoundArray, OnDemand, chosen
from gpuflow.inputs.paths import path_or_file


@contextmanager
def in_matlab(url: str, variable: str | None) -> Iterator[FoundArray]:
    import h5py
    from scipy.io import matlab

    name, *fields = (variable or "").split("/")
    with path_or_file(url) as file:
        if matlab.matfile_version(file)[0] < 2:
            value = matlab.loadmat(
                file,
                variable_names=[name := _matrix(name, {x[0]: x[1] for x in matlab.whosmat(file)})],
            )[name]
            for field in fields:
                value = value[chosen(field, value.dtype.names or ())].item()
            yield FoundArray.whole(value)
            return
        # Version 7.3 is HDF5, with the dimensions reversed and complex numbers as pairs.
        with h5py.File(file, "r") as root:
            node = root[_matrix(name, {k: _shape(x) for k, x in root.items() if k[0] != "#"})]
            for field in fields:
                node = node[chosen(field, list(node))]
            if "MATLAB_sparse" in node.attrs:
                parts = _numbers(node["data"][()]), node["ir"][()], node["jc"][()]
                (matrix := sparse.csc_array(parts, _shape(node))).check_format()
                yield FoundArray.whole(matrix)
                return
            source = OnDemand(lambda index: _numbers(node[index[::-1]].T))
            dtype, chunks = source[(slice(0),) * node.ndim].dtype, node.chunks and node.chunks[::-1]
            yield FoundArray(source, _shape(node), dtype, chunks=chunks)


def _matrix(name: str, shapes: dict[str, tuple[int, ...]]) -> str:
    """MATLAB gives a number or a vector two dimensions too."""
    likely = [k for k, shape in shapes.items() if sum(length > 1 for length in shape) >= 2]
    return chosen(name or None, list(shapes), likely)


def _shape(node: Any) -> tuple[int, ...]:
    if "MATLAB_sparse" in node.attrs:
        return int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
    return tuple(getattr(node, "shape", ())[::-1])


def _numbers(values: Any) -> Any:
    return values["real"] + 1j * values["imag"] if values.dtype.names else values
