"""The optional results of a Floquet sweep."""
