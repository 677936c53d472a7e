"""Timing, checking and showing: what all the benchmarks share."""
