"""Linear systems x' = A(t) x that need not be unitary: generators and Lindblad equations."""
