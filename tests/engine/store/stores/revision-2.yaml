# Its store has no error, and is half finished. Never write that store again.
workflow: eig
structure: hermitian
sweep: {x: [0, 1, 2, 3]}
chunks: {x: 2}
matrix: sx + x*sz
