# The modes of a disordered kicked chain go from localised to as entangled as random states
#
# Twelve spins take under a minute on two CPU cores. On a GPU, try
#   --set parameters.L=16 --set nearest.count=100
workflow: floquet
parameters:
  L: 12
  h: uniform(0, 2*pi, L, sample)
sweep:
  g: {start: pi/48, stop: pi/4, num: 12}
  sample: [0, 1, 2]
steps:
  - duration: 1
    hamiltonian: pi/4*chain(L, sz, sz) + sum(h[i]*site(sz, i, L) for i in range(L))
  - kick: g*chain(L, sx)
nearest: {count: 30}
entanglement:
  entropy: "[i for i in range(L // 2)]"
