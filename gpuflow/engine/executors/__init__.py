"""The places where tasks run: this process, a local Dask cluster, Slurm or a given scheduler."""
