# Singular values of 16 random matrices of 1024 x 1024
#
# For your own matrices, give the path of a zarr array or a .npy file as the input.
workflow: svd
input: {random: [16, 1024, 1024], dtype: float32, seed: 0}
