"""What wraps any workload: axes of sizes, convergence, derivatives, searches and `function`."""
