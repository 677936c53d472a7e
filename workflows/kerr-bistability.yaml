# A driven Kerr oscillator: its photon number jumps from the dim to the bright branch
#
# It takes under a minute. On a GPU, try 200 values on each axis and a larger up_to.
workflow: steady
parameters: {K: 0.1, levels: 10}
operators: {a: destroy(levels)}
sweep:
  detuning: {start: -1, stop: 4, num: 41}
  drive: {start: 0.2, stop: 3, num: 29}
hamiltonian: detuning*dag(a)*a - K*dag(a)^2*a^2 + drive*(a + dag(a))
collapse: [a]
expect: {photons: dag(a)*a, field: a}
converge: {up_to: {levels: 60}}
