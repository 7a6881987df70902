"""Subtract each group's mean and the linear effect of covariates: `center_by` and `regress_out`.

`preprocessing.covariates` reads the vectors that these options name.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Self, TypedDict, cast

import numpy as np

from streampca.backends import blas, columnwise
from streampca.basics import Array, JsonValue
from streampca.blocks import entries
from streampca.blocks.block import Block, SampleMetadata
from streampca.blocks.design import DesignMatrix, Effect, FillIn, Terms
from streampca.preprocessing.base import FittedStep, StoredVector, VectorReader
from streampca.preprocessing.regression import Basis, Regression

if TYPE_CHECKING:
    from streampca.preprocessing.fit_state import FitState
    from streampca.preprocessing.job import Job
    from streampca.preprocessing.pipeline import Preprocessor

_MAX_MULTIPLIED_GROUPS = 16  # with more, gathering each sample's mean is faster than a product
_MAX_EXPLAINED_RATIO = 3  # of fitted to residual squares, as for a mean in `backends.sparse`
_MAX_SQUARED_ERROR = 1e-16  # a loose bound on a coefficient's squared relative error


class _StoredEffects(TypedDict):
    center_by: str | None
    groups: list[str]
    regress_out: list[str]
    covariate_means: list[float]


@dataclass(frozen=True, eq=False)
class Effects(FittedStep):
    """Subtract `origin` + `means`[group] + (covariates − `covariate_means`) @ `slopes`."""

    order = 70
    fit_options = ("center_by", "regress_out")
    preserves_sums = preserves_units = rounds_constants = True
    inverse_requirement = "each sample's group or covariates"

    terms: Terms
    origin: Array
    """Each feature's overall mean. It is subtracted first, so a large one causes no rounding."""
    means: Array
    slopes: Array
    covariate_means: Array
    dense_mask: Array
    """The features whose fitted values are far larger than their residuals. A sparse block stores
    them in every row, since they would cancel in a low-rank term."""

    @property
    def nonlinear_option(self) -> str:
        return "regress_out" if self.terms.center_by is None else "center_by"

    @classmethod
    def predict_fit(cls, job: Job, preprocessor: Preprocessor) -> Preprocessor:
        samples = preprocessor.samples
        assert samples.design is not None
        Basis.from_design(samples.design, samples.weights)  # it rejects collinear terms
        return preprocessor

    @classmethod
    def _from_regression(cls, basis: Basis, regression: Regression, dense_mask: Array) -> Self:
        """Convert `regression` to the covariates' own units. Its coefficients are overwritten."""
        group_count = len(basis.design.terms.groups)
        slopes = basis.rotation @ regression.coefficients[group_count:]
        means = regression.coefficients[:group_count]
        for mean, covariate_means in zip(means, basis.group_means, strict=True):
            mean -= regression.mean
            mean -= covariate_means @ slopes
        return cls(basis.design.terms, regression.mean, means, slopes, basis.mean, dense_mask)

    @classmethod
    def fit(cls, state: FitState) -> None:
        residuals = state.residuals
        explained, squares = residuals.regression.explained_squares, residuals.squares
        dense_mask, is_inexact = explained > _MAX_EXPLAINED_RATIO * squares, residuals.is_inexact
        step = cls._from_regression(residuals.basis, residuals.regression, dense_mask)
        min_squares = squares[~is_inexact & (squares > 0)].min(initial=np.inf)
        is_significant = _MAX_SQUARED_ERROR * explained[is_inexact].sum() > min_squares
        if is_inexact.any() and (state.needs_std or is_significant or is_inexact.all()):
            step, refined_squares = step._refine(state)
            residuals.squares = np.where(is_inexact, refined_squares, squares)
        residuals.is_inexact = np.zeros_like(is_inexact)
        samples = state.preprocessor.samples
        subtracted_squares = step._bound_values(samples.design) ** 2 * samples.sample_count.weight
        state.add_step(step, allows_float32=residuals.tolerates_float32(subtracted_squares))

    def _refine(self, state: FitState) -> tuple[Self, Array]:
        """Regress the residuals in another pass, to correct the features in `dense_mask`.

        Return the corrected step, and each feature's residual sum of squares.
        """
        residuals = state.measure_residuals(self)
        error = self._from_regression(residuals.basis, residuals.regression, self.dense_mask)
        shift = error.origin + (self.covariate_means - error.covariate_means) @ error.slopes
        for mean, correction in zip(self.means, error.means, strict=True):
            mean += (correction + shift) * self.dense_mask
        return replace(self, slopes=self.slopes + error.slopes * self.dense_mask), residuals.squares

    def _bound_values(self, design: DesignMatrix | None) -> Array:
        """Return an upper bound on |fitted value − `origin`| for each feature."""
        assert design is not None
        max_covariates = np.abs(design.covariates - self.covariate_means).max(axis=0)
        max_means = np.maximum(self.means.max(axis=0), -self.means.min(axis=0))
        return np.asarray(max_means + max_covariates @ np.abs(self.slopes))

    def _create_effect(self, design: DesignMatrix | None, columns: slice) -> Effect:
        assert design is not None
        present, groups = np.unique(design.groups, return_inverse=True)
        covariates = design.covariates - self.covariate_means
        return Effect(groups, covariates, self.means[present, columns], self.slopes[:, columns])

    def apply(self, block: Block, *, keep_missing: bool) -> Block:
        """Return the residuals, with `origin` as the block's `baseline`."""
        origin, matrix = self.origin[block.columns], block.values
        effect = self._create_effect(block.metadata.design, block.columns)
        if entries.is_dense(matrix):
            rounded = origin.astype(matrix.dtype)
            columnwise.subtract_from_rows(matrix, rounded, matrix)
            effect = replace(effect, means=(effect.means + (origin - rounded)).astype(matrix.dtype))
            if len(effect.means) <= _MAX_MULTIPLIED_GROUPS:
                blas.add_product(matrix, *effect.compute_factors(), -1.0)
            else:
                matrix -= effect.means[effect.groups]
                blas.add_product(matrix, effect.covariates, effect.slopes, -1.0)
            return replace(block, baseline=origin)
        is_dense = self.dense_mask[block.columns]
        matrix = entries.transform_columns(
            matrix,
            is_dense,
            lambda values, columns: values - origin[columns] - effect.compute_columns(columns),
        )
        deferred = replace(
            effect, means=(effect.means + origin) * ~is_dense, slopes=effect.slopes * ~is_dense
        )
        return replace(block, values=matrix, baseline=origin, effect=deferred)

    def invert(self, values: Array, metadata: SampleMetadata) -> None:
        values += self._create_effect(metadata.design, slice(None)).compute_columns(slice(None))

    def update_fill_in(self, fill_in: FillIn, selected_fraction: float) -> FillIn:
        column_count = int(self.dense_mask.sum())
        return replace(fill_in, dense_column_count=column_count, effect_rank=self.terms.count)

    def get_stored_vectors(self) -> dict[str, StoredVector]:
        vectors = {
            "effect_origin": StoredVector(self.origin),
            "effect_heavy": StoredVector(self.dense_mask),
            "group_means": StoredVector(self.means, ("group",)),
        }
        if self.terms.regress_out:
            vectors["slopes"] = StoredVector(self.slopes, ("covariate",))
        return vectors

    def get_stored_metadata(self) -> dict[str, JsonValue]:
        return {"effects": {**asdict(self.terms), "covariate_means": self.covariate_means.tolist()}}

    @classmethod
    def restore(cls, read_vector: VectorReader, metadata: Mapping[str, JsonValue]) -> Self | None:
        if (stored := cast(_StoredEffects | None, metadata.get("effects"))) is None:
            return None
        read_array = cast(Callable[[str], Array], read_vector)
        terms = Terms(stored["center_by"], tuple(stored["groups"]), tuple(stored["regress_out"]))
        origin = read_array("effect_origin")
        return cls(
            terms=terms,
            origin=origin,
            means=read_array("group_means"),
            slopes=read_array("slopes") if terms.regress_out else np.empty((0, len(origin))),
            covariate_means=np.array(stored["covariate_means"], float),
            dense_mask=read_array("effect_heavy"),
        )
