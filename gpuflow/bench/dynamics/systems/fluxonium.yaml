# A flux-driven fluxonium in 60 oscillator levels: a wide spectrum and a long period
workflow: floquet
parameters: {EJ: 4, EC: 0.5, EL: 1.3, omega: 2*pi*0.6}
operators:
  a: destroy(60)
  phi: (2*EC/EL)^0.25*(a + dag(a))
  junction: cos(2*pi*flux)*cos(phi) + sin(2*pi*flux)*sin(phi)
sweep:
  flux: {start: 0.45, stop: 0.55, num: 100}
  amp: {start: 0, stop: 0.05, num: 100}
hamiltonian: 2*pi*(sqrt(8*EC*EL)*number(60) - EJ*junction + EL*2*pi*amp*cos(omega*t)*phi)
