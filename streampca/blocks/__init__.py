"""A block of the data matrix, dense or sparse, and its moments."""
