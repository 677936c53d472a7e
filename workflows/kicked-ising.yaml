# A kicked Ising chain turns chaotic: level statistics in its even reflection sector
#
# Eleven spins, with 1,056 even levels, take under a minute on two CPU cores. On a GPU, try
#   --set parameters.L=13 --set sweep.g.num=100
workflow: floquet
parameters: {L: 11}
sweep:
  g: {start: 0.04, stop: 0.7236, num: 20, scale: log}
steps:
  - hamiltonian: chain(L, sz, sz) + 0.809*chain(L, sz)
    duration: 0.8
  - kick: g*chain(L, sx)
sector:
  - {operator: reflection(L), value: 1}
save: gap_ratio
