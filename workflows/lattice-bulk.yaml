# The five-step lattice of Rudner, Lindner, Berg and Levin in the bulk, for its winding numbers
#
# In each of four steps a site hops to one of its neighbours. k1 and k2 are the phases along the
# diagonals, which are the lattice vectors. It takes seconds. On a GPU, try --set sweep.J.num=200
workflow: floquet
parameters: {T: 1, delta: pi/2}
operators:
  stagger: delta*sz
  right: sp
  up: exp(-1j*k1)*sp
  left: exp(-1j*(k1 + k2))*sp
  down: exp(-1j*k2)*sp
sweep:
  J: {start: 0.125*pi, stop: 3*pi, num: 24}
  k1: {start: 0, stop: 2*pi, num: 32, endpoint: false}
  k2: {start: 0, stop: 2*pi, num: 32, endpoint: false}
steps:
  - {duration: T/5, hamiltonian: stagger - J*(right + dag(right))}
  - {duration: T/5, hamiltonian: stagger - J*(up + dag(up))}
  - {duration: T/5, hamiltonian: stagger - J*(left + dag(left))}
  - {duration: T/5, hamiltonian: stagger - J*(down + dag(down))}
  - {duration: T/5, hamiltonian: stagger}
times: 30
save: [modes, micromotion]
