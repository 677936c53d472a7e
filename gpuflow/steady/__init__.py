"""From an open system of any size to its steady state, its decay rates and its spectra."""
