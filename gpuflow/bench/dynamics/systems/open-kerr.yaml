# Twelve levels of a damped Kerr oscillator, with no rotating-wave approximation
workflow: floquet
operators:
  a: destroy(12)
  N: number(12)
sweep:
  omega: {start: 0.8, stop: 1.1, num: 60}
  F: {start: 0.005, stop: 0.1, num: 40}
hamiltonian: N - 0.02*N*(N - 1) + F*cos(omega*t)*(a + dag(a))
collapse: [sqrt(0.02)*a]
average: {photons: N}
