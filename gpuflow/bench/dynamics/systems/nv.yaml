# An NV centre and its nitrogen nucleus near the level anticrossing, in MHz and gauss
workflow: floquet
parameters: {omega: 2*pi*200}
operators:
  Sx: kron(jx(1), eye(3))
  Sz: kron(jz(1), eye(3))
  Iz: kron(eye(3), jz(1))
  hyperfine: 2.16*Sz*Iz + 2.7*(kron(jx(1), jx(1)) + kron(jy(1), jy(1)))
sweep:
  B: {start: 930, stop: 980, num: 1000}
  A: {start: 0, stop: 60, num: 300}
hamiltonian: 2*pi*(2870*Sz^2 + 2.8*B*Sz - 4.95*Iz^2 - hyperfine + A*cos(omega*t)*Sx)
