"""Decide which axes of an array count samples."""

import math
import re
from collections.abc import Collection, Iterator, Sequence

from streampca.errors import AmbiguousError, InputError, OptionError
from streampca.options import format_suggestion, spelling
from streampca.readers.catalog import Variable, format_shape
from streampca.readers.conventions.cf import find_time_axis

_ENSEMBLE_NAME = re.compile(r"(?i)(member|realization|ens|ensemble)(_id|_member)?|number")
_SAMPLE_NAME = re.compile("time|date|year|sample|obs|member|realization|frame|run")


def _list_plausible_axes(variable: Variable) -> list[tuple[int, ...]]:
    """Return each single axis and each leading or trailing run. Likely names come first."""
    ndim, dims = len(variable.shape), variable.dims
    single_axes: list[tuple[int, ...]] = [(axis,) for axis in range(ndim)]
    leading = [tuple(range(count)) for count in range(1, ndim)]
    trailing = [tuple(range(ndim - count, ndim)) for count in range(1, ndim)]
    if dims:
        single_axes.sort(key=lambda axes: not _SAMPLE_NAME.search(dims[axes[0]].lower()))
    ordered = single_axes + leading + trailing if dims else leading + trailing + single_axes
    nontrivial = [axes for axes in ordered if math.prod(variable.shape[a] for a in axes) > 1]
    return list(dict.fromkeys(nontrivial))


def _create_ambiguity_error(
    source_name: str, variable: Variable, candidates: list[tuple[int, ...]]
) -> AmbiguousError:
    shape, dims = variable.shape, variable.dims
    names = dims if dims and len(set(dims)) == len(dims) else range(len(shape))
    lines = [f"{source_name} has shape {format_shape(shape)}. Say which axes count samples:"]
    choices: list[dict[str, object]] = []
    for axes in candidates:
        sample_count = math.prod(shape[axis] for axis in axes)
        chosen = tuple(names[axis] for axis in axes)
        option_text = spelling.format_option("sample_axes", chosen)
        lines.append(f"  {option_text}: N = {sample_count}, D = {math.prod(shape) // sample_count}")
        choices.append({"sample_axes": chosen})
    return AmbiguousError("\n".join(lines), choices)


def list_image_choices(variable: Variable) -> list[dict[str, object]]:
    """Return the `sample_axes` for a single multiband image: its pixels, or else its bands."""
    sizes = dict(zip(variable.dims or (), variable.shape, strict=False))
    band_dims = tuple(dim for dim, size in sizes.items() if size > 1 and dim not in ("y", "x"))
    if not band_dims or not {"y", "x"} <= sizes.keys():
        return []
    pixel_dims = tuple(dim for dim in sizes if dim not in band_dims)
    return [{"sample_axes": pixel_dims}, {"sample_axes": band_dims}]


def _find_ensemble_axes(variable: Variable, dropped_dims: Collection[str]) -> Iterator[int]:
    """Yield the axes that count ensemble members, which could be samples or features."""
    for axis, dim in enumerate(variable.dims or ()):
        attrs = variable.coordinates[dim].attrs if dim in variable.coordinates else {}
        is_marked = attrs.get("standard_name") == "realization" or attrs.get("axis") == "E"
        has_members = variable.shape[axis] > 1 and dim not in dropped_dims
        if has_members and (is_marked or _ENSEMBLE_NAME.fullmatch(dim)):
            yield axis


def _choose_default_axes(
    source_name: str, variable: Variable, dropped_dims: Collection[str]
) -> tuple[int, ...]:
    """Return the declared sample axes, or (0,). Raise AmbiguousError if both could be meant."""
    ndim, dims = len(variable.shape), variable.dims or ()
    if ndim < 2:
        raise InputError(
            f"{source_name} has shape {variable.shape}. PCA needs samples by features: "
            f"reshape it, or give {spelling.format_option('sample_axes', 0)} for samples of one "
            "feature."
        )
    is_transposed = ndim == 2 and variable.sample_axes == (1,)
    is_time_second = is_transposed and find_time_axis(dims, variable.coordinates) == (1,)
    if is_time_second or (ndim > 2 and not variable.sample_axes):
        raise _create_ambiguity_error(source_name, variable, _list_plausible_axes(variable))
    axes = variable.sample_axes or (0,)
    if ndim > 2 and (ensemble_axes := set(_find_ensemble_axes(variable, dropped_dims)) - set(axes)):
        candidates = [tuple(sorted({*axes, *ensemble_axes})), axes]
        raise _create_ambiguity_error(source_name, variable, candidates)
    return axes


def resolve_sample_axes(
    source_name: str,
    variable: Variable,
    requested: Sequence[int | str] | None,
    dropped_dims: Collection[str],
) -> tuple[int, ...]:
    """Return the indexes of the `requested` axes, or of the default sample axes if None.

    `select` takes one label of each axis in `dropped_dims`.
    """
    if requested is None:
        return _choose_default_axes(source_name, variable, dropped_dims)
    ndim, dims = len(variable.shape), variable.dims or ()
    for axis in requested:
        if axis not in dims if isinstance(axis, str) else not -ndim <= axis < ndim:
            hint = format_suggestion(axis, dims or map(str, range(ndim)))
            raise OptionError(f"{source_name} has no axis {axis} for sample_axes. {hint}")
    axes = sorted({dims.index(a) if isinstance(a, str) else a % ndim for a in requested})
    if len(axes) < len(requested) or len(axes) == ndim > 1:
        raise OptionError(
            f"sample_axes must name each axis of {source_name} at most once, "
            "and leave one for the features."
        )
    return tuple(axes)
