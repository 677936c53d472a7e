# Twelve transmon levels and ten of a driven resonator, tracked, with each branch's photons
workflow: floquet
parameters: {omega: 2*pi*f}
operators:
  a: kron(eye(12), destroy(10))
  qubit: kron(transmon(20, 0.22, 0.2, 12), eye(10))
  charge: kron(transmon_charge(20, 0.22, 0.2, 12), eye(10))
  field: a + dag(a)
sweep:
  f: {start: 7.15, stop: 7.25, num: 100}
  amp: {start: 0, stop: 0.05, num: 200}
hamiltonian: 2*pi*(qubit + 7.2*dag(a)*a + 0.1*charge*field + amp*cos(omega*t)*field)
track: amp
average: {photons: dag(a)*a}
