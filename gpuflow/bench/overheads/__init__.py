"""Benchmarks of what launches, tasks and clusters cost."""
