"""The public `Accumulator`: PCA of a stream that can be read only once."""

import copy
from dataclasses import replace
from typing import Any, Self, Unpack

import numpy as np

from streampca.basics import Array, Matrix
from streampca.blocks import entries
from streampca.blocks.observations import Observations
from streampca.covariance import incremental
from streampca.covariance.incremental import CovarianceState
from streampca.dataset.comparison import require_same_features
from streampca.dataset.counts import create_double_normalization_error
from streampca.dataset.feature_layout import list_variables
from streampca.dataset.indexing.selector_resolver import NothingSelectedError
from streampca.dataset.quantities import Quantity, require_same_quantity
from streampca.dataset.reading import Reading
from streampca.dataset.scalar_coordinates import require_same_scalars
from streampca.errors import InputError, OptionError
from streampca.execution.session import start_session
from streampca.model.first_fit import create_history
from streampca.model.keywords import (
    AccumulatorKeywords,
    ComponentCount,
    FinishKeywords,
    expand_keywords,
)
from streampca.model.model import Model
from streampca.model.new_data import require_as_fitted
from streampca.model.notes import describe_fit, issue_warnings
from streampca.model.state.result import build_fit
from streampca.model.storage import pickles
from streampca.model.storage.pickles import StreamSchema
from streampca.model.updating import updates
from streampca.options import FIELDS, Options, parse_options
from streampca.preprocessing.job import Job, validate_weights
from streampca.preprocessing.missing_policy import NoSamplesError
from streampca.preprocessing.steps import STEP_OPTIONS
from streampca.readers.objects.arrays import fill_masked_with_nan

_BUFFER_BYTES = 8 << 20
_BLOCK_OVERHEAD_BYTES = 500


def __getattr__(name: str) -> type:
    """Resolve `_Form`, which the pickles of earlier releases name."""
    if name != "_Form":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from streampca.model.migrations import create_placeholder

    return create_placeholder(__name__, name)


def _measure_buffered_bytes(block: Matrix) -> int:
    return entries.get_values(block).nbytes + _BLOCK_OVERHEAD_BYTES


def _require_same_variables(expected: StreamSchema, actual: StreamSchema, source_name: str) -> None:
    """Raise InputError unless each variable has the same name, features and quantity in both."""
    variables = list_variables(expected.features), list_variables(actual.features)
    names = [",".join(variable.name for variable in each) or "one variable" for each in variables]
    if names[0] != names[1]:
        raise InputError(
            f"{source_name} holds {names[1]}, but this one holds {names[0]}. "
            "Give both the same dataset, in the same order."
        )
    for first, second in zip(*variables, strict=True):
        require_same_features(first.axes, second.axes, "this one", source_name)
    for readings in zip(expected.reading.variables, actual.reading.variables, strict=False):
        _require_same_values(*readings, source_name)


def _require_same_values(expected: Reading, actual: Reading, source_name: str) -> None:
    """Raise InputError if the quantities differ, or if only one is log-normalized."""
    require_same_quantity(
        Quantity(expected.quantity, expected.units),
        Quantity(actual.quantity, actual.units),
        "this one holds",
        source_name,
        "Merge only accumulators of one variable.",
    )
    if actual.log_scaled and not expected.log_scaled:
        raise create_double_normalization_error("The other accumulator's data", "this one's")
    if expected.log_scaled and not actual.log_scaled:
        raise create_double_normalization_error("This accumulator's data", "the other one's")


@expand_keywords
class Accumulator(pickles.Picklable):
    """A PCA that takes its samples one block at a time, in a single pass.

    It keeps exact float64 sums in D×D memory, and can be merged and pickled. With ``sketch=L`` it
    keeps L directions in L×D memory, and the model's `error_bound` bounds the resulting error.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).normal(size=(100, 5))
    >>> accumulator = streampca.Accumulator().update(x[:60]).update(x[60:])
    >>> accumulator.n_samples
    100
    >>> np.allclose(accumulator.finish(2).components, streampca.fit(x, 2).components)
    True
    """

    def __init__(self, **options: Unpack[AccumulatorKeywords]) -> None:
        self._options = parse_options("Accumulator", options)
        incremental.require_one_pass(self._options, "A stream")
        self._schema: StreamSchema | None = None
        self._covariance: CovarianceState | None = None
        self._input_sample_count = 0
        self._observations = Observations()
        self._buffered_blocks: list[tuple[Matrix, Array | None]] = []
        self._buffered_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        """Return the state in the model format, without credentials."""
        attributes = dict(vars(self))
        options = vars(attributes.pop("_options").remove_credentials())
        schema, covariance = attributes.pop("_schema"), attributes.pop("_covariance")
        del attributes["_buffered_bytes"]
        encoded = {
            "options": {n: v for n, v in options.items() if v is not FIELDS[n].default},
            "schema": schema and pickles.encode_schema(schema),
            "covariance": covariance and pickles.encode_covariance(covariance),
            "samples_offered": attributes.pop("_input_sample_count"),
            "observations": pickles.encode_observations(attributes.pop("_observations")),
            "buffered": [
                (pickles.encode_block(block), weights)
                for block, weights in attributes.pop("_buffered_blocks")
            ],
        }
        return pickles.join_state(encoded, attributes)

    @staticmethod
    def _decode_state(state: dict[str, Any]) -> dict[str, Any]:
        encoded, attributes = pickles.split_state(state)
        if encoded is None and {"_form", "_offered", "_waiting"} <= state.keys():
            from streampca.model.migrations import migrate_accumulator_state

            encoded, attributes = migrate_accumulator_state(state)
        if encoded is None:
            return attributes
        schema, covariance = encoded["schema"], encoded["covariance"]
        blocks = [(pickles.decode_block(block), weights) for block, weights in encoded["buffered"]]
        return attributes | {
            "_options": Options(**encoded["options"]),
            "_schema": schema and pickles.decode_schema(schema),
            "_covariance": covariance and pickles.decode_covariance(covariance),
            "_input_sample_count": encoded["samples_offered"],
            "_observations": pickles.decode_observations(encoded["observations"]),
            "_buffered_blocks": blocks,
            "_buffered_bytes": sum(_measure_buffered_bytes(block) for block, _ in blocks),
        }

    @classmethod
    def from_model(cls, model: Model, **options: Any) -> Self:
        """Return an accumulator that has the samples and options of the updatable `model`."""
        covariance, pipeline, multiplier = updates.restore_update_state(model)
        accumulator = cls(**updates.get_reapplied_options(model), **options)
        accumulator._schema = StreamSchema(
            model.features, model.reading, pipeline, multiplier, model.history
        )
        accumulator._covariance = covariance
        accumulator._input_sample_count = model.history.samples_offered
        return accumulator

    @property
    def n_samples(self) -> int:
        """The number of samples that have been added."""
        buffered_count = sum(block.shape[0] for block, _ in self._buffered_blocks)
        return buffered_count + (self._covariance.sample_count.count if self._covariance else 0)

    def update(self, block: Any, sample_weight: Any = None) -> Self:
        """Add a block of samples. If the block is rejected, the accumulator is unchanged.

        Parameters
        ----------
        block : object
            One sample, a dense or sparse array, or any other input that `streampca.fit` accepts.
        sample_weight : array_like or str, optional
            A weight for each sample of `block`.

        Returns
        -------
        Accumulator
            This accumulator.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> streampca.Accumulator().update(x).update(x[0], sample_weight=2).n_samples
        101
        """
        first = block[0] if isinstance(block, list | tuple) and block else None
        if (np.isscalar(first) or first is np.ma.masked) and not isinstance(first, str):
            block = fill_masked_with_nan(block)
        shape = getattr(block, "shape", (None,) * 2)
        if len(shape) == 1:  # one sample
            is_sparse = hasattr(block, "nnz")
            block = block.reshape(1, -1) if is_sparse else fill_masked_with_nan(block)[None]
        if shape[0] == 0 and len(shape) > 1:
            return self
        weights = sample_weight
        if isinstance(weights, list | tuple | np.ndarray | int | float):
            weights = validate_weights(np.atleast_1d(fill_masked_with_nan(weights)))
            if not weights.any():
                return self
        if self._can_buffer(block, weights):
            self._buffered_blocks.append((block.copy(), weights))
            self._buffered_bytes += _measure_buffered_bytes(block)
            if self._buffered_bytes > self._get_buffer_limit():
                self._flush_buffer()
        else:
            self._flush_buffer()  # so that samples are numbered in the order of their arrival
            self._add_block(block, weights)
        return self

    def _get_buffer_limit(self) -> int:
        """Return the buffer size in bytes. It grows with the matrix, which each flush reads."""
        return max(_BUFFER_BYTES, self._covariance.matrix.nbytes if self._covariance else 0)

    def _can_buffer(self, block: Matrix, weights: Any) -> bool:
        """Return True if `block` may be buffered: adding it later cannot fail."""
        schema, covariance = self._schema, self._covariance
        is_plain = type(block) is np.ndarray or getattr(block, "format", None) == "csr"
        if not (schema and covariance and is_plain):
            return False
        values = entries.get_values(block)
        has_row_weights = isinstance(weights, np.ndarray) and weights.shape == block.shape[:1]
        return bool(
            covariance.pipeline.features.size >= schema.pipeline.features.size
            and block.shape[1:] == schema.features.shape
            and schema.reading.sample_axes == (0,)
            and not schema.reading.log_scaled
            and schema.reading.missing_value is None
            and not self._options.select
            and values.dtype.kind in "fiub"
            and values.nbytes < self._get_buffer_limit() // 2
            and (weights is None or (has_row_weights and weights.all()))
            and all(
                entries.is_dense(block) == entries.is_dense(b) for b, _ in self._buffered_blocks[:1]
            )
            and (-1e-300 if schema.pipeline.changes_values else -1e100)
            < float(values.min(initial=0))
            and float(values.max(initial=0)) < 1e100
        )

    def _flush_buffer(self) -> None:
        if not self._buffered_blocks:
            return
        blocks, weights = [block for block, _ in self._buffered_blocks], None
        if any(explicit is not None for _, explicit in self._buffered_blocks):
            weights = np.concatenate(
                [np.ones(b.shape[0]) if w is None else w for b, w in self._buffered_blocks]
            )
        if entries.is_dense(blocks[0]):
            self._add_block(np.concatenate(blocks), weights)
        else:
            import scipy.sparse

            self._add_block(scipy.sparse.vstack(blocks, format="csr"), weights)
        self._buffered_blocks, self._buffered_bytes = [], 0

    def _add_block(self, block: object, weights: object) -> None:
        schema = self._schema
        options = self._options.replace(sample_weight=weights)
        fixed_arguments = (schema.reading, schema.pipeline) if schema else ()
        features = schema.features if schema else None
        try:
            job = Job.open(block, options, *fixed_arguments, features=features, streamed=True)
        except NothingSelectedError as error:
            if error.along_features:
                raise
            return
        if job.source.in_memory:
            job.source.source_name = f"The block after {self.n_samples} samples"
        if schema:
            require_as_fitted(
                job.dataset, schema.features, schema.reading, schema.pipeline, "the stream"
            )
            schema = replace(schema, reading=schema.reading.merge_later(job.reading))
        else:
            history = create_history(job.options.replace(updatable=True), job.preprocessor)
            features, pipeline = job.dataset.features, job.preprocessor.pipeline
            schema = StreamSchema(features, job.reading, pipeline, job.multiplier, history)
        try:
            with start_session(job) as runner:
                new, _ = incremental.accumulate(runner, job.preprocessor, options.missing_policy)
        except NoSamplesError:
            new = None
        if self._schema is None:  # the plan has now shown that the labels fit the budget
            schema = replace(schema, features=schema.features.load_coordinates())
        self._merge_state(
            schema, new, runner.observations, job.preprocessor.shape[0], job.source.source_name
        )

    def _merge_state(
        self,
        schema: StreamSchema,
        new: CovarianceState | None,
        observations: Observations,
        input_sample_count: int,
        source_name: str,
    ) -> None:
        if (previous := self._covariance) and new:
            merged = incremental.merge_states(
                previous, new, self._options, schema.features, source_name
            )
            if merged is None:
                raise InputError(
                    f"{source_name} and the earlier samples lack different features, "
                    "so missing=drop-samples would drop every sample."
                )
            self._observations = self._observations.select_features(
                previous.feature_mask, merged.feature_mask
            )
            observations = observations.select_features(new.feature_mask, merged.feature_mask)
            new = merged
        outliers = observations.outliers and observations.outliers.offset_rows(
            self._input_sample_count
        )
        observations = replace(observations, outliers=outliers)
        self._observations = self._observations.merge_disjoint(observations)
        self._schema, self._covariance = schema, new or self._covariance
        self._input_sample_count += input_sample_count

    def merge(self, other: Accumulator) -> Self:
        """Add the samples of another accumulator, which keeps them too.

        Parameters
        ----------
        other : Accumulator
            An accumulator with the same features and preprocessing options.

        Returns
        -------
        Accumulator
            This accumulator.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> other = streampca.Accumulator().update(x[60:])
        >>> streampca.Accumulator().update(x[:60]).merge(other).n_samples
        100
        """
        if not isinstance(other, Accumulator):
            raise InputError(f"Only an Accumulator can be merged, not a {type(other).__name__}.")
        self._flush_buffer()
        other._flush_buffer()
        if other._schema is None:
            return self
        schema, source_name = self._schema or other._schema, "The other accumulator"
        _require_same_variables(schema, other._schema, source_name)
        multipliers = [1 if f.multiplier is None else f.multiplier for f in (schema, other._schema)]
        names = (*STEP_OPTIONS, "missing_policy", "sketch")
        if self._options.to_json(names) != other._options.to_json(names) or not (
            np.array_equal(schema.history.unselected, other._schema.history.unselected)
            and np.array_equal(multipliers[0], multipliers[1])
        ):
            raise OptionError(
                f"{source_name} prepares its samples differently. Give both the same options."
            )
        _require_same_values(schema.reading, other._schema.reading, source_name)
        if self._options.concat != "samples":
            require_same_scalars(schema.reading, other._schema.reading, "this one", source_name)
        schema = replace(schema, reading=schema.reading.merge_later(other._schema.reading))
        self._merge_state(
            schema,
            copy.deepcopy(other._covariance),
            other._observations,
            other._input_sample_count,
            source_name,
        )
        return self

    @expand_keywords
    def finish(
        self, n_components: ComponentCount = None, **options: Unpack[FinishKeywords]
    ) -> Model:
        """Return the model of the samples so far. More samples can be added afterwards.

        Parameters
        ----------
        n_components : int, float or str, optional
            A count, a target PVE below 1, "elbow" or "all". The default is the accumulator's.

        Returns
        -------
        Model

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> streampca.Accumulator().update(x).finish(2, scale=True).components.shape
        (2, 5)
        """
        if invalid_names := [name for name in options if name not in updates.FINISH_OPTIONS]:
            parse_options("Accumulator", options)
            raise OptionError(
                f"{invalid_names[0]} applies as samples arrive. Give it to Accumulator()."
            )
        requested = {} if n_components is None else {"n_components": n_components}
        explicit = parse_options("Accumulator", changes := {**requested, **options})
        parsed = self._options.replace(**{name: getattr(explicit, name) for name in changes})
        incremental.require_one_pass(parsed, "A stream")
        self._flush_buffer()
        schema, covariance = self._schema, self._covariance
        if schema is None or covariance is None:
            raise InputError("The stream has no samples. A variance needs at least 2.")
        fit_result = incremental.solve_state(
            covariance, parsed, schema.multiplier, schema.features, "The stream"
        )
        history = replace(
            schema.history,
            options=schema.history.options | parsed.to_json(updates.FINISH_OPTIONS),
            samples_offered=self._input_sample_count,
            samples_identity=None,
            unselected=schema.history.unselected if parsed.updatable else [],
        ).add_observations(self._observations, fit_result, "sample {} of the stream".format)
        state = covariance if parsed.updatable else None
        model = build_fit(
            Model, fit_result, parsed, schema.features, schema.reading, history, state
        )
        issue_warnings(describe_fit(model))
        return model

    def __repr__(self) -> str:
        features = f" of {self._schema.features.size} features" if self._schema else ""
        return f"<streampca.Accumulator: {self.n_samples} samples{features}>"
