# A time crystal's magnetisation keeps flipping for 1,000 periods, unless the kick is far from pi
#
# Twelve spins and 20 samples take under a minute on two CPU cores. On a GPU, try
#   --set parameters.L=22
workflow: evolve
parameters:
  L: 12
  J: uniform(pi/8, 3*pi/8, L - 1, [sample, 0])
  h: uniform(-pi, pi, L, [sample, 1])
sweep:
  angle: [0.97*pi, 0.85*pi, 0.6*pi]
  sample: {start: 0, stop: 19, step: 1}
steps:
  - duration: 1
    hamiltonian: >
      sum(J[i]*site(sz, i, L)*site(sz, i + 1, L) for i in range(L - 1))
      + sum(h[i]*site(sz, i, L) for i in range(L))
  - kick: angle/2*chain(L, sx)
initial: {sites: "[0 for i in range(L)]"}
periods: 1000
expect:
  magnetisation: chain(L, sz)/L
