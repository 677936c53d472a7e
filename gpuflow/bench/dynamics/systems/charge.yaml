# The transmon at ten offset charges, so that its matrices differ from point to point
workflow: floquet
parameters: {omega: 2*pi*f}
operators:
  H0: 2*pi*transmon(20, 0.2, ng, 20)
  charge: transmon_charge(20, 0.2, ng, 20)
sweep:
  ng: {start: 0.025, stop: 0.475, num: 10}
  f: {start: 7.5, stop: 10, num: 200}
  amp: {start: 0, stop: 1, num: 100}
hamiltonian: H0 + 2*pi*amp*cos(omega*t)*charge
