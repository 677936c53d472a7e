# A flux-driven fluxonium: relaxation, dephasing and dynamical sweet spots
#
# Energies are in GHz times 2 pi and times in ns, so rates are per ns. Flux is in flux quanta.
# It takes about twenty seconds on two CPU cores. On a GPU, try a million points:
#   gpuflow sweep fluxonium.yaml -o fine.zarr --set sweep.flux.num=1000 --set sweep.amp.num=1000
workflow: floquet
parameters:
  EJ: 4
  EC: 1
  EL: 1
  levels: 6
  omega: 2*pi*0.8
  temperature: 2*pi*0.3  # 14 mK
operators:
  H0: 2*pi*fluxonium(EJ, EC, EL, 0.5, levels)
  phi: fluxonium_phase(EJ, EC, EL, 0.5, levels)
  per_flux: -(2*pi)^2*EL*phi  # dH/dflux: a flux that changes in time acts through the inductor
sweep:
  flux: {start: 0.502, stop: 0.55, num: 151}
  amp: {start: 0, stop: 0.08, num: 151}
hamiltonian: H0 + (flux - 0.5 + amp*cos(omega*t))*per_flux
states: [0, 1]
baths:
  - operator: per_flux  # 1/f flux noise, which levels off below 100 kHz
    spectrum: 2*pi*(2e-6)^2/sqrt(nu^2 + (2*pi*1e-4)^2)
  - operator: phi  # dielectric loss, with a loss tangent of 1e-6
    spectrum: 1e-6*abs(nu)*ohmic(nu, temperature)/(8*pi*EC)
