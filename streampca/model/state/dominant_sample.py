"""Decide whether one sample has most of a fit's variance."""

import re
from collections.abc import Callable
from typing import TypedDict

from streampca.blocks.moments import Mean
from streampca.blocks.outliers import OutlierSearch
from streampca.dataset.dataset import Dataset
from streampca.solvers.result import FitResult

_MIN_FRACTION = 0.5
_FALSE_POSITIVE_RATE = 1e-3


class DominantSample(TypedDict):
    name: str
    squares: float
    """The reduction in the total sum of squares if the sample is removed."""
    fraction: float


def describe_sample(dataset: Dataset, row: int) -> str:
    """Return the label, index and input of the sample in a stored `row`."""
    locator, coordinate = dataset.create_value_locator(), dataset.samples.get_item_coordinate()
    label = coordinate.format_label(row) if coordinate else None
    source_name, location = (locator.drop_coordinates() if label else locator).locate(row, None)
    description = f"{location} of {re.sub('^The ', 'the ', source_name)}"
    return f"{label} ({description})" if label else description


def _compute_threshold(sample_count: int) -> float:
    """Return the fraction of the variance above which one sample is reported.

    In one normal feature, a given sample's fraction exceeds f with a probability below
    (1 − f)^((N − 2)/2). That sets a threshold above one half for fewer than 32 samples.
    """
    chance_threshold = 1 - float((_FALSE_POSITIVE_RATE / sample_count) ** (2 / (sample_count - 2)))
    return max(_MIN_FRACTION, chance_threshold)


def _find_largest_sample(
    fit_result: FitResult, search: OutlierSearch | None
) -> tuple[int, float] | None:
    """Return the stored row of the sample that is farthest from the center, and its squares."""
    moments, standardizer = fit_result.moments, fit_result.standardizer
    if fit_result.largest_sample:
        row, weight, squares = fit_result.largest_sample
    elif search and search.candidates and search.moments.squares.shape == moments.squares.shape:
        center = moments.mean if standardizer.center else Mean.zeros(len(moments.squares))
        factor = standardizer.compute_factor(moments, fit_result.sample_count)
        squares, row, weight = max(
            (each.compute_squares(center, factor), each.row, each.weight)
            for each in search.candidates
        )
    else:
        return None
    if standardizer.center and weight < moments.weight:  # the sample has moved the mean too
        squares *= moments.weight / (moments.weight - weight)
    return row, squares


def find_dominant_sample(
    fit_result: FitResult,
    search: OutlierSearch | None,
    describe_row: Callable[[int], str],
    previous: DominantSample | None = None,
) -> DominantSample | None:
    """Return the dominant sample among those of `search` and the `previous` one of an update."""
    total = float(
        fit_result.standardizer.compute_diagonal(fit_result.moments, fit_result.sample_count).sum()
    )
    if fit_result.sample_count.count <= 2 or not total > 0:
        return None
    threshold = total * _compute_threshold(fit_result.sample_count.count)
    if (largest := _find_largest_sample(fit_result, search)) and largest[1] > threshold:
        name, squares = describe_row(largest[0]), largest[1]
    elif previous and previous["squares"] > threshold:
        name, squares = previous["name"], previous["squares"]
    else:
        return None
    return {"name": name, "squares": squares, "fraction": min(1.0, squares / total)}
