"""Open one call's dataset, and resolve the samples and features that its options select."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np

from streampca.basics import Array
from streampca.blocks.subset import Subset
from streampca.dataset.area_weights import AREA_WEIGHTS, AreaWeights
from streampca.dataset.counts import contains_counts
from streampca.dataset.dataset import Dataset
from streampca.dataset.feature_layout import list_variables
from streampca.dataset.indexing.item_selection import ItemSelection, list_vector_scopes
from streampca.dataset.indexing.sources import take_columns
from streampca.dataset.input_array import InputArray
from streampca.dataset.named_vectors import describe_time_midpoints
from streampca.dataset.opening import open_dataset
from streampca.dataset.reading import Reading
from streampca.dataset.variants import VariantFilter, filter_variants
from streampca.dataset.vectors import vectors
from streampca.errors import OptionError
from streampca.options import Options
from streampca.preprocessing.covariates import attach_design
from streampca.preprocessing.pipeline import Pipeline, Preprocessor, Samples
from streampca.preprocessing.steps import create_steps, list_steps_to_fit
from streampca.readers.labels import Axes
from streampca.readers.labels.batches import as_text
from streampca.readers.source import Source
from streampca.readers.tables import COLUMN

_MAX_READ_COST_RATIO = 0.75  # above it, indexing each block after the read is as fast


def validate_weights(weights: Array) -> Array:
    weights = weights.astype(float)
    if (invalid := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))).size:
        raise OptionError(
            f"sample_weight is {weights[invalid[0]]} for sample {invalid[0]}. "
            "Weights must be 0 or more."
        )
    return weights


def _intersect_masks(mask: Array | None, other: Array) -> Array:
    return other if mask is None else mask & other


def _mask_selected_cells(inputs: Sequence[InputArray], *, samples: bool) -> Array | None:
    """On a curvilinear grid, return the cells of the bounding box that `select` chose."""
    if inputs[0].get_indexer(samples=samples).cell_mask is None:
        return None
    return np.concatenate([each.get_indexer(samples=samples).compute_mask() for each in inputs])


def _select_samples(dataset: Dataset, notes: list[str], *, weighted: bool) -> Samples:
    """Return the selected samples with their weights. Warnings are appended to `notes`."""
    options, size = dataset.options, dataset.shape[0]
    mask = _mask_selected_cells(dataset.selected_inputs, samples=True)
    if options.select_samples is not None:
        selection = ItemSelection(dataset, "select_samples", are_samples=True, notes=notes)
        mask = _intersect_masks(mask, selection.compute_mask(options.select_samples))
    if options.sample_weight is None or not weighted:
        return Samples(Subset(size, mask))
    weights = vectors.resolve_vector(
        dataset, "sample_weight", options.sample_weight, samples=True, required=mask
    )
    weights = validate_weights(weights if mask is None else np.where(mask, weights, 0))
    if not weights.any():
        raise OptionError("sample_weight is zero for every sample. At least one must be positive.")
    return Samples(Subset(size, weights > 0), weights[weights > 0])


def _mask_implied_features(dataset: Dataset) -> Array | None:
    """Return the features that `select` keeps and that no option uses, or None for all.

    It allocates nothing in that case, since the feature count has not yet been checked.
    """
    if variables := dataset.variable_datasets:
        masks = [(_mask_implied_features(each), np.ones(each.shape[1], bool)) for each in variables]
        return np.concatenate([_intersect_masks(*pair) for pair in masks])
    mask = _mask_selected_cells(dataset.selected_inputs[:1], samples=False)
    if not dataset.selected_inputs[0].is_table:
        return mask
    values = (dataset.options.sample_weight, dataset.options.select_samples)
    names = [value for value in values if isinstance(value, str)]
    return _intersect_masks(
        mask, ~np.isin(as_text(dataset.features.coordinates[COLUMN].load()), names)
    )


def _create_pipeline(
    dataset: Dataset, options: Options, variants: VariantFilter | None
) -> Pipeline:
    mask = _mask_implied_features(dataset)
    if options.select_features is not None:
        selection = ItemSelection(dataset, "select_features", are_samples=False)
        mask = _intersect_masks(mask, selection.compute_mask(options.select_features))
    if variants is not None and not (mask := _intersect_masks(mask, variants.mask)).any():
        raise OptionError(
            f"No variant of {dataset.source.source_name} is left. {' '.join(variants.notes)}"
        )
    return Pipeline(Subset(dataset.shape[1], mask), create_steps(vars(options)))


def _choose_read_features(dataset: Dataset, pipeline: Pipeline) -> Subset | None:
    """Return the smallest outer index with the selected features, or None if it saves no reading.

    A sample's total needs all features, and a sparse row is stored whole.
    """
    mask, source = pipeline.features.mask, dataset.source
    if mask is None or not mask.any() or pipeline.sample_scaling or source.sparse or source.is_view:
        return None
    outer_masks = []
    for variable in list_variables(dataset.features):
        grid = mask[variable.columns].reshape(variable.axes.shape)
        axes = set(range(grid.ndim))
        by_axis = (grid.any(tuple(axes - {axis}), keepdims=True) for axis in axes)
        outer_masks.append(reduce(np.logical_and, by_axis).reshape(-1))
    if (mask := np.concatenate(outer_masks)).mean() > _MAX_READ_COST_RATIO:
        return None
    narrowed = take_columns(source, mask)
    max_seconds = _MAX_READ_COST_RATIO * source.estimate_read_seconds(source.shape)
    is_cheaper = source.graph or narrowed.estimate_read_seconds(narrowed.shape) <= max_seconds
    return Subset(len(mask), mask) if is_cheaper else None


def narrow_source(dataset: Dataset, preprocessor: Preprocessor) -> Source:
    """Return the columns of `dataset` that `preprocessor` expects in raw blocks."""
    mask = preprocessor.read_features.mask if preprocessor.read_features else None
    return dataset.source if mask is None else take_columns(dataset.source, mask)


@dataclass(frozen=True, eq=False)
class Job:
    dataset: Dataset
    options: Options
    preprocessor: Preprocessor
    """The selected samples and features, before any missing value is found."""
    is_fit: bool = False
    """Whether its options define the features, and no model or earlier block does."""
    selection_notes: tuple[str, ...] = ()
    selection_warnings: tuple[str, ...] = ()

    @classmethod
    def open(
        cls,
        data: object,
        options: Options,
        reading: Reading | None = None,
        pipeline: Pipeline | None = None,
        *,
        weighted: bool = True,
        features: Axes | None = None,
        streamed: bool = False,
    ) -> Self:
        """Open `data`. A model or a stream passes its own `reading`, `pipeline` and `features`."""
        dataset = open_dataset(data, options, reading, features, streamed=streamed)
        options = options.replace(**vars(dataset.options))  # a handle may have supplied some
        notes: list[str] = []
        samples = _select_samples(dataset, notes, weighted=weighted)
        # Within one input, a repeated label is usually a group. Across inputs it is a collision.
        warnings = notes.copy() if len(dataset.selected_inputs) > 1 else []
        is_fit = pipeline is None
        if pipeline is None:
            if variants := filter_variants(dataset, options):
                notes += variants.notes
                warnings += variants.warnings
            pipeline = _create_pipeline(dataset, options, variants)
        reads_all = streamed or (is_fit and options.updatable)
        read_features = None if reads_all else _choose_read_features(dataset, pipeline)
        preprocessor = Preprocessor(pipeline, samples, read_features=read_features)
        preprocessor = attach_design(dataset, options, preprocessor, fitting=is_fit)
        return cls(dataset, options, preprocessor, is_fit, tuple(notes), tuple(warnings))

    def without_weights(self, pipeline: Pipeline) -> Self:
        """Return the job that gives each selected sample its own result, whatever its weight."""
        samples = _select_samples(self.dataset, [], weighted=False)
        preprocessor = replace(self.preprocessor, pipeline=pipeline, samples=samples)
        preprocessor = attach_design(self.dataset, self.options, preprocessor, fitting=False)
        return replace(self, preprocessor=preprocessor)

    def with_all_features(self) -> Self:
        """Return the job that reads unselected features too, as a content digest requires."""
        return replace(self, preprocessor=replace(self.preprocessor, read_features=None))

    @cached_property
    def source(self) -> Source:
        """The source that passes read. Its columns are `preprocessor.read_features`."""
        return narrow_source(self.dataset, self.preprocessor)

    @cached_property
    def _area_weights(self) -> AreaWeights | None:
        keyword = self.options.feature_multiplier
        name = keyword.lower().replace("_", "-") if isinstance(keyword, str) else ""
        if (compute_weights := AREA_WEIGHTS.get(name)) is None:
            return None
        weights = [compute_weights(variable) for variable in self.dataset.variables]
        notes = dict.fromkeys(note for each in weights for note in each.notes)
        return AreaWeights(np.concatenate([each.multiplier for each in weights]), tuple(notes))

    @cached_property
    def multiplier(self) -> Array | None:
        """The multiplier of every stored feature, if the options give one."""
        if (value := self.options.feature_multiplier) is None:
            return None
        if self._area_weights:
            return self._area_weights.multiplier
        dataset, mask = self.dataset, self.preprocessor.pipeline.features.mask
        scopes = list_vector_scopes(dataset, value)
        offsets = np.cumsum([scope.shape[1] for scope in scopes])[:-1]
        masks = [None] * len(scopes) if mask is None else np.split(mask, offsets)
        multipliers = [
            vectors.resolve_vector(scope, "feature_multiplier", value, samples=False, required=each)
            for scope, each in zip(scopes, masks, strict=True)
        ]
        return np.concatenate(multipliers).astype(float)

    def contains_counts(self) -> bool:
        """Return True if the first samples of the dataset are integers."""
        return contains_counts(self.dataset.source)

    def _list_vector_names(self) -> list[str]:
        """Return the names of the vectors that select, group, color or are regressed out."""
        options, design = self.options, self.preprocessor.samples.design
        names = [*(options.select or ()), options.color_by]
        names += [design.terms.center_by, *design.terms.regress_out] if design else []
        return [name for name in names if isinstance(name, str) and name]

    @property
    def reading(self) -> Reading:
        reading = self.dataset.describe_reading(self.options)
        notes, warnings = describe_time_midpoints(self.dataset.inputs, self._list_vector_names())
        notes += [*warnings, *self.selection_notes]
        if self.is_fit and self._area_weights:
            notes += self._area_weights.notes
        for step in list_steps_to_fit(self.options):
            notes += step.list_notes(self)
        warnings = [*reading.warnings, *warnings, *self.selection_warnings]
        return replace(reading, notes=(*reading.notes, *notes), warnings=tuple(warnings))
