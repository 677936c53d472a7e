# Eight Ising spins in an oscillating transverse field
workflow: floquet
operators:
  ising: chain(8, sz, sz) + 0.809*chain(8, sz) + 0.3*site(sz, 0, 8)
sweep:
  omega: {start: 4, stop: 12, num: 64}
  A: {start: 0, stop: 4, num: 64}
hamiltonian: ising + 0.9045*chain(8, sx) + A*cos(omega*t)*chain(8, sx)
