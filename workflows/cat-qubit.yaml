# A Kerr cat qubit: the rate of its bit flips falls in a staircase as the cat grows
workflow: steady
parameters: {kappa: 0.02, thermal: 0.05, levels: 36}
operators: {a: destroy(levels)}
sweep: {size: {start: 1, stop: 10, num: 37}}
hamiltonian: -dag(a)^2*a^2 + size*(a^2 + dag(a)^2)
collapse: [sqrt(kappa*(1 + thermal))*a, sqrt(kappa*thermal)*dag(a)]
slowest: 1
