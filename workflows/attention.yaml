# Causal sliding-window attention, softmax(Q K^T / sqrt(d)) V, in one pass
#
# For your own Q, K and V, give their paths. Each token sees itself and the 47 before it, so the work
# grows only in step with the length. The eight heads share two groups of keys and values.
workflow: attention
q: {random: [2, 8, 200, 32], dtype: float32, seed: 0}
k: {random: [2, 2, 200, 32], dtype: float32, seed: 1}
v: {random: [2, 2, 200, 32], dtype: float32, seed: 2}
mask: {pattern: band, before: 47, after: 0}
