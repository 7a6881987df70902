"""Measure total and projected variance, reconstruction error, PVE and residuals in one pass."""
