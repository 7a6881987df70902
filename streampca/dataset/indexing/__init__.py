"""Parse selections into typed selectors, and resolve them on coordinates into an indexer."""
