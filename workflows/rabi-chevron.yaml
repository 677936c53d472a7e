# A Rabi chevron: a qubit's excited population against the drive's frequency and its length
#
# It takes a second on two CPU cores. On a GPU, try
#   --set sweep.omega.num=100000
workflow: evolve
parameters: {A: 0.03}
sweep:
  omega: {start: 0.88, stop: 1.12, num: 401}
hamiltonian: sz/2 + A*cos(omega*t)*sx
initial: ket(2, 1)
periods: 100
expect:
  excited: ketbra(2, 0, 0)
