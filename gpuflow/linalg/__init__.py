"""Batched dense linear algebra on NumPy, CuPy or Dask arrays. Only the names here are public."""

from gpuflow.linalg.functions import eig, eig_unitary, svd, svdvals

__all__ = ["eig", "eig_unitary", "svd", "svdvals"]
