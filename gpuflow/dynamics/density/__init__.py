"""The Lindblad equation on ρ as an n x n array, with nothing of the size n² x n²."""
