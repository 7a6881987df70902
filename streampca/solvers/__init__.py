"""The interface that every solver implements, and the data matrix that it multiplies."""
