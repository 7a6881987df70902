"""Project samples onto a model's components, and reconstruct them from the scores."""
