"""A state through many periods: by powers of the one-period map, or carried along."""
