# The spectrum of a complex matrix as a drive amplitude grows
#
# It takes seconds. On a GPU, try n = 64 and a million amplitudes.
workflow: eig
parameters: {n: 12}
operators:
  static: uniform_matrix(n, 0)
  # Less its mean entry, which would send one eigenvalue far from the rest.
  drive: uniform_matrix(n, 1) - (0.5 + 0.5j)*sum(eye(n, k) for k in range(1 - n, n))
sweep:
  amplitude: {start: 0, stop: 4, num: 2001}
matrix: static + amplitude*drive
