"""Benchmarks of batched linear algebra."""
