"""The names that options take. They are here so that shell completion imports nothing heavy."""

BACKENDS = ("auto", "numpy", "cupy", "pycuda", "magma")
CLUSTERS = ("auto", "cuda", "cpu", "direct", "slurm", "allocation")
