"""What several workloads share: sweeps, input stacks, and the tracking of levels."""
