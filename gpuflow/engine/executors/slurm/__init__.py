"""Workers, and a detached driver, on Slurm."""
