# Transmon ionisation: which readout frequencies and amplitudes excite a driven transmon
#
# Energies are in GHz times 2 pi and times in ns, so quasienergy / (2 pi) is in GHz.
# This grid takes about ten seconds on two CPU cores. On a GPU, try a million points:
#   gpuflow sweep floquet.yaml -o fine.zarr --set sweep.f.num=1000 --set sweep.amp.num=1000
# Its modes would take 6.4 GB. Only the resonance map needs them; --set save=[] leaves them out.
workflow: floquet

parameters:
  EC: 0.22
  EJ: 110*EC
  ng: 0
  levels: 20
  omega: 2*pi*f
  drive: 2*pi*amp*cos(omega*t)
  photons: (amp/(2*0.12))^2  # in a resonator coupled with g = 0.12 GHz

operators:
  H0: 2*pi*transmon(EJ, EC, ng, levels)
  n: transmon_charge(EJ, EC, ng, levels)

sweep:
  f: {start: 7.015, stop: 8.015, num: 101}
  amp: {start: 0, stop: 3.4, num: 171}

hamiltonian: H0 + drive*n
track: amp
average:
  excitation: number(levels)
save: modes
