# The stability chart of Mathieu's equation, x'' + (a - 2 q cos 2t) x = 0
#
# It takes seconds. On a GPU, try 2,000 values on each axis.
workflow: floquet
parameters: {T: pi}
sweep:
  q: {start: 0, stop: 6, num: 181}
  a: {start: -3, stop: 10, num: 196}
generator: [[0, 1], [2*q*cos(2*t) - a, 0]]
