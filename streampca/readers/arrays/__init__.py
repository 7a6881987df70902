"""Readers of rectangular regions of N-dimensional arrays, one for each storage layout."""
