"""Outputs in an object store, which has no locks, no rename and no partial writes."""
