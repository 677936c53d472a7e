# Level statistics against the size: a disordered kicked chain between chaos and localisation
#
# Up to eight spins take under a minute on two CPU cores. Draw them with
#   gpuflow plot finite-size.zarr --mean sample
# On a GPU, try --set "sweep.L=[8, 10, 12]"
workflow: floquet
parameters:
  J: uniform(0.5, 1, L - 1, [sample, 0])
  h: uniform(-pi, pi, L, [sample, 1])
sweep:
  L: [4, 6, 8]
  g: {start: 0.02, stop: 0.7, num: 12, scale: log}
  sample: {start: 0, stop: 59, step: 1}
steps:
  - duration: 1
    hamiltonian: >
      sum(J[i]*site(sz, i, L)*site(sz, i + 1, L) for i in range(L - 1))
      + sum(h[i]*site(sz, i, L) for i in range(L))
  - kick: g*chain(L, sx)
save: gap_ratio
