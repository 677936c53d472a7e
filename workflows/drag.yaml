# A DRAG calibration map: the best amplitude and quadrature of a pi pulse, at every point
#
# Energies are in GHz times 2 pi and times in ns. It takes under a minute on two CPU cores. Draw
#   gpuflow plot drag.zarr --variable infidelity --log
# On a GPU, try 200 values on each axis.
workflow: evolve
parameters:
  amp: 1
  beta: 0
  x: amp*pi/length*sin(pi*t/length)^2
  y: -beta*amp*pi/length^2/(2*anharmonicity)*sin(2*pi*t/length)
operators: {a: destroy(4)}
sweep:
  anharmonicity: {start: -0.3, stop: -0.15, num: 16}
  length: {start: 10, stop: 30, num: 21}
duration: length
hamiltonian: pi*anharmonicity*dag(a)^2*a^2 + x*(a + dag(a)) + y*1j*(dag(a) - a)
gate: {target: sx, states: [0, 1]}
find:
  vary: {amp: [0.5, 1.5], beta: [-2, 2]}
  minimize: infidelity
