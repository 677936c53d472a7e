# Anomalous edge states: the five-step lattice of Rudner, Lindner, Berg and Levin, on a strip
#
# The strip is infinite along x, with momentum k, and has two sites in each of its rows.
# It takes seconds. On a GPU, try --set parameters.rows=500 --set sweep.k.num=1001
workflow: floquet
parameters: {T: 1, J: 2.5*pi, delta: pi/2, rows: 20}
operators:
  stagger: delta*kron(eye(rows), sz)
  right: exp(1j*k)*kron(eye(rows), sp)
  up: kron(eye(rows, 1), sp)
  left: exp(-1j*k)*kron(eye(rows), sp)
  down: kron(eye(rows, -1), sp)
sweep:
  k: {start: -pi/2, stop: pi/2, num: 401}
steps:
  - {duration: T/5, hamiltonian: stagger - J*(right + dag(right))}
  - {duration: T/5, hamiltonian: stagger - J*(up + dag(up))}
  - {duration: T/5, hamiltonian: stagger - J*(left + dag(left))}
  - {duration: T/5, hamiltonian: stagger - J*(down + dag(down))}
  - {duration: T/5, hamiltonian: stagger}
expect:
  position: kron(number(rows), eye(2))
