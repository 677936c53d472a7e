# Six levels of a weakly damped transmon, with no rotating-wave approximation
workflow: floquet
operators:
  levels: transmon(15, 0.25, 0, 6)
  n: transmon_charge(15, 0.25, 0, 6)
sweep:
  amp: {start: 0.001, stop: 0.1, num: 100}
  omega: {start: 2*pi*4.8, stop: 2*pi*5.4, num: 300}
hamiltonian: 2*pi*(levels + amp*cos(omega*t)*n)
collapse: [sqrt(0.002)*destroy(6), sqrt(0.001)*number(6)]
