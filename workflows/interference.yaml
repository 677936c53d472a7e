# Landau-Zener-Stückelberg interference in a qubit that is swept through its avoided crossing
#
# This grid takes under a minute on two CPU cores. On a GPU, try
#   --set sweep.bias.num=2001 --set sweep.A.num=1001
workflow: floquet
parameters: {omega: 1, gap: 0.2}
sweep:
  bias: {start: -5, stop: 5, num: 401}
  A: {start: 0, stop: 10, num: 151}
hamiltonian: gap/2*sx + (bias + A*cos(omega*t))*sz/2
save: transition_probability
