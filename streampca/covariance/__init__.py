"""Exact solvers: the covariance accumulator, the Gram matrix, the sketch and their eigensolver."""
