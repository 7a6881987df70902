"""One module for each suite. Its `run_suite(settings)` prints Markdown tables."""
