"""The output of a fit's passes and solver, from which a model is built."""

from dataclasses import dataclass

from streampca.backends.precision import Precision
from streampca.blocks.moments import Moments, SampleCount
from streampca.preprocessing.pipeline import Pipeline, Samples
from streampca.preprocessing.standardizer import Standardizer
from streampca.solvers.base import Spectrum


@dataclass(frozen=True, eq=False)
class FitResult:
    spectrum: Spectrum
    pipeline: Pipeline
    sample_count: SampleCount
    standardizer: Standardizer
    moments: Moments
    solver: str
    precision: Precision
    error_bound: float | None = None
    """For a sketch, the maximum by which each eigenvalue is below the true one."""
    samples: Samples | None = None
    """The samples that the missing-value policy retained, for later passes."""
    non_variable_feature_count: int = 0
    largest_sample: tuple[int, float, float] | None = None
    """See `DataMatrix.largest_sample`."""
