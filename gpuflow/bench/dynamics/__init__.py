"""Benchmarks of driven systems."""
