"""What the workloads of a periodically driven system share."""
