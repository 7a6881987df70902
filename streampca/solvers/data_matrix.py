"""The preprocessed data as solvers see it. Each product with it is one pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from streampca.basics import COLUMNS, ROWS, Array, allocate_aligned, get_length
from streampca.blocks.block import require_finite
from streampca.blocks.moments import Moments
from streampca.blocks.outliers import Metric
from streampca.blocks.rounding import RoundingSteps
from streampca.preprocessing.centered_pass import CenteredPass, PassSums
from streampca.preprocessing.panels import PanelPreparation
from streampca.preprocessing.pipeline import Preprocessor
from streampca.preprocessing.standardizer import Standardizer
from streampca.solvers.base import Spectrum, compute_uniform_floors, zero_unresolved
from streampca.solvers.linalg import compute_thin_svd
from streampca.solvers.plans import SolverPlan
from streampca.solvers.product_pass import ProductPass

if TYPE_CHECKING:
    from streampca.execution.resources import Resources
    from streampca.execution.runner import Runner
    from streampca.options import Options


def has_pass_after_fit(resources: Resources, options: Options) -> bool:
    """Return True if an evaluation or scores follow the fit, as in the shell and in configs."""
    return (resources.whole_process and options.evaluate) or bool(options.scores)


class DataMatrix:
    """The centered and scaled N×D matrix A. P is A with the streamed axis as its rows."""

    def __init__(
        self,
        runner: Runner,
        plan: SolverPlan,
        preprocessor: Preprocessor,
        standardizer: Standardizer,
    ) -> None:
        self.runner, self.plan, self.standardizer = runner, plan, standardizer
        self.axis, self.shape = plan.strategy.axis, preprocessor.shape
        self.sample_count = preprocessor.samples.sample_count
        self.moments: Moments | None = None
        """Of the features, once a pass has measured them."""
        self.largest_sample: tuple[int, float, float] | None = None
        """From a pass over columns: the farthest sample's stored row, weight and squared norm."""
        self.regions: list[slice] | None = None
        """If set, `run` splits the streamed axis at their boundaries."""
        factor, metric = standardizer.known_factor, None
        if self.axis == ROWS:
            metric = Metric(factor, standardizer.needs_std)
        self.preparation = PanelPreparation(preprocessor, plan.precision, outlier_metric=metric)
        if plan.solver.forms_covariance:  # the matrix is standardized after the pass
            is_scaled = standardizer.scale or factor is not None
            self.preparation = replace(self.preparation, measures_squares=is_scaled)
        else:
            self.preparation = replace(
                self.preparation,
                center=standardizer.center,
                factor=factor,
                scale_columns=standardizer.needs_std,
            )

    def enable_cache(self, preferred_regions: Sequence[slice] = ()) -> None:
        """Cache the panels for later passes, as far as the plan's schedule has memory for them."""
        regions = self.regions or [slice(0, self.runner.source.shape[self.axis])]
        data_pass, resident_length = CenteredPass(self.preparation), self.shape[1 - self.axis]
        self.runner.enable_cache(
            data_pass, self.plan.schedule, regions, preferred_regions, resident_length
        )

    def release_cache(self) -> None:
        """Clear the cache, unless a pass follows the fit and may be able to use it."""
        layout = self.runner.cache_layout
        is_quantized = self.plan.precision.is_quantized
        is_usable = layout is not None and (layout.preparation is None or not is_quantized)
        if not (is_usable and has_pass_after_fit(self.runner.resources, self.runner.job.options)):
            self.runner.clear_cache()

    def run(self, data_pass: CenteredPass) -> PassSums:
        """Run `data_pass` over all the data, and record the moments if they are not known."""
        sums = self.runner.run(data_pass, self.plan.schedule, self.regions)
        self.record_moments(sums)
        return sums

    def zero_constant_features(self, moments: Moments, scatter: Array | None = None) -> Moments:
        """Zero each variance that is only the rounding error of a fill value or a regression.

        The rows and columns of those features in `scatter` are zeroed in place.
        """
        require_finite(moments.squares)
        if (resolution := self.preparation.preprocessor.pipeline.fitted_resolution) is None:
            return moments
        is_constant = moments.compute_std(self.sample_count.degrees_of_freedom, resolution) == 0
        if scatter is not None:
            scatter[is_constant] = scatter[:, is_constant] = 0
        return replace(moments, squares=np.where(is_constant, 0, moments.squares))

    def record_moments(self, sums: PassSums) -> None:
        """Take `moments` from the first complete pass. Later passes then measure less."""
        if self.moments is None:
            moments = sums.assemble_moments(self.sample_count.weight, self.shape[1])
            self.moments = self.zero_constant_features(moments)
            self.preparation = replace(
                self.preparation,
                measures_squares=self.preparation.scale_columns,
                outlier_metric=None,
            )

    def measure_moments(self) -> Moments:
        """Return `moments`. It takes a pass only if none has run yet."""
        if self.moments is None:
            self.run(CenteredPass(self.preparation))
        assert self.moments is not None
        return self.moments

    def compute_diagonal(self) -> Array:
        """Return the diagonal of AᵀA."""
        return self.standardizer.compute_diagonal(self.measure_moments(), self.sample_count)

    def record_largest_sample(self, sample_squares: Array) -> None:
        samples, index = self.preparation.preprocessor.samples, int(sample_squares.argmax())
        weight = 1.0 if samples.weights is None else float(samples.weights[index])
        row = samples.selected.get_stored_index(index)
        self.largest_sample = row, weight, float(sample_squares[index])

    def extrapolate_rounding(self, rounding: RoundingSteps, regions: list[slice]) -> RoundingSteps:
        """Scale the `rounding` of a sum over `regions` as it will average out over all the data."""
        fraction = sum(map(get_length, regions)) / self.runner.source.shape[self.axis]
        return RoundingSteps(
            rounding.data_steps * np.sqrt(fraction), rounding.product_step_squares * fraction
        )

    def convert_operand(self, matrix: Array) -> Array:
        """Return a copy of a thin `matrix` in the dtype and memory order that panels multiply."""
        is_dense = not self.runner.source.sparse
        operand = allocate_aligned(matrix.shape, self.plan.precision.dtype, fortran=is_dense)
        operand[...] = matrix
        return operand

    def multiply(self, resident: Array | None, streamed: Array | None, label: str) -> PassSums:
        """Return Z = P·`resident` + `streamed` as `sums.streamed`, and PᵀZ as `sums.resident`.

        Without `resident`, only PᵀZ is computed, and without `streamed` only Z.
        """
        is_recentered = self.axis == ROWS and self.standardizer.center
        mean = self.measure_moments().mean if is_recentered else None
        data_pass = ProductPass(
            # Z is not a sum over the streamed axis, so quantization errors would not average out.
            preparation=replace(self.preparation, precision=self.plan.precision.unquantized),
            mean=mean,
            resident=None if resident is None else self.convert_operand(resident),
            streamed=None if streamed is None else self.convert_operand(streamed),
            label=label,
            merges_moments=self.moments is None,
            measures_sample_squares=self.axis == COLUMNS and self.largest_sample is None,
        )
        sums = self.run(data_pass)
        if data_pass.measures_sample_squares:
            self.record_largest_sample(np.atleast_1d(sums.sample_squares))
        return sums

    def _multiply_transposed(self, vectors: Array) -> Array:
        """Return Aᵀ·`vectors`, column-major in float64."""
        resident, streamed = (None, vectors) if self.axis == ROWS else (vectors, None)
        sums = self.multiply(resident, streamed, "components")
        self.release_cache()  # the peak memory of a wide fit comes next
        if self.axis == ROWS:
            return np.asfortranarray(sums.resident, float)
        return sums.streamed.assemble((self.shape[1], vectors.shape[1]), fortran=True)

    def compute_components(self, spectrum: Spectrum) -> Spectrum:
        """Turn eigenvectors U of AAᵀ into those of AᵀA, by the SVD of AᵀU. It takes one pass.

        Dividing AᵀU by σ would leave the weak components of a steep spectrum far from orthogonal.
        """
        singular_values, vectors = compute_thin_svd(self._multiply_transposed(spectrum.vectors))
        floors = compute_uniform_floors(values := singular_values**2)
        values = zero_unresolved(values, floors)
        return replace(spectrum, values=values, vectors=vectors, floors=floors)
