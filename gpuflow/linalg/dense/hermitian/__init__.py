"""Hermitian eigenproblems: all levels or a range of them, with or without a metric."""
