"""Batched linear algebra on NumPy, CuPy or Dask arrays. Only the names here are public."""

from gpuflow.linalg.attending.function import attention
from gpuflow.linalg.dense.functions import eig, eig_unitary, eigh, eigvals, eigvalsh, svd, svdvals
from gpuflow.linalg.masked.functions import Blocks, WorkList, masked_matmul, to_dense, work_list

__all__ = [
    "Blocks",
    "WorkList",
    "attention",
    "eig",
    "eig_unitary",
    "eigh",
    "eigvals",
    "eigvalsh",
    "masked_matmul",
    "svd",
    "svdvals",
    "to_dense",
    "work_list",
]
