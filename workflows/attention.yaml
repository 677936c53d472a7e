# Causal sliding-window attention, second half: the weights times V
#
# Run attention-weights.yaml first. Only the blocks that it stored are multiplied.
workflow: masked_matmul
a: ../attention-weights.zarr
b: {random: [2, 4, 200, 32], dtype: float32, seed: 2}
