# Its store was written in format 1, and is half finished. Never write that store again.
workflow: floquet
parameters:
  omega: 2*pi*f
  h: normal(0, 0.3, 2, [sample, 1])
operators:
  field: sum(h[i]*site(sz, i, 2) for i in range(2))
sweep:
  f: {start: 0.5, stop: 2, num: 3, scale: log}
  sample: [0, 1]
chunks: {f: 2, sample: 2}
steps:
  - hamiltonian: field + sqrt(2)*cos(omega*t)*chain(2, sx)
    duration: T
  - kick: load("kick.npy")
save: modes
