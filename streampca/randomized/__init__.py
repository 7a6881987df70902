"""Randomized SVD by block Krylov iteration, with its stopping rule and its cost."""
