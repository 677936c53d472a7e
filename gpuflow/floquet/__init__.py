"""Propagators and spectra of periodically driven systems. See `docs/method.md`."""
