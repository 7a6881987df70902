"""The public `Model`: a fitted PCA, and its operations."""

import os
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any, Self, Unpack

from streampca.basics import Array
from streampca.errors import OptionError
from streampca.evaluation.result import Evaluation, format_notes
from streampca.model import text
from streampca.model.evaluating import evaluation
from streampca.model.job_runner import start_runner
from streampca.model.keywords import (
    EvaluateKeywords,
    ReconstructKeywords,
    ToAnnDataKeywords,
    TransformKeywords,
    UpdateKeywords,
    expand_keywords,
)
from streampca.model.new_data import compute_job_identity, open_new_data
from streampca.model.notes import issue_warnings
from streampca.model.outputs import exports, row_files, row_outputs
from streampca.model.state.fit import Fit
from streampca.model.state.result import apply_options, truncate_fit
from streampca.model.state.variables import select_variable
from streampca.model.storage import pickles, store
from streampca.model.updating import updates
from streampca.model.updating.update_options import open_update
from streampca.options import explain_unsupported_option, parse_options

OutputName = str | os.PathLike[str]


class Model(Fit, pickles.Picklable):
    """A fitted PCA with M components of D features, from `streampca.fit` or `streampca.load`.

    A model is immutable, and its arrays are read-only. It can be saved and pickled.

    Attributes
    ----------
    error_bound : float or None
        For a sketch, the most by which each true variance exceeds its `explained_variance`.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).normal(size=(100, 5))
    >>> model = streampca.fit(x, 2)
    >>> model.n_samples, model.n_features, model.n_components, model.feature_shape
    (100, 5, 2, (5,))
    >>> model.components.shape, model.mean.shape, model.std.shape
    ((2, 5), (5,), (5,))
    >>> np.allclose(model.singular_values**2 / 99, model.explained_variance)
    True
    >>> model.explained_variance_ratio.round(2)
    array([0.28, 0.23])
    >>> bool(model.kept_features.all()), model.constant_features.size, model.near_ties
    (True, 0, [])
    """

    def truncate(self, n_components: int | float | str) -> Self:
        """Return the model with only its leading components.

        Parameters
        ----------
        n_components : int, float or str
            A count, a target PVE below 1, or "elbow".

        Returns
        -------
        Model

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> streampca.fit(x, 4).truncate(2).n_components
        2
        """
        return truncate_fit(self, n_components)

    @expand_keywords
    def evaluate(self, data: object, **options: Unpack[EvaluateKeywords]) -> Evaluation:
        """Measure, in one pass, how much of the variance of `data` the components explain.

        Parameters
        ----------
        data : object
            Any input that `streampca.fit` accepts, with the model's features.

        Returns
        -------
        Evaluation
            It includes the accuracy check if `data` has the fitted samples.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> evaluation = streampca.fit(x, 2).evaluate(x)
        >>> round(evaluation.pve, 2), evaluation.within_tol
        (0.51, True)
        """
        parsed = parse_options("Model.evaluate", options)
        if parsed.overwrite and parsed.scores is None:
            raise OptionError(
                f"overwrite needs scores here. {explain_unsupported_option('overwrite')}"
            )
        model = apply_options(self, parsed)
        job = open_new_data(model, data, parsed)
        if parsed.scores is None:
            with start_runner("evaluate", job, model) as runner:
                result = evaluation.evaluate_new_data(runner, model)
        else:
            scores = row_files.open_scores_file(job, compute_job_identity("evaluate", job, model))
            with scores.acquire_lock():
                scores.require_available_path(is_rerun=False)
                with start_runner("evaluate", job, model, scores) as runner:
                    write_pass = scores.create_write_pass(runner, model)
                    result = evaluation.evaluate_new_data(runner, model, write_pass)
                scores.publish_rows()
        issue_warnings(result.notes)
        return result

    def _apply(
        self, command: str, data: object, out: OutputName | None, options: Mapping[str, object]
    ) -> Any:
        parsed = parse_options(f"Model.{command}", options)
        model = apply_options(self, parsed)
        if out is not None:
            if parsed.labelled:
                raise OptionError("labelled applies only to a returned result. Omit out.")
            path, record, _ = row_files.write_rows(model, command, data, out, parsed)
            issue_warnings(record["notes"])
            return path
        if parsed.scheduler not in (None, "threads"):
            raise OptionError(
                "scheduler is for a result that is written to a file. Give out too, or compute the "
                "returned dask array on your client."
            )
        return row_outputs.compute_rows(model, command, data, parsed)

    @expand_keywords
    def transform(
        self, data: object, out: OutputName | None = None, **options: Unpack[TransformKeywords]
    ) -> Any:
        """Project N samples onto the components.

        Parameters
        ----------
        data : object
            Any input that `streampca.fit` accepts, with the model's features.
        out : str or path, optional
            The path or URL to stream the scores to. It ends in .parquet, .csv, .h5ad, .nc, .h5,
            .zarr or .npy.

        Returns
        -------
        numpy.ndarray, dask.array.Array, Path or str
            The N×M scores: a NumPy array for data in memory, and otherwise a dask array. With
            `out`, its location.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> model = streampca.fit(x, 2)
        >>> np.allclose(model.transform(x), (x - model.mean) @ model.components.T)
        True
        """
        is_plain_call = out is None and not options
        if is_plain_call and (scores := row_outputs.transform_small_array(self, data)) is not None:
            return scores
        return self._apply("transform", data, out, options)

    @expand_keywords
    def reconstruct(
        self, data: object, out: OutputName | None = None, **options: Unpack[ReconstructKeywords]
    ) -> Any:
        """Approximate `data` by its projection onto the components, in its own units.

        Parameters
        ----------
        data : object
            Any input that `streampca.fit` accepts, with the model's features.
        out : str or path, optional
            The path or URL to stream the result to. It ends in .nc, .h5, .zarr or .npy.

        Returns
        -------
        numpy.ndarray, dask.array.Array, Path or str
            One reconstruction for each sample, returned as by `transform`.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> np.allclose(streampca.fit(x, 5).reconstruct(x), x)
        True
        """
        return self._apply("reconstruct", data, out, options)

    def inverse_transform(self, scores: object) -> Any:
        """Map `scores` back to features, in their own shape and units.

        Parameters
        ----------
        scores : array_like or dask.array.Array
            Scores whose last axis has length M.

        Returns
        -------
        numpy.ndarray or dask.array.Array
            An excluded feature is NaN.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> model = streampca.fit(x, 2)
        >>> np.allclose(model.inverse_transform([0, 0]), model.mean)
        True
        """
        return row_outputs.invert_scores(self, scores)

    @expand_keywords
    def update(self, data: object, **options: Unpack[UpdateKeywords]) -> Self:
        """Return a new model that also covers `data`. This model must be `updatable`.

        Parameters
        ----------
        data : object
            Any input that `streampca.fit` accepts, with the model's features. A file that the
            model has counted already is skipped.

        Returns
        -------
        Model

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> streampca.fit(x[:60], 2, updatable=True).update(x[60:]).n_samples
        100
        """
        parsed = parse_options("Model.update", options)
        with start_runner("update", open_update(self, data, parsed), self) as runner:
            model, _, notes = updates.update_model(runner, self)
        issue_warnings(notes)
        return model

    def save(
        self,
        path: OutputName,
        *,
        overwrite: bool = False,
        storage_options: Mapping[str, object] | None = None,
    ) -> Path | str:
        """Write the model as a Zarr store, which `streampca.load` and xarray open.

        Parameters
        ----------
        path : str or path
            The path or URL of the store.
        overwrite : bool, default False
            Replace an earlier output at `path`.
        storage_options : mapping, optional
            Settings for fsspec, if `path` is a URL.

        Returns
        -------
        Path or str
            The location of the store.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> path = streampca.fit(x, 2).save("model.zarr", overwrite=True)
        >>> streampca.load(path).n_components
        2
        """
        parsed = parse_options("open", {"storage_options": storage_options})
        return store.save_model(self, path, parsed.storage_options, overwrite=overwrite)

    def to_xarray(self, variable: str | None = None) -> Any:
        """Return the components, and their regression and correlation maps.

        Parameters
        ----------
        variable : str, optional
            In a model of several variables, the one whose maps are returned on its own grid.

        Returns
        -------
        xarray.Dataset
            The maps, mean and std have the features' shape, with NaN for excluded features. Each
            variance has a `sampling_error`, by the rule of North et al. (1982).

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> streampca.fit(x, 2).to_xarray().correlation.shape
        (2, 5)
        """
        return exports.to_xarray(self if variable is None else select_variable(self, variable))

    def report(
        self,
        path: OutputName,
        evaluation: Evaluation | None = None,
        *,
        overwrite: bool = False,
        storage_options: Mapping[str, object] | None = None,
    ) -> Path | str:
        """Write the report as one HTML file.

        Parameters
        ----------
        path : str or path
            The path or URL of the file.
        evaluation : Evaluation, optional
            A result of this model's `evaluate`, whose measurements and scores are also shown.
        overwrite : bool, default False
            Replace an earlier output at `path`.
        storage_options : mapping, optional
            Settings for fsspec, if `path` is a URL.

        Returns
        -------
        Path or str
            The location of the file.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> streampca.fit(x, 2).report("report.html", overwrite=True).name
        'report.html'
        """
        from streampca.report.file import write_report

        parsed = parse_options("open", {"storage_options": storage_options})
        return write_report(self, path, evaluation, parsed.storage_options, overwrite=overwrite)

    @expand_keywords
    def to_anndata(self, adata: object, **options: Unpack[ToAnnDataKeywords]) -> None:
        """Project `adata`, and store the result in it as `scanpy.tl.pca` does.

        Parameters
        ----------
        adata : anndata.AnnData
            It receives ``obsm["X_pca"]``, ``varm["PCs"]`` and ``uns["pca"]``.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> import anndata
        >>> adata = anndata.AnnData(x)
        >>> streampca.fit(adata, 2).to_anndata(adata)
        >>> adata.obsm["X_pca"].shape
        (100, 2)
        """
        parsed = parse_options("Model.transform", options)
        exports.to_anndata(apply_options(self, parsed), adata, parsed)

    def to_affine(self) -> tuple[Array, Array]:
        """Return the affine map from samples to scores.

        A model with nonlinear preprocessing, such as `log1p`, raises `OptionError`.

        Returns
        -------
        matrix : numpy.ndarray of shape (D, M)
            The linear part of ``x @ matrix + offset``.
        offset : numpy.ndarray of shape (M,)
            The constant part.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> model = streampca.fit(x, 2, scale=True)
        >>> matrix, offset = model.to_affine()
        >>> np.allclose(x @ matrix + offset, model.transform(x))
        True
        """
        return exports.to_affine(self)

    def summary(self) -> dict[str, Any]:
        """Return the model's entries of a run's summary.json.

        Returns
        -------
        dict
            Sizes, variances, notes, inputs and options, as JSON values.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> streampca.fit(x, 2).summary()["n_samples"]
        100
        """
        return text.build_summary(self)

    def __getstate__(self) -> dict[str, Any]:
        return pickles.encode_model(self)

    _decode_state = staticmethod(pickles.decode_model)

    def __repr__(self) -> str:
        return "\n".join(text.format_model(self.summary()))

    def _repr_html_(self) -> str:
        summary = self.summary()
        notes = "".join(f"<p>{escape(note)}</p>" for note in format_notes(summary["notes"]))
        rows = text.format_html_table(text.build_component_rows(summary), header=True)
        headline, method = text.format_headline(summary), escape(text.format_method(summary))
        return f"<p><b>{headline}</b><br>{method}</p>{rows}{notes}"
