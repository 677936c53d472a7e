"""The CPU as a back end: NumPy, and LAPACK shared among the cores."""
