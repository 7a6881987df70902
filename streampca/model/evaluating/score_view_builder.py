"""Choose how an evaluation bins its scores, and convert the bins to `ScoreViews`."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.basics import Array
from streampca.blocks.subset import Subset
from streampca.dataset.named_vectors import as_dates
from streampca.errors import InputError
from streampca.evaluation.binning import (
    Binning,
    MapBinning,
    MeanBins,
    ScatterBinning,
    ScatterBins,
    SeriesBinning,
    list_component_pairs,
)
from streampca.evaluation.score_views import Scan, Scatter, ScoreViews, Series
from streampca.model.evaluating.coloring import build_coloring, get_color_by
from streampca.model.outputs.row_labels import broadcast_to_rows, iter_selected_rows
from streampca.model.state.fit import Fit
from streampca.preprocessing.job import Job
from streampca.readers.labels import Axes, Coordinate, dates

_INTERVAL_COUNT = 2048
_MAX_RUN_COUNT = 1 << 16  # runs of consecutive samples in one interval; more means unsorted times
_MAX_AXIS_LABEL_COUNT = 1 << 16
_TIME_NAMES = ("time", "year")


@dataclass(frozen=True, eq=False)
class _SampleTimes:
    name: str
    labels: Coordinate
    has_dates: bool

    def iterate_times(self) -> Iterator[Array]:
        for batch in self.labels.iterate_batches():
            if self.has_dates:
                yield dates.to_local_milliseconds(batch, self.labels.attrs) / dates.DAY_MILLISECONDS
            else:
                yield batch.astype(float)


def _find_sample_times(samples: Axes, selected: Subset) -> _SampleTimes | None:
    """Return each selected sample's time, if `samples` have dates or a numeric time axis."""
    for name in sorted(samples.coordinates, key=lambda name: name not in samples.names):
        labels = samples.coordinates[name]
        if samples.count_labels(labels) < 2:
            continue
        time, is_time_axis = as_dates(labels), name.lower() in _TIME_NAMES and name in samples.names
        if time or (is_time_axis and next(labels.iterate_batches()).dtype.kind in "fiu"):
            times = broadcast_to_rows(samples, time or labels, selected, name)
            return _SampleTimes(name, times, time is not None)
    return None


@dataclass(frozen=True, eq=False)
class _Timeline:
    """Equal intervals of time, and a last cell for the samples that have no time."""

    sample_times: _SampleTimes
    binning: SeriesBinning
    start_times: Array
    end_times: Array

    @classmethod
    def from_times(cls, sample_times: _SampleTimes) -> _Timeline | None:
        start, end = np.inf, -np.inf
        for times in sample_times.iterate_times():
            is_finite = np.isfinite(times)
            start = times.min(where=is_finite, initial=start)
            end = times.max(where=is_finite, initial=end)
        if not start < end:
            return None
        if sample_times.has_dates and max(-start, end) > dates.MAX_DAYS:
            return cls.from_times(replace(sample_times, has_dates=False))
        first, last = np.full(_INTERVAL_COUNT + 1, np.inf), np.full(_INTERVAL_COUNT + 1, -np.inf)
        starts, cells, row = list[int](), list[int](), 0
        for times in sample_times.iterate_times():
            scaled = np.round((times - start) / (end - start) * (_INTERVAL_COUNT - 1))
            intervals = np.where(np.isfinite(times), scaled, _INTERVAL_COUNT).astype(np.intp)
            run_starts = np.flatnonzero(np.diff(intervals, prepend=-1))
            np.fmin.at(first, intervals[run_starts], np.fmin.reduceat(times, run_starts))
            np.fmax.at(last, intervals[run_starts], np.fmax.reduceat(times, run_starts))
            if cells and intervals.size and intervals[0] == cells[-1]:
                run_starts = run_starts[1:]
            starts += (row + run_starts).tolist()
            cells += intervals[run_starts].tolist()
            row += len(times)
            if len(starts) > _MAX_RUN_COUNT:
                return None
        return cls(sample_times, SeriesBinning(np.array(starts), np.array(cells)), first, last)

    def create_series(self, bins: MeanBins) -> Series:
        assert bins.extremes is not None
        sample_times, occupied = self.sample_times, np.flatnonzero(bins.counts[:_INTERVAL_COUNT])
        return Series(
            sample_times.name,
            dict(sample_times.labels.attrs),
            sample_times.has_dates,
            start_times=self.start_times[occupied],
            end_times=self.end_times[occupied],
            counts=bins.counts[occupied],
            means=bins.compute_means()[:, occupied],
            minima=bins.extremes[0][:, occupied],
            maxima=bins.extremes[1][:, occupied],
        )


def _create_timeline(samples: Axes, selected: Subset) -> _Timeline | None:
    """Return None if the times are damaged or invalid, so that the evaluation still succeeds."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", dates.EARLY_YEAR_WARNING)
            sample_times = _find_sample_times(samples, selected)
            return _Timeline.from_times(sample_times) if sample_times else None
    except InputError, ValueError, OverflowError:
        return None


def _create_scan(samples: Axes, binning: MapBinning, bins: MeanBins) -> Scan:
    dims = [name for name, size in zip(samples.names, samples.shape, strict=True) if size > 1][-2:]
    labels = {}
    for name, step in zip(dims, binning.steps, strict=True):
        if not (coordinate := samples.coordinates.get(name)) or coordinate.dims != (name,):
            continue
        if samples.count_labels(coordinate) > _MAX_AXIS_LABEL_COUNT:
            continue
        if (values := coordinate.load()).dtype.kind in "fiu":
            starts = np.arange(0, len(values), step)
            sizes = np.diff(starts, append=len(values))
            centers = np.add.reduceat(values.astype(float), starts) / sizes
            labels[name] = centers, dict(coordinate.attrs)
    means = bins.compute_means().reshape(-1, *binning.shape)
    return Scan(tuple(dims), samples.named, labels, means, int(bins.counts.max()))


def _compute_score_std_bound(fit: Fit) -> float:
    """Return a bound on the scores' standard deviation about their mean, in their binned units."""
    projection = fit.projection
    if fit.history.options["center"] or not projection.variances[0]:
        return 1.0
    stds = projection.std * (1 if projection.factor is None else projection.factor)
    return float(np.linalg.norm(stds / np.sqrt(projection.variances[0]))) or 1.0


class ScoreViewBuilder:
    """Chooses the binnings for the selected samples, and converts their bins to views."""

    def __init__(self, job: Job, fit: Fit, selected: Subset) -> None:
        self._job, self._fit, self._selected = job, fit, selected
        sizes = [size for size in job.dataset.samples.shape if size > 1]
        self._timeline = _create_timeline(job.dataset.samples, selected)
        self.binnings: tuple[Binning[Any], ...] = ()
        if self._timeline:
            self.binnings = (self._timeline.binning,)
        elif len(sizes) > 1:
            self.binnings = (MapBinning(selected, *sizes[-2:]),)
        if not self.binnings or get_color_by(job, fit) is not None:
            self.binnings += (ScatterBinning(selected.size, _compute_score_std_bound(fit)),)

    def _create_scatters(self, points: ScatterBins, stds: Array) -> Iterator[Scatter]:
        cells = [points.get_occupied_cells(pair_index) for pair_index in range(len(points.counts))]
        rows_by_pair = [map_to_input_rows(self._selected, samples) for samples, _, _ in cells]
        coloring = build_coloring(self._job, self._fit, np.concatenate(rows_by_pair))
        start, pairs = 0, list_component_pairs(len(stds))
        for pair, rows, (_, scores, counts) in zip(pairs, rows_by_pair, cells, strict=True):
            positions = scores * stds[list(pair), None]
            if len(stds) == 1:
                positions[0] = rows
            index_range, start = slice(start, start + len(rows)), start + len(rows)
            colors = coloring and replace(coloring, values=coloring.values[index_range])
            yield Scatter(pair, positions, rows, counts, colors)

    def create_views(self, bins: dict[int, Any], stds: Array) -> ScoreViews:
        """Create the views from `bins`, whose scores are in units of `stds`."""
        series, scan, scatters = None, None, list[Scatter]()
        for binning, binned in zip(self.binnings, bins.values(), strict=True):
            if isinstance(binning, ScatterBinning):
                scatters += self._create_scatters(binned, stds)
            elif isinstance(binning, MapBinning):
                scan = _create_scan(self._job.dataset.samples, binning, binned)
            elif self._timeline:
                series = self._timeline.create_series(binned)
        return ScoreViews(series, scan, tuple(scatters))


def map_to_input_rows(selected: Subset, indices: Array) -> Array:
    """Return the input row index for each of `indices` into `selected`."""
    if selected.mask is None:
        return indices
    order, rows, start = np.argsort(indices), np.empty_like(indices), 0
    sorted_indices = indices[order]
    for batch in iter_selected_rows(selected):
        low, high = np.searchsorted(sorted_indices, [start, start + len(batch)])
        rows[order[low:high]] = batch[sorted_indices[low:high] - start]
        start += len(batch)
    return rows
