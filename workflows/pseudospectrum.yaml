# The pseudospectrum of Grcar's matrix: the smallest singular value of z - A over the plane
#
# On a GPU, try n = 128 and 1000 values along each axis.
workflow: svd
parameters: {n: 32}
operators:
  A: 1 - eye(n, -1) + eye(n, 1) + eye(n, 2) + eye(n, 3)
sweep:
  x: {start: -1, stop: 3, num: 161}
  y: {start: -3.5, stop: 3.5, num: 201}
matrix: x + 1j*y - A
