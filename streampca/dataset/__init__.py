"""Inputs as one labeled matrix: selection, alignment, joins and concatenation."""
