"""A driven system, its checks, and the ways of taking it through a period."""
