"""Eigenvalues and eigenvectors of general, Hermitian and unitary matrices."""
