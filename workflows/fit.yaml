# A fluxonium's energies from its measured line, with their standard errors
#
# The data are made up: the line of EJ = 4, EC = 1 and EL = 1 GHz, with a noise of 10 MHz.
# For your own, write {table: lines.csv}. It takes a second.
workflow: eig
structure: hermitian
parameters: {EJ: 4.4, EC: 0.9, EL: 1.1, sigma: 0.01}
sweep:
  point:
    table:
      flux: [0.0, 0.025, 0.05, 0.075, 0.1, 0.125, 0.15, 0.175, 0.2, 0.225, 0.25, 0.275, 0.3, 0.325,
        0.35, 0.375, 0.4, 0.425, 0.45, 0.475, 0.5]
      f01: [5.427, 5.428, 5.412, 5.376, 5.37, 5.329, 5.272, 5.223, 5.146, 5.049, 4.922, 4.76, 4.511,
        4.183, 3.739, 3.224, 2.64, 2.034, 1.426, 0.875, 0.582]
matrix: fluxonium(EJ, EC, EL, flux, 2)
find:
  vary: {EJ: [2, 8], EC: [0.5, 2], EL: [0.3, 2]}
  fit: (eigenvalue[1] - eigenvalue[0] - f01)/sigma
  over: point
