"""Benchmarks of streampca against other libraries. Run `python -m benchmarks --help`."""
