"""Batched dense linear algebra: arrays in, arrays out."""
