# A driven qubit that decays: its resonance broadens, shifts, and gains a three-photon line
#
# It takes under a minute. On a GPU, try 1,000 values on each axis.
workflow: floquet
parameters: {gamma: 0.02}
sweep:
  omega: {start: 0.25, stop: 1.5, num: 251}
  A: {start: 0, stop: 0.6, num: 61}
hamiltonian: sz/2 + A*cos(omega*t)*sx
collapse: [sqrt(gamma)*sm]
average: {population: sp*sm}
