"""Open what earlier releases wrote. This module is imported only when such data is opened.

1. Pickles that name internal classes: those of 0.1.0 and 0.2.0.
2. Stores of model formats 1 and 2.
3. Format 1's manifest entries, which have a partial `signature` instead of a `digest`.

Two kinds of old data cannot be converted on load, and are handled where they are used: the flags
of `Reading` that make a released model read new data as its release did, and the output records
of 0.1.0 in `writers.additions`.
"""

import os
import sys
import zlib
from collections.abc import Collection, Mapping
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streampca.basics import Array, BufferPool
from streampca.blocks.entries import is_dense
from streampca.blocks.moments import SampleCount
from streampca.blocks.observations import Observations
from streampca.covariance import incremental
from streampca.dataset.fingerprint import Fingerprint
from streampca.dataset.input_array import InputArray
from streampca.errors import InputError
from streampca.evaluation.result import Evaluation
from streampca.evaluation.score_views import ScoreViews
from streampca.execution.runner import Runner
from streampca.execution.session import start_session
from streampca.model.state.fit import Fit
from streampca.model.storage import pickles, store
from streampca.model.updating.input_manifest import (
    Entry,
    InputManifest,
    build_row_mask,
    compute_digests,
    get_content_key,
)
from streampca.preprocessing.job import Job
from streampca.preprocessing.pipeline import Pipeline, Preprocessor
from streampca.readers.filesystems.base import Location
from streampca.readers.labels.batches import as_labels
from streampca.readers.source import Source
from streampca.writers.base import Record

if TYPE_CHECKING:
    from streampca.readers.formats.zarr import ZarrContainer

_RELEASED_NAMES = {
    "blocks.cleaning": "Recipe",
    "blocks.design": "Terms",
    "blocks.moments": "Mean Moments SampleCount Tally",
    "blocks.projection": "Projection",
    "blocks.subset": "Subset",
    "engine.accumulation": "Accumulated",
    "engine.gathering": "Gathered",
    "labels": "Axes Coordinate",
    "labels.spans": "as_labels",
    "model.colouring": "Colouring",
    "model.evaluation": "Evaluation",
    "model.fit": "History",
    "model.score_views": "Scan Scatter ScoreViews Series",
    "preprocess.pipeline": "Recipe",
    "preprocess.projection": "Projection",
    "preprocess.steps.clip": "Clip",
    "preprocess.steps.effects": "Effects",
    "preprocess.steps.fill": "Fill",
    "preprocess.steps.l2": "NormalizeL2",
    "preprocess.steps.logarithm": "Log1p",
    "preprocess.steps.poisson": "Poisson",
    "preprocess.steps.total": "NormalizeTotal",
    "storage.dataset": "Reading",
    "storage.reading": "Reading",
}
"""The internal names in released pickles, by module. One that no longer exists gets a placeholder.

One that still exists is used as a placeholder too: only `vars` of its instances is read.
"""
_STEP_OPTIONS = {
    "NormalizeTotal": "normalize_total",
    "NormalizeL2": "normalize_l2",
    "Log1p": "log1p",
}
_STEP_ARRAYS = {
    "Clip": {"clip_centre": "centre", "clip_low": "low", "clip_high": "high"},
    "Effects": {
        "effect_origin": "origin", "effect_heavy": "heavy", "group_means": "means",
        "slopes": "slopes",
    },
    "Fill": {"fill": "means"},
    "Poisson": {"feature_totals": "feature_totals"},
}  # fmt: skip
"""For each released step, the array names of the model format, and the fields that held them."""
_MODEL_FIELDS = (
    "projection", "features", "reading", "variance_sum", "following", "multiplier", "history",
    "error_bound",
)  # fmt: skip
_ACCUMULATOR_FIELDS = ("_options", "_given", "_form", "_offered", "_waiting", "_waiting_bytes")
_RENAMED_FIELDS = {"tally": "sample_count", "gathered": "accumulated", "_gathered": "_accumulated"}
"""The fields of 0.1.0 that 0.2.0 renamed."""
_UNIFORM_FLOOR = 1e-12  # of the first variance, to which all rounding in 0.1.0 was relative
_WINDOW_SIZE = 1 << 16
_MOMENT_TOLERANCE = 1e-7  # far above the rounding error of float64 sums in any order


class _ReleasedScoreViews:
    """Becomes an empty `ScoreViews`, so a released evaluation keeps only its measurements."""

    def __setstate__(self, state: object) -> None:
        self.__class__ = ScoreViews  # type: ignore[assignment]


def create_placeholder(module_name: str, name: str) -> type:
    """Return the class that takes the pickled state of the released class `name`."""
    special_cases: dict[str, type] = {"Evaluation": Evaluation, "ScoreViews": _ReleasedScoreViews}
    return special_cases.get(name) or type(name, (), {"__module__": module_name})


class _PlaceholderLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        for name in _RELEASED_NAMES.get(module.__name__.removeprefix("streampca."), "").split():
            vars(module).setdefault(name, create_placeholder(module.__name__, name))


def find_released_module(name: str) -> ModuleSpec | None:
    """Return the spec of a module of placeholders, if released pickles import the module `name`."""
    if not any(f"streampca.{each}.".startswith(f"{name}.") for each in _RELEASED_NAMES):
        return None
    return ModuleSpec(name, _PlaceholderLoader(), is_package=True)


for _name in _RELEASED_NAMES:
    if _module := sys.modules.get(f"streampca.{_name}"):
        _PlaceholderLoader().exec_module(_module)


def _unwrap_placeholders(value: Any) -> Any:
    """Return `value` with each instance of a streampca class replaced by a dict of its fields."""
    cls = type(value)
    if isinstance(value, tuple | list):
        return (list if cls is list else tuple)(map(_unwrap_placeholders, value))
    if cls is dict:
        return {key: _unwrap_placeholders(item) for key, item in value.items()}
    if not cls.__module__.startswith("streampca."):
        return value
    fields = {_RENAMED_FIELDS.get(n, n): _unwrap_placeholders(v) for n, v in vars(value).items()}
    return fields | ({"step": cls.__name__} if ".steps." in cls.__module__ else {})


def _convert_axes(axes: Mapping[str, Any], arrays: dict[str, Array]) -> dict[str, Any]:
    """Return the metadata of released `axes`, and add their labels to `arrays`."""
    labels = {}
    for name, coordinate in axes["coordinates"].items():
        arrays[array_name := f"labels_{len(arrays)}"] = coordinate["load"].args[0]
        labels[array_name] = {
            "name": name,
            "dims": coordinate["dims"],
            "attrs": coordinate["attrs"],
        }
    return {**axes, "labels": labels}


def _convert_pipeline(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata of a released `Recipe`, with its arrays under the key `arrays`."""
    mask = recipe["features"]["mask"]
    arrays = {"kept_features": np.ones(recipe["features"]["total"], bool) if mask is None else mask}
    metadata = {_STEP_OPTIONS[step["step"]]: step["setting"] for step in recipe.get("steps", ())}
    for step in recipe.get("fitted_steps", ()):
        arrays |= {name: step[field] for name, field in _STEP_ARRAYS[step["step"]].items()}
        if step["step"] == "Clip":
            metadata["most_clipped"] = step["most_clipped"]
        elif step["step"] == "Effects":
            metadata["effects"] = step["terms"] | {"covariate_means": step["covariate_means"]}
    if "steps" not in recipe:  # In 0.1.0, its fields had the names of the model format.
        metadata = {name: recipe[name] for name in ("normalize_total", "log1p")}
        arrays |= {n: recipe[n] for n in ("fill", *_STEP_ARRAYS["Clip"]) if recipe[n] is not None}
    return metadata | {
        "allows_float32": recipe.get("allows_float32", False),
        "had_gaps": "fill" in arrays,
        "arrays": arrays,
    }


def _convert_moments(moments: Mapping[str, Any]) -> Array:
    return np.stack([moments["mean"]["origin"], moments["mean"]["offset"], moments["squares"]], 1)


def _convert_covariance(accumulated: Mapping[str, Any]) -> dict[str, Any]:
    state, moments = _convert_pipeline(accumulated["recipe"]), accumulated["moments"]
    state["arrays"] |= {"scatter": accumulated["matrix"].T, "moments": _convert_moments(moments)}
    return state | {
        "tally": accumulated["sample_count"],
        "moments_weight": moments["weight"],
        "error_bound": accumulated["bound"],
    }


def _compute_uniform_floors(variances: Array) -> Array:
    return np.full(len(variances), _UNIFORM_FLOOR * variances.max(initial=0))


def _convert_model(model: Mapping[str, Any]) -> dict[str, Any]:
    projection, accumulated = model["projection"], model["accumulated"]
    metadata = _convert_covariance(accumulated) if accumulated else {"arrays": {}}
    arrays = metadata.pop("arrays")
    metadata |= _convert_pipeline(projection["recipe"])
    vectors = {name: projection[name] for name in ("components", "std", "factor", "fill")} | {
        "explained_variance": projection["variances"],
        "mean": projection["mean"]["origin"],
        "mean_remainder": projection["mean"]["offset"],
        "multiplier": model["multiplier"],
        "analysed_std": model.get("analysed_std"),
    }
    arrays |= metadata.pop("arrays") | {n: v for n, v in vectors.items() if v is not None}
    unchanged_names = ("reading", "history", "variance_sum", "following", "error_bound")
    metadata |= {name: model[name] for name in unchanged_names} | {
        "features": _convert_axes(model["features"], arrays),
        "tally": model["sample_count"],
        "scree": model.get("scree", ()),
        "floors": projection.get("floors", _compute_uniform_floors(projection["variances"])),
        "whiten": projection["whiten"],
        "missing": projection["missing"],
    }
    return {"model": metadata, "arrays": arrays}


def _convert_accumulator(accumulator: Mapping[str, Any]) -> dict[str, Any]:
    schema, accumulated = None, accumulator["_accumulated"]
    if form := accumulator["_form"]:
        schema = _convert_pipeline(form["recipe"])
        schema |= {name: form[name] for name in ("reading", "history", "multiplier")}
        schema["features"] = _convert_axes(form["features"], schema["arrays"])
    return {
        "options": accumulator["_options"],
        "schema": schema,
        "covariance": accumulated and _convert_covariance(accumulated),
        "samples_offered": accumulator["_offered"],
        "observations": pickles.encode_observations(Observations()),
        "buffered": accumulator["_waiting"],
    }


def _split_fields(state: Mapping[str, Any], field_names: Collection[str]) -> tuple[Record, Record]:
    """Return the `field_names` of `state` as 0.2.0 names them, and the user's attributes."""
    fields = {
        _RENAMED_FIELDS.get(name, name): _unwrap_placeholders(value)
        for name, value in state.items()
        if name in field_names
    }
    return fields, {name: value for name, value in state.items() if name not in field_names}


def migrate_model_state(state: Mapping[str, Any]) -> tuple[Record, Record]:
    """Return the fields of a released model in model format 3, and its other attributes."""
    if hasattr(state["projection"], "floors"):  # since 0.2.0
        release_fields = ["sample_count", "accumulated", "analysed_std", "scree"]
    else:
        release_fields = ["tally", "gathered"]
    fields, attributes = _split_fields(state, [*_MODEL_FIELDS, *release_fields])
    return _convert_model(fields), attributes


def migrate_accumulator_state(state: Mapping[str, Any]) -> tuple[Record, Record]:
    """Return the fields of a released accumulator in model format 3, and its other attributes."""
    covariance_field = "_accumulated" if "_accumulated" in state else "_gathered"
    fields, attributes = _split_fields(state, [*_ACCUMULATOR_FIELDS, covariance_field])
    return _convert_accumulator(fields), attributes


def migrate_estimator_state(state: dict[str, Any]) -> dict[str, Any]:
    """Add `_stream_components`, which a `PCA` of 0.1.0 took from `n_components`."""
    return {"_stream_components": state["n_components"], **state}


def migrate_stored_metadata(
    metadata: Record,
    format_version: int,
    arrays: Mapping[str, Array],
    container: ZarrContainer,
    location: Location,
) -> None:
    """Update the `metadata` of a store in format 1 or 2 to format 3, in place."""
    metadata.setdefault("allows_float32", False)
    metadata.setdefault("scree", ())
    metadata.setdefault("floors", _compute_uniform_floors(arrays["explained_variance"]))
    if format_version > 1:
        return
    for name in metadata["features"]["labels"]:
        if not container.nodes[name].is_numeric:  # Its checksum is of fixed-width text.
            batches = list(container.read_batches(name))
            store.require_checksum(metadata, name, store.compute_label_checksum(batches))
            metadata["checksums"][name] = store.compute_label_checksum(map(as_labels, batches))
    # Format 1 records no modification times, so `Format1Manifest` uses the model's.
    filesystem, path, _ = location
    (version,) = filesystem.get_versions([filesystem.join(path, ".zattrs")])
    for entry in metadata["history"]["files"]:
        if version and "signature" in entry:
            entry["saved_ns"] = version.modified_ns


class _Signature(NamedTuple):
    checksum: str | None
    """The CRC-32 of the three windows, or None if each window is constant."""
    is_distinctive: bool
    """Whether most rows in the windows differ, so that other data is unlikely to match."""


def _compute_signature(source: Source) -> _Signature:
    """Return the signature of three windows of `source`, at its start, middle and end."""
    row_count, column_count = source.shape
    width = min(column_count, _WINDOW_SIZE)
    height, left = min(row_count, _WINDOW_SIZE // width), (column_count - width) // 2
    checksum, is_varying = zlib.crc32(repr(source.shape).encode()), False
    row_checksums: dict[int, int] = {}
    with BufferPool() as buffer_pool:
        for top in sorted({0, (row_count - height) // 2, row_count - height}):
            block = source.read(slice(top, top + height), slice(left, left + width), buffer_pool)
            values = np.nan_to_num(block if is_dense(block) else block.toarray())
            values = values.astype(float, order="C")
            is_varying |= bool(values.min() < values.max())
            checksum = zlib.crc32(values.data, checksum)
            row_checksums.update(enumerate(map(zlib.crc32, values), top))
    has_distinct_rows = len(set(row_checksums.values())) > max(1, len(row_checksums) // 2)
    is_distinctive = has_distinct_rows or (height, width) == source.shape
    return _Signature(f"{checksum:08x}" if is_varying else None, is_distinctive)


def _has_signature(counted: Entry, source: Source) -> bool:
    has_same_rows: bool = counted["rows"] == source.shape[0]
    return has_same_rows and counted["signature"] == _compute_signature(source).checksum


class Format1Manifest(InputManifest):
    """A manifest that replaces each signature with a digest once its file has been read.

    A signature can miss an edit, so a match needs further evidence: see docs/model-format.md.
    """

    def __init__(self, fit: Fit, pipeline: Pipeline, runner: Runner) -> None:
        super().__init__(fit.history.files, runner)
        self._fit, self._pipeline = fit, pipeline
        self._has_signature_match = False
        self._newer_files: list[str] = []
        """The files that match a signature, but may have been modified after the model."""

    def add_inputs(self) -> list[Entry]:
        duplicates = super().add_inputs()
        if self._has_signature_match and not self._verify_moments() and self._newer_files:
            raise InputError(
                f"Cannot tell whether {self._newer_files[0]} has changed since it was counted: it "
                "may be newer than the model, and format 1 records only a few of its values. Give "
                "all the counted files in one update, so that the model's sums can be checked. "
                "If that is not possible or not enough, leave it out or fit again."
            )
        return duplicates

    def _migrate_entry(self, counted: Entry, entry: Entry, input_array: InputArray) -> None:
        """Replace the signature of `counted` with the digest of `entry`, which matches it."""
        self._has_signature_match = True
        saved_ns = counted.pop("saved_ns", 0)
        if not all(0 < snapshot.modified_ns <= saved_ns for snapshot in Fingerprint(input_array)):
            self._newer_files.append(entry["file"])
        del counted["signature"]
        counted |= {"digest": entry["digest"], "constant": entry["constant"]}
        self._by_content[get_content_key(counted)] = counted

    def _is_unchanged(self, counted: Entry, entry: Entry, input_array: InputArray) -> bool:
        if "signature" in counted:
            if not _has_signature(counted, input_array.source):
                return False
            self._migrate_entry(counted, entry, input_array)
        return super()._is_unchanged(counted, entry, input_array)

    def _find_copied(self, entry: Entry, input_array: InputArray) -> Entry | None:
        if counted := super()._find_copied(entry, input_array):
            return counted
        candidates = [e for e in self.entries if "signature" in e and e["rows"] == entry["rows"]]
        if not candidates:
            return None
        signature, missing = _compute_signature(input_array.source), []
        for counted in [each for each in candidates if each["signature"] == signature.checksum]:
            if not self._migrate_from_disk(counted, input_array):
                missing.append(counted)
            elif get_content_key(counted) == get_content_key(entry):
                return counted
        if not missing:
            return None
        # A counted file with this signature no longer exists, so it was probably moved here.
        if signature.checksum is None or not signature.is_distinctive:
            raise InputError(
                f"Cannot tell whether {entry['file']} is new, or is {missing[0]['path']} under "
                "another name: a model of format 1 records only a few of that file's values, and "
                "they agree. Restore that file and give both to update, or fit again."
            )
        self._migrate_entry(missing[0], entry, input_array)
        return missing[0]

    def _migrate_from_disk(self, counted: Entry, input_array: InputArray) -> bool:
        """Migrate `counted` from its own path. Return False if that is missing or has changed."""
        if not os.path.exists(path := counted["path"]):
            return False
        job = self._runner.job
        # The update's weights and selections apply only to its own inputs.
        options = job.options.replace(
            dataset=None if os.path.isdir(path) else counted["dataset"],  # Zarr paths include it
            sample_axes=input_array.sample_axes,
            select=None,
            select_samples=None,
            sample_weight=None,
        )
        try:
            original = Job.open(path, options)
        except InputError:
            return False
        if not _has_signature(counted, original.dataset.source):
            return False
        entries = original.dataset.describe_inputs()
        with start_session(original) as runner:
            runner.resources = self._runner.resources
            compute_digests(runner, job.preprocessor, entries)
        self._migrate_entry(counted, entries[0], original.dataset.selected_inputs[0])
        return True

    def _verify_moments(self) -> bool:
        """Raise unless the counted inputs have the model's means and variances.

        Return False if they cannot be compared: some inputs are missing, or there are weights.
        """
        fit, job, expected = self._fit, self._runner.job, self._fit.accumulated
        assert expected is not None
        mask = build_row_mask(self._distinct_duplicates, job.dataset.shape[0])
        samples = job.preprocessor.samples.select(job.preprocessor.samples.selected.take(mask))
        count, preprocessor = expected.sample_count, Preprocessor(self._pipeline, samples)
        is_weighted = samples.weights is not None or count != SampleCount.from_weights(
            count.count, None
        )
        if is_weighted or preprocessor.shape[0] != fit.history.samples_offered:
            return False
        actual, _ = incremental.accumulate(self._runner, preprocessor, fit.projection.missing)
        if actual.sample_count != count or (actual.feature_mask != expected.feature_mask).any():
            return False  # missing values dropped other rows or columns than they did per file
        std = np.sqrt(expected.moments.squares / count.weight)
        mean_size = np.abs(expected.moments.mean.origin)
        tolerance = _MOMENT_TOLERANCE * (std + _MOMENT_TOLERANCE * mean_size)
        mean_error = actual.moments.mean.subtract(expected.moments.mean)
        std_error = np.sqrt(actual.moments.squares / count.weight) - std
        if (np.abs(mean_error) > tolerance).any() or (np.abs(std_error) > tolerance).any():
            raise InputError(
                f"{job.source.source_name} has changed since it was counted: its means or variances"
                " are not the model's. Give new samples a name of their own, or fit again."
            )
        return True
