"""Convert a solver's result to a fit, and derive the fit that one call applies."""

from dataclasses import replace

import numpy as np

from streampca.basics import Array, split_range
from streampca.blocks.moments import Mean
from streampca.covariance.incremental import CovarianceState
from streampca.dataset.reading import Reading
from streampca.errors import OptionError
from streampca.model.state.fit import Fit, History
from streampca.options import Options, parse_option, spelling
from streampca.projection.projection import Projection
from streampca.readers.labels import Axes
from streampca.solvers.component_count import ComponentTarget
from streampca.solvers.result import FitResult

_BAND_VALUE_COUNT = 1 << 16
_SIGN_TOLERANCE = 1e-3


def _normalize_signs(components: Array) -> None:
    """Make each component's largest loading positive, in place. Of near ties, the first decides."""
    for rows in split_range(len(components), _BAND_VALUE_COUNT // components.shape[1]):
        magnitudes = np.abs(band := components[rows])
        is_largest = magnitudes >= (1 - _SIGN_TOLERANCE) * magnitudes.max(axis=1, keepdims=True)
        is_flipped = band[np.arange(len(band)), is_largest.argmax(axis=1)] < 0
        np.subtract(0, band, out=band, where=is_flipped[:, None])


def build_fit[F: Fit](
    model_class: type[F],
    fit_result: FitResult,
    options: Options,
    features: Axes,
    reading: Reading,
    history: History,
    covariance: CovarianceState | None = None,
) -> F:
    """Return the solver's result as a `model_class`, with divisor N − 1 and normalized signs."""
    sample_count, moments = fit_result.sample_count, fit_result.moments
    spectrum, standardizer = fit_result.spectrum, fit_result.standardizer
    divisor, error_bound = sample_count.degrees_of_freedom, fit_result.error_bound
    variances, trailing = spectrum.values / divisor, spectrum.next_values / divisor
    components, rank = np.ascontiguousarray(spectrum.vectors.T), np.count_nonzero(variances)
    if options.whiten and rank < len(variances):
        if isinstance(options.n_components, int) or rank == 0:
            raise OptionError(
                f"whiten needs variance along all {len(variances)} components, but the data has "
                f"rank {rank}. Choose n_components of at most {rank}, or do not whiten."
            )
        components, variances, trailing = components[:rank], variances[:rank], variances[rank:]
    diagonal = standardizer.compute_diagonal(moments, sample_count)
    if (is_constant := diagonal == 0).any():
        resolved, unresolved = components[:rank], components[rank:]
        resolved[:, is_constant] = 0
        unresolved -= (unresolved @ resolved.T) @ resolved
    _normalize_signs(components)
    mean, fill = moments.mean.renormalize(), fit_result.pipeline.fill_values
    if fill is None and options.missing == "mean":  # only new data can have missing values
        fill = mean.origin if standardizer.unclipped_mean is None else standardizer.unclipped_mean
    projection = Projection(
        pipeline=fit_result.pipeline,
        mean=mean if options.center else Mean.zeros(len(diagonal)),
        std=standardizer.compute_std(moments, sample_count),
        factor=standardizer.compute_factor(moments, sample_count),
        components=components,
        variances=variances,
        whiten=options.whiten,
        missing=options.missing_policy,
        fill=fill,
        floors=spectrum.floors[: len(variances)] / divisor,
    )
    is_std_analyzed = options.center and standardizer.std is None
    return model_class(
        projection=projection,
        # A model must not depend on the files that it was fitted on.
        features=features.load_coordinates(),
        reading=reading,
        sample_count=sample_count,
        variance_sum=float(diagonal.sum()) / divisor,
        trailing_variances=trailing,
        multiplier=standardizer.multiplier,
        history=replace(history, solver=fit_result.solver, precision=fit_result.precision.name),
        error_bound=None if error_bound is None else error_bound / divisor,
        accumulated=covariance,
        analyzed_std=None if is_std_analyzed else np.sqrt(diagonal.clip(0) / divisor),
        scree=tuple(value / divisor for value in spectrum.scree),
    )


def truncate_fit[F: Fit](fit: F, n_components: int | float | str | None) -> F:
    """Return `fit` with the leading components that `n_components` selects."""
    if n_components in (None, "all"):
        return fit
    requested, projection = parse_option("n_components", n_components), fit.projection
    known_variances = np.append(projection.variances, fit.trailing_variances[:-1])
    max_count = min(projection.pipeline.features.size, fit.n_samples)
    count = ComponentTarget(requested, max_count).choose_count(known_variances, fit.variance_sum)
    if count > fit.n_components:
        raise OptionError(
            f"n_components is {requested}, but the model has {fit.n_components} components, "
            f"with a PVE of {fit.explained_variance_ratio.sum():.4g}. Fit again for more."
        )
    truncated = replace(
        projection,
        components=projection.components[:count],
        variances=known_variances[:count],
        floors=projection.floors[:count],
    )
    options = {**fit.history.options, "n_components": requested}
    trailing = np.append(projection.variances[count:], fit.trailing_variances)
    return replace(
        fit,
        projection=truncated,
        trailing_variances=trailing,
        history=replace(fit.history, options=options),
    )


def apply_options[F: Fit](fit: F, options: Options) -> F:
    """Return `fit` with the `n_components` and `missing` of one call's `options`."""
    fit, missing = truncate_fit(fit, options.n_components), options.missing
    if missing is None or missing == fit.projection.missing:
        return fit
    if missing == "drop-features":
        choices = spelling.format_option("missing", "drop-samples", "mean", "least-squares")
        raise OptionError(f"A model's features are fixed, so none can be dropped. Give {choices}.")
    if missing == "mean" and not fit.history.options["center"]:
        raise OptionError(
            "The model was fitted with center=False, so it has no means to fill missing values. "
            f"Give {spelling.format_option('missing', 'least-squares')}, or fit with "
            f"{spelling.format_option('missing', 'mean')}."
        )
    return replace(fit, projection=fit.projection.replace_missing_policy(missing))
