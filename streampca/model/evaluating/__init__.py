"""Run `streampca.evaluation` for a model, with its score views and their colors."""
