# Six bosons on a shaken lattice stay where they are when the shaking cancels their hopping
#
# The sector has 462 of the 117,649 states, and takes under a minute on two CPU cores. On a GPU, try
#   --set parameters.L=10
workflow: evolve
parameters: {L: 6, U: 0.5, omega: 20}
operators: {b: destroy(L + 1), n: number(L + 1)}
sweep:
  K: {start: 0, stop: 4, num: 21}
hamiltonian: >
  -chain(L, dag(b), b) - chain(L, b, dag(b)) + U/2*chain(L, n*(n - 1))
  + K*omega*cos(omega*t)*sum((i - (L - 1)/2)*site(n, i, L) for i in range(L))
sector:
  - {operator: "chain(L, n)", value: L}
initial: {sites: "[2*(i % 2) for i in range(L)]"}
periods: 20
tolerance: 1e-4
expect:
  imbalance: sum((2*(i % 2) - 1)*site(n, i, L) for i in range(L))/L
