# Ten kicked Ising spins, where the eigenproblem is nearly all of the work
workflow: floquet
operators:
  ising: chain(10, sz, sz) + 0.809*chain(10, sz) + 0.3*site(sz, 0, 10)
sweep:
  g: {start: 0.05, stop: 0.75, num: 128}
steps:
  - {hamiltonian: ising, duration: 0.8}
  - kick: g*chain(10, sx)
