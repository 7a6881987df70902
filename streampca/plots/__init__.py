"""Plots of models and evaluations, as matplotlib figures. They do not use pyplot's state."""

from streampca.plots.loadings import components
from streampca.plots.variance import accuracy, pve, scores, scree, variance_split

__all__ = ["accuracy", "components", "pve", "scores", "scree", "variance_split"]
