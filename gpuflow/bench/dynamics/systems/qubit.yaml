# A qubit at a million points, with the amplitude from 0 to 40 times the frequency
workflow: floquet
sweep:
  omega: {start: 0.5, stop: 3, num: 1000}
  A: {start: 0, stop: 20, num: 1000}
hamiltonian: (sx + A*cos(omega*t)*sz)/2
