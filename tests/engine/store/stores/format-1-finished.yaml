# Its store was written in format 1, and is finished. Never write that store again.
workflow: masked_matmul
a: {random: [3, 6, 2], dtype: float32, seed: 1}
b: right.npy
mask: {pattern: window, width: 0, block: 4, causal: true}
layout: blocks
chunks: {batch: 2}
