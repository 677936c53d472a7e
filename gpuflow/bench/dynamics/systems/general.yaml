# A spin 15/2 with no symmetry to use: complex, two tones, and a swept static term
workflow: floquet
parameters: {omega: 3, j: 7.5}
sweep:
  phase: {start: 0, stop: pi, num: 50}
  twist: {start: 0, stop: 0.3, num: 50}
  A: {start: 0, stop: 2, num: 100}
hamiltonian: jz(j) + twist*jx(j)^2 + A*cos(omega*t)*jx(j) + A/2*sin(2*omega*t + phase)*jy(j)
