"""`gpuflow bench`. Each benchmark is a module whose `cases(table)` yields what can be measured."""

# Each one's folder.
NAMES = {
    "graph": "overheads",
    "floquet": "dynamics",
    "manybody": "dynamics",
    "open": "dynamics",
    "search": "dynamics",
    "eig": "linalg",
    "eigh": "linalg",
    "svd": "linalg",
    "matmul": "linalg",
    "attention": "linalg",
    "launch": "overheads",
    "elementwise": "overheads",
}
