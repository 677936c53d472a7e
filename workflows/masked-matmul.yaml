# Attention scores of 64 sequences x 16 heads, in the 34% of blocks that a fixed pattern keeps
#
# It writes 370 MB, or 1.1 GB with layout: dense.
workflow: masked_matmul
a: {random: [64, 16, 512, 64], dtype: float32, seed: 0}
b: {random: [64, 16, 64, 512], dtype: float32, seed: 1}
mask: {pattern: fixed, block: 16, local: 4, global: 1}
scale: 1/sqrt(64)
layout: blocks
