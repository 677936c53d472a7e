# The Bloch-Siegert shift: a strong linear drive moves a qubit's resonance
#
# This grid takes under a minute on two CPU cores. On a GPU, try
#   --set sweep.omega.num=2000 --set sweep.A.num=1000
workflow: floquet
sweep:
  omega: {start: 2.5, stop: 0.8, num: 341}
  A: {start: 0.04, stop: 4, num: 100}
hamiltonian: sz/2 + A*cos(omega*t)*sx/2
average: {polarisation: sz}
track: omega
