# The interference pattern of a strongly driven qubit that relaxes and dephases
workflow: floquet
parameters: {omega: 1}
sweep:
  bias: {start: -6, stop: 6, num: 500}
  A: {start: 0, stop: 8, num: 500}
hamiltonian: 0.1*sx + (bias + A*cos(omega*t))*sz/2
collapse: [sqrt(0.005)*sm, sqrt(0.02)*sz]
average: {population: sp*sm}
