# Causal sliding-window attention, first half: the weights softmax(Q K^T / sqrt(d))
#
# For your own Q and K, give their paths. The work and the result grow only in step with the length.
workflow: masked_matmul
a: {random: [2, 4, 200, 32], dtype: float32, seed: 0}
b: {random: [2, 4, 200, 32], dtype: float32, seed: 1}
transpose_b: true
mask: {pattern: window, block: 16, width: 3, causal: true}
scale: 1/sqrt(32)
softmax: true
layout: blocks
