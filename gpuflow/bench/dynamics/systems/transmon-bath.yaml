# The transmon with an ohmic bath: the rates between its two lowest labelled states
workflow: floquet
parameters: {omega: 2*pi*f}
sweep:
  f: {start: 7.5, stop: 10, num: 1000}
  amp: {start: 0, stop: 1, num: 1000}
hamiltonian: 2*pi*(transmon(20, 0.2, 0.25, 20) + amp*cos(omega*t)*transmon_charge(20, 0.2, 0.25, 20))
states: [0, 1]
baths:
  - operator: transmon_charge(20, 0.2, 0.25, 20)
    spectrum: 2*pi*1e-5*ohmic(nu, 2*pi*0.5)
