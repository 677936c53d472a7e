# Graphene in circular light: bands over the Brillouin zone, for Chern and winding numbers
#
# The hopping is 1, and k1 and k2 are the phases along the two lattice vectors.
# It takes seconds. On a GPU, map the phases over the frequency:
#   gpuflow sweep graphene.yaml -o fine.zarr --set "sweep.omega={start: 2.5, stop: 12, num: 100}"
workflow: floquet
parameters:
  A: 1
  ax: A*cos(omega*t)
  ay: A*sin(omega*t)
  h: exp(1j*ay) + exp(1j*(k1 + sqrt(3)/2*ax - ay/2)) + exp(1j*(k2 - sqrt(3)/2*ax - ay/2))
sweep:
  omega: [4, 12]
  k1: {start: 0, stop: 2*pi, num: 90, endpoint: false}
  k2: {start: 0, stop: 2*pi, num: 90, endpoint: false}
hamiltonian: h*sp + conj(h)*sm
times: 16
save: [modes, micromotion]
