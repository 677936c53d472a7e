# A parametric gate: modulating one of two coupled transmons exchanges their excitations
#
# Energies are in GHz times 2 pi and times in ns. It takes seconds. On a GPU, try a million points:
#   gpuflow sweep parametric-gate.yaml -o fine.zarr --set sweep.f.num=2000 --set sweep.depth.num=500
workflow: floquet
parameters: {omega: 2*pi*f, g: 0.02}
operators:
  a: kron(destroy(3), eye(3))
  b: kron(eye(3), destroy(3))
  tunable: 5.5*dag(a)*a - 0.2/2*dag(a)^2*a^2
  fixed: 4.9*dag(b)*b - 0.22/2*dag(b)^2*b^2
  coupling: g*(a + dag(a))*(b + dag(b))
sweep:
  f: {start: 0.35, stop: 0.9, num: 276}
  depth: {start: 0, stop: 0.5, num: 51}
hamiltonian: 2*pi*(tunable + fixed + coupling + depth*cos(omega*t)*dag(a)*a)
dims: [3, 3]
states: [[0, 0], [0, 1], [1, 0], [1, 1]]
