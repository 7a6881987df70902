"""The HTML report: one self-contained file without scripts or external resources."""
