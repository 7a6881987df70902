"""A scikit-learn estimator that wraps `fit` and `Accumulator`."""

from streampca.estimator.pca import PCA

__all__ = ["PCA"]
