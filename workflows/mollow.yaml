# Resonance fluorescence: a strong drive splits the line into the Mollow triplet
workflow: steady
sweep: {rabi: {start: 0.25, stop: 8, num: 63}}
hamiltonian: rabi*sx/2
collapse: [sm]
emission: {light: sm}
frequencies: {start: -10, stop: 10, num: 201}
correlation: {pairs: [sp, sp*sm, sm]}
delays: {start: 0, stop: 5, num: 101}
expect: {excited: sp*sm}
