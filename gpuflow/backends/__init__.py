"""A back end is an array module, a launcher for the package's CUDA kernels, and dense solvers."""
