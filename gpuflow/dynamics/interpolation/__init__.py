"""Stepping a few points of a grid, and interpolating the propagator at the others."""
