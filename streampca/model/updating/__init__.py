"""Add samples to an updatable model, and recognize the files that it has counted."""
