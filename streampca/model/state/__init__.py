"""The fitted state, its construction from a solver's result, and values derived from it."""
