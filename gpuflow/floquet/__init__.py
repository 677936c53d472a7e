"""Propagators and spectra of periodically driven systems. `docs/method.md` tells the whole story."""
