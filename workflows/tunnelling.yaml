# Coherent destruction of tunnelling: the two levels of a shaken double well cross
#
# It takes seconds. To see the crossings move, add an axis for the splitting on a GPU:
# take `splitting` out of parameters and put {start: 0, stop: 2, num: 1000} under sweep.
workflow: floquet
parameters: {omega: 1, splitting: 0.2}
sweep:
  A: {start: 0, stop: 10, num: 1001}
hamiltonian: splitting/2*sx + A/2*cos(omega*t)*sz
track: A
expect: {symmetry: sx}
