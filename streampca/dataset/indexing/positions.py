"""Resolve the indices in `select_samples` and `select_features`, and refuse ambiguous ones."""

import numpy as np

from streampca.basics import Array
from streampca.dataset.indexing.matching import match_selector
from streampca.dataset.indexing.selectors import Range
from streampca.dataset.named_vectors import as_dates
from streampca.errors import AmbiguousError, OptionError
from streampca.options import spelling
from streampca.readers.conventions.cf import find_time_axis
from streampca.readers.labels import MAX_LISTED_NAMES, Axes, Coordinate, format_names

_YEARS = range(1000, 3000)
_MAX_YEARS_OUTSIDE_RECORD = 100


def _is_in_bounds(indices: slice | Array, size: int) -> bool:
    if isinstance(indices, slice) or not indices.size:
        return True
    return bool(-size <= indices.min() and indices.max() < size)


def mask_indices(option: str, indices: slice | Array, size: int) -> Array:
    """Return a mask of `size` items that is True at `indices`."""
    if not _is_in_bounds(indices, size):
        raise OptionError(f"{option} has indices outside 0 to {size - 1}.")
    mask = np.zeros(size, bool)
    if not isinstance(indices, slice) or indices.step != 0:
        mask[indices] = True
    if not isinstance(indices, slice) and mask.sum() < indices.size:
        raise OptionError(f"{option} repeats an index. Give each once, or a mask of {size} values.")
    return mask


def _list_feature_names(features: Axes, mask: Array) -> str:
    indices = np.flatnonzero(mask).tolist()
    names = list(map(features.get_item_name, indices[:MAX_LISTED_NAMES]))
    return format_names(names, len(indices)) or "no feature"


def mask_stored_columns(
    option: str, indices: slice | Array, features: Axes, is_feature: Array, source_name: str
) -> Array:
    """Return a mask of `features`, for `indices` that count all the columns in `is_feature`.

    If they include a column that is not a feature, they may instead count only the features. Both
    interpretations must then agree.
    """
    stored_mask = mask_indices(option, indices, len(is_feature))
    mask: Array = stored_mask[is_feature]
    if not stored_mask[~is_feature].any():
        return mask
    alternative = "out of range"
    if _is_in_bounds(indices, features.size):
        if np.array_equal(other_mask := mask_indices(option, indices, features.size), mask):
            return mask
        alternative = _list_feature_names(features, other_mask)
    raise AmbiguousError(
        f"{option} includes position {np.argmax(stored_mask & ~is_feature)} of {source_name}, "
        "which is not read as a feature. Say which is meant, with labels or a mask:\n"
        f"  counting all {len(is_feature)} stored columns: {_list_feature_names(features, mask)}\n"
        f"  counting only the {features.size} features: {alternative}"
    )


def _mask_years(time: Coordinate, axes: Axes, first: int, last: int) -> Array:
    """Return a mask of the items from the start of the year `first` to the end of `last`."""
    selector = Range(str(first), str(last) if as_dates(time) else f"{last}.999", None, "")
    masks = match_selector(selector, "", time, axes).masks
    return axes.broadcast(time.dims, axes.reshape_batches(time, masks))


def reject_year_range(option: str, index_range: slice, axes: Axes, source_name: str) -> None:
    """Refuse an `index_range` without a step, such as 2001:2006, that could be years of `axes`."""
    start, stop = index_range.start, index_range.stop
    ends = [end for end in (start, stop) if end is not None]
    if index_range.step is not None or not ends or not all(end in _YEARS for end in ends):
        return
    axis = find_time_axis(axes.names, axes.coordinates)
    names = [axes.names[axis[0]]] if axis else [n for n in axes.names if n.lower() == "year"]
    time = axes.coordinates.get(names[0]) if names else None
    if time is None or next(time.iterate_batches()).dtype.kind not in "fiuM":
        return
    periods = [
        (start or _YEARS.start, stop or _YEARS.stop),
        (max(ends) - _MAX_YEARS_OUTSIDE_RECORD, 9999),
        (1, min(ends) + _MAX_YEARS_OUTSIDE_RECORD),
    ]
    try:
        masks = [_mask_years(time, axes, *period) for period in periods]
    except ValueError, OverflowError:  # its units cannot be decoded
        return
    if not all(mask.any() for mask in masks):
        return
    indices, text = np.flatnonzero(masks[0]), f"{start or ''}:{stop or ''}"
    by_years = f"a mask for {option}"
    if indices[-1] - indices[0] < len(indices):
        by_years = spelling.format_option(option, f"{indices[0]}:{indices[-1] + 1}:1")
    raise AmbiguousError(
        f"{option} {text} could mean years or positions in {source_name}. Say which:\n"
        f"  {by_years}: the {len(indices)} in those years\n"
        f"  {spelling.format_option(option, text + ':1')}: "
        f"the {len(range(axes.size)[index_range])} at those positions"
    )
