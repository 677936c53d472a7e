# The bands of graphene in circularly polarised light, at sixteen intensities
workflow: floquet
parameters:
  omega: 4
  ax: A*cos(omega*t)
  ay: A*sin(omega*t)
  hopping: exp(1j*ay) + exp(1j*(k1 + sqrt(3)/2*ax - ay/2)) + exp(1j*(k2 - sqrt(3)/2*ax - ay/2))
sweep:
  A: {start: 0.1, stop: 2.5, num: 16}
  k1: {start: 0, stop: 2*pi, num: 250}
  k2: {start: 0, stop: 2*pi, num: 250}
hamiltonian: hopping*sp + conj(hopping)*sm
