# The line of dynamical sweet spots of a driven fluxonium: where flux noise does not dephase it
#
# At each static flux, the drive is raised until the qubit's frequency has no slope in the flux.
# Energies are in GHz times 2 pi and times in ns. It takes half a minute on two CPU cores.
workflow: floquet
parameters: {EJ: 4, EC: 1, EL: 1, levels: 6, omega: 2*pi*0.8, amp: 0.045}
operators:
  H0: 2*pi*fluxonium(EJ, EC, EL, 0.5, levels)
  per_flux: -(2*pi)^2*EL*fluxonium_phase(EJ, EC, EL, 0.5, levels)
sweep:
  flux: {start: 0.524, stop: 0.531, num: 15}
hamiltonian: H0 + (flux - 0.5 + amp*cos(omega*t))*per_flux
states: [0, 1]
derivatives:
  slope: {of: "quasienergy[1] - quasienergy[0]", by: flux}
find:
  vary: {amp: [0.02, 0.08]}
  zero: slope
