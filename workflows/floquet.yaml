# A 20-level transmon under a charge drive, over the drive's frequency and amplitude
#
# Energies are in GHz times 2 pi and times in ns, so quasienergy / (2 pi) is in GHz.
# This grid takes seconds on two CPU cores. On a GPU, try a million points:
#   gpuflow sweep floquet.yaml -o fine.zarr --set sweep.f.num=1000 --set sweep.amp.num=1000
workflow: floquet

parameters:
  EJ: 20
  EC: 0.2
  ng: 0.25
  levels: 20
  omega: 2*pi*f
  drive: 2*pi*amp*cos(omega*t)

operators:
  H0: 2*pi*transmon(EJ, EC, ng, levels)
  n: transmon_charge(EJ, EC, ng, levels)

sweep:
  f: {start: 7.5, stop: 10, num: 120}
  amp: {start: 0, stop: 1, num: 59}

hamiltonian: H0 + drive*n
save: modes
