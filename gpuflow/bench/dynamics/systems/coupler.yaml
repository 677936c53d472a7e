# Two transmons joined by a third whose flux is modulated; each keeps four levels
workflow: floquet
parameters:
  omega: 2*pi*f
  tuned: 7.4*sqrt(cos(pi*(0.11 + delta*cos(omega*t))))
operators:
  N: number(4)
  X: destroy(4) + dag(destroy(4))
  pairs: N*(N - 1)/2
  bare: 5.89*site(N, 0, 3) + 5.03*site(N, 2, 3)
  kerr: 0.32*site(pairs, 0, 3) + 0.1*site(pairs, 1, 3) + 0.23*site(pairs, 2, 3)
  coupling: (0.1*site(X, 0, 3) + 0.07*site(X, 2, 3))*site(X, 1, 3)
sweep:
  f: {start: 0.8, stop: 0.9, num: 200}
  delta: {start: 0, stop: 0.15, num: 50}
hamiltonian: 2*pi*(bare - kerr + coupling + tuned*site(N, 1, 3))
