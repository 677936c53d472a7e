"""`gpuflow bench`. Each benchmark is a module with `run(table)`."""

NAMES = (
    "graph",
    "floquet",
    "manybody",
    "eig",
    "eigh",
    "svd",
    "matmul",
    "attention",
    "launch",
    "elementwise",
)
