"""The differentiable functions as PyTorch operators. It is imported only for a tensor."""
