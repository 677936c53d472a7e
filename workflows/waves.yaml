# The leading patterns in noisy records of two travelling waves, from a zarr stack
#
# Each run is a matrix of times by places. A stack may be larger than memory.
workflow: svd
input: {path: ../data/waves.zarr, dims: [time, x]}
rank: 12
save: vectors
