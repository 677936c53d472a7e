# A 20-level transmon under a charge drive, at a million points
workflow: floquet
parameters: {omega: 2*pi*f}
sweep:
  f: {start: 7.5, stop: 10, num: 1000}
  amp: {start: 0, stop: 1, num: 1000}
hamiltonian: 2*pi*(transmon(20, 0.2, 0.25, 20) + amp*cos(omega*t)*transmon_charge(20, 0.2, 0.25, 20))
