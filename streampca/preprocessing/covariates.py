"""Read the vectors that `center_by` and `regress_out` name, for a fit or for a model."""

import numpy as np

from streampca.basics import Array
from streampca.blocks.design import DesignMatrix, Terms
from streampca.blocks.subset import Subset
from streampca.dataset.dataset import Dataset
from streampca.dataset.vectors.covariates import read_groups, read_numbers
from streampca.dataset.vectors.vector_files import find_file_reference
from streampca.errors import OptionError, redact_url
from streampca.options import Options, spelling
from streampca.options.values import VectorLike
from streampca.preprocessing.pipeline import Preprocessor
from streampca.preprocessing.steps.effects import Effects
from streampca.readers.labels import format_names


def get_vector_name(value: object) -> str:
    """Return `value` if it names a vector inside the input, and "" for an array or a file."""
    return value if isinstance(value, str) and not find_file_reference(value) else ""


def _format_option(option: str, value: VectorLike) -> str:
    if isinstance(value, str) and value:
        return spelling.format_option(option, redact_url(value))
    return spelling.format_option(option)


def _require_values(
    dataset: Dataset, selected: Subset, is_missing: Array, option_text: str
) -> None:
    if is_missing.any():
        row = selected.get_stored_index(int(is_missing.argmax()))
        source_name, location = dataset.create_value_locator().locate(row, None)
        raise OptionError(
            f"{option_text} has no value for {np.count_nonzero(is_missing):,} of the samples, "
            f"first at {location} of {source_name}. Fill those in, or exclude the samples with "
            f"{spelling.format_option('select')} or {spelling.format_option('select_samples')}."
        )


def _read_group_indices(
    dataset: Dataset, selected: Subset, value: VectorLike, fitted: Terms | None
) -> tuple[Array, tuple[str, ...]]:
    """Return each selected sample's group index, and the groups: a model's, or those that occur."""
    names = fitted.groups if fitted else ()
    groups = read_groups(dataset, "center_by", value, required=selected.mask, fitted_names=names)
    option_text = _format_option("center_by", value)
    codes = selected.take(groups.codes)
    _require_values(dataset, selected, codes < 0, option_text)
    occurring = [groups.names[code] for code in np.flatnonzero(np.bincount(codes))]
    names = names if fitted else tuple(occurring)
    indices = {name: index for index, name in enumerate(names)}
    if unseen := [name for name in occurring if name not in indices]:
        raise OptionError(
            f"{option_text} has groups in {dataset.source.source_name} that the model has no mean "
            f"for: {format_names(unseen)}. It knows {format_names(names)}. Exclude those "
            f"samples, fit again with them, or fit without {spelling.format_option('center_by')}."
        )
    return np.array([indices.get(name, 0) for name in groups.names], np.int32)[codes], names


def _read_covariate(dataset: Dataset, selected: Subset, value: VectorLike) -> Array:
    values = selected.take(read_numbers(dataset, "regress_out", value, selected.mask))
    _require_values(dataset, selected, ~np.isfinite(values), _format_option("regress_out", value))
    return values


def _choose_model_vectors(
    options: Options, fitted: Terms | None
) -> tuple[VectorLike | None, tuple[VectorLike, ...]]:
    """Return `center_by` and `regress_out` from `options`, or else the model's own names."""
    fitted = fitted or Terms(None, (), ())
    center_by = fitted.center_by if options.center_by is None else options.center_by
    regress_out = options.regress_out or fitted.regress_out
    for option, vectors, expected_count in (
        ("center_by", [] if center_by is None else [center_by], int(fitted.center_by is not None)),
        ("regress_out", regress_out, len(fitted.regress_out)),
    ):
        option_text = spelling.format_option(option)
        if len(vectors) != expected_count:
            advice = "Give as many, in the same order." if expected_count else "Omit it."
            raise OptionError(
                f"The model was fitted with {expected_count or 'no'} {option_text} vector. {advice}"
            )
        if any(isinstance(value, str) and not value for value in vectors):
            raise OptionError(
                f"The model was fitted with a {option_text} vector that was not part of its data. "
                f"Give {option_text} for these samples too."
            )
    return center_by, regress_out


def attach_design(
    dataset: Dataset, options: Options, preprocessor: Preprocessor, *, fitting: bool
) -> Preprocessor:
    """Return `preprocessor` with a design matrix, if `options` or the model's steps need one."""
    selected, effects = preprocessor.samples.selected, preprocessor.pipeline.get_step(Effects)
    fitted = effects.terms if effects else None
    center_by, regress_out = options.center_by, options.regress_out or ()
    if not fitting:
        center_by, regress_out = _choose_model_vectors(options, fitted)
    if center_by is None and not regress_out:
        return preprocessor
    intercept = DesignMatrix.create_intercept(selected.size)
    groups, names = intercept.groups, intercept.terms.groups
    if center_by is not None:
        groups, names = _read_group_indices(dataset, selected, center_by, fitted)
    covariates = np.empty((selected.size, len(regress_out)))
    for index, value in enumerate(regress_out):
        covariates[:, index] = _read_covariate(dataset, selected, value)
    center_name = None if center_by is None else get_vector_name(center_by)
    terms = Terms(center_name, names, tuple(map(get_vector_name, regress_out)))
    return preprocessor.with_design(DesignMatrix(fitted or terms, groups, covariates))
