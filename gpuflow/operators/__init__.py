"""Matrices that are the same at every point: dense, sparse, or a sum of local terms."""
