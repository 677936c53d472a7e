"""Integrating the Schrödinger equation by operator splitting, with control of the error."""
