# A disordered time crystal: after a kick near pi, levels pair up half a zone apart
#
# Six spins and 100 samples take under a minute on two CPU cores. On a GPU, try
#   --set parameters.L=10 --set sweep.sample.stop=999
workflow: floquet
parameters:
  L: 6
  J: uniform(pi/8, 3*pi/8, L - 1, [sample, 0])
  h: uniform(-pi, pi, L, [sample, 1])
sweep:
  angle: {start: 0.6*pi, stop: pi, num: 81}
  sample: {start: 0, stop: 99, step: 1}
steps:
  - duration: 1
    hamiltonian: >
      sum(J[i]*site(sz, i, L)*site(sz, i + 1, L) for i in range(L - 1))
      + sum(h[i]*site(sz, i, L) for i in range(L))
  - kick: angle/2*chain(L, sx)
expect:
  correlation: site(sz, 0, L)*site(sz, L - 1, L)
