"""Eigenproblems and singular values of stacks of dense matrices."""
