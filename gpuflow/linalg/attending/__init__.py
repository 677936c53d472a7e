"""softmax(scale q kᵀ + bias) v over the entries that a mask keeps."""
