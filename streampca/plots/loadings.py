"""Draw components as maps, images, spectra or bar charts, depending on the feature shape."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes as PlotAxes

from streampca.basics import Array, ceil_div
from streampca.model.state import patterns
from streampca.model.state.fit import Fit
from streampca.plots.canvas import (
    BLUE,
    GRAY,
    ORANGE,
    Plot,
    add_axes,
    create_single_axes,
    sanitize_label,
    set_axis_labels,
    set_title,
)
from streampca.plots.color_scales import CaptionedFigure, ColorScale
from streampca.plots.images import AxisCoordinate, ImagePlane, downsample, find_monotonic_coordinate
from streampca.readers.labels import Axes

_FIGURE_WIDTH = 9.6
_MAX_RGB_PIXELS = 256  # RGB images compress poorly
_MAX_LINE_POINTS = 1500
_BAR_COUNT = 10
_MAX_NAME_LENGTH = 15
_FRAMELESS_MARGIN = 0.1  # in inches, around an image without axis labels


class _Style(ABC):
    """The plot type for a model's components. The margins `left` and `bottom` are in inches."""

    aspect_ratio = 0.65
    left, bottom = 0.72, 0.48
    caption_note = ""

    @abstractmethod
    def draw(self, axes: PlotAxes, loadings: Array) -> tuple[str, ColorScale | None]:
        """Draw `loadings`. Return a suffix for the title, and the color scale if there is one."""


def _abbreviate_names(names: list[str]) -> list[str]:
    """Truncate `names`. If that makes any two equal, drop the common prefix first."""
    truncated = [sanitize_label(name, _MAX_NAME_LENGTH) for name in names]
    prefix_length = len(os.path.commonprefix(names))  # noqa: RUF071, since these are not paths
    if len(set(truncated)) == len(set(names)) or not prefix_length:
        return truncated
    return [sanitize_label(f"…{name[prefix_length:]}", _MAX_NAME_LENGTH) for name in names]


class _BarStyle(_Style):
    aspect_ratio, left, bottom = 0.85, 1.4, 0.3
    caption_note = "largest magnitudes"

    def __init__(self, names: Array | None) -> None:
        self._names = names

    def draw(self, axes: PlotAxes, loadings: Array) -> tuple[str, None]:
        magnitudes = np.nan_to_num(np.abs(loadings), nan=-1)
        bar_count = min(_BAR_COUNT, len(loadings))
        indices = np.sort(np.argpartition(magnitudes, -bar_count)[-bar_count:])
        indices = indices[magnitudes[indices] >= 0]
        if len(loadings) > _BAR_COUNT:
            indices = indices[np.argsort(loadings[indices], kind="stable")]
        else:
            indices = indices[::-1]
        colors = np.where(loadings[indices] < 0, ORANGE, BLUE)
        axes.barh(range(len(indices)), loadings[indices], 0.7, color=colors)
        style = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "center"}
        names = [
            f"feature {index}" if self._names is None else str(self._names[index])
            for index in indices
        ]
        # Text artists are much faster to draw than tick labels.
        for position, name in enumerate(_abbreviate_names(names)):
            axes.text(-0.03, position, name, size=9.5, **style)
        axes.set_yticks([])
        axes.locator_params("x", nbins=3)
        axes.spines["left"].set_visible(False)
        return "", None


class _LineStyle(_Style):
    def __init__(self, coordinate: AxisCoordinate | None) -> None:
        self._coordinate = coordinate

    def draw(self, axes: PlotAxes, loadings: Array) -> tuple[str, None]:
        coordinate, step = self._coordinate, ceil_div(len(loadings), _MAX_LINE_POINTS)
        starts = np.arange(0, len(loadings), step)
        # Each bin shows its minimum and maximum, so that narrow peaks stay visible.
        extremes = [extreme.reduceat(loadings, starts) for extreme in (np.fmin, np.fmax)]
        x_values = np.repeat(coordinate.values[starts] if coordinate else starts, 2)
        axes.axhline(0, color=GRAY, lw=0.6)
        axes.plot(x_values, np.stack(extremes, 1).ravel(), color=BLUE, lw=1)
        axes.locator_params(nbins=4)
        set_axis_labels(axes, coordinate.name if coordinate else "feature", "")
        return "", None


class _RgbImageStyle(_Style):
    left = bottom = _FRAMELESS_MARGIN
    caption_note = "mid-gray is zero"

    def __init__(self, shape: list[int]) -> None:
        self._shape, self.aspect_ratio = shape, min(max(shape[0] / shape[1], 0.4), 1.6)

    def draw(self, axes: PlotAxes, loadings: Array) -> tuple[str, None]:
        image = np.nan_to_num(downsample(loadings.reshape(self._shape), _MAX_RGB_PIXELS))
        intensities = 0.5 + 0.5 * image / (np.abs(image).max() or 1)
        axes.imshow((255 * intensities).astype(np.uint8), interpolation="none")
        axes.set_axis_off()
        return "", None


class _ImageStyle(_Style):
    """Draws the plane with the largest sum of squares, if there are several."""

    def __init__(self, features: Axes, nontrivial_axes: list[int]) -> None:
        self._features = features
        self._nontrivial_axes = nontrivial_axes
        self._plane = ImagePlane(features)
        self.aspect_ratio = self._plane.aspect_ratio
        if not self._plane.coordinates:
            self.left = self.bottom = _FRAMELESS_MARGIN

    def _format_position(self, axis: int, index: int) -> str:
        coordinate = find_monotonic_coordinate(self._features, axis)
        name = self._features.names[axis]
        return f", {name} {coordinate.values[index]:g}" if coordinate else f", {name} {index}"

    def draw(self, axes: PlotAxes, loadings: Array) -> tuple[str, ColorScale]:
        sizes = [self._features.shape[axis] for axis in self._nontrivial_axes]
        planes, plane_index = loadings.reshape(-1, *sizes[-2:]), 0
        if len(planes) > 1:
            plane_index = int(np.nansum(np.square(planes), axis=(1, 2)).argmax())
        scale = ColorScale.from_values(downsample(planes[plane_index]), diverging=True)
        self._plane.draw(axes, planes[plane_index], scale)
        index = map(int, np.unravel_index(plane_index, sizes[:-2]))
        positions = map(self._format_position, self._nontrivial_axes[:-2], index, strict=True)
        return "".join(positions), scale


def _is_smooth(loadings: Array) -> bool:
    return len(loadings) > 30 and float(loadings[1:] @ loadings[:-1]) > 0.5


def _choose_style(model: Fit) -> _Style:
    features = model.features
    nontrivial_axes = [axis for axis, size in enumerate(features.shape) if size > 1]
    sizes = [features.shape[axis] for axis in nontrivial_axes]
    if len(nontrivial_axes) == 3 and sizes[2] == 3:
        return _RgbImageStyle(sizes)
    if len(nontrivial_axes) > 1:
        return _ImageStyle(features, nontrivial_axes)
    if nontrivial_axes and (
        (coordinate := find_monotonic_coordinate(features, nontrivial_axes[0]))
        or (model.feature_names is None and _is_smooth(model.projection.components[0]))
    ):
        return _LineStyle(coordinate)
    return _BarStyle(model.feature_names)


def format_component_title(model: Fit, index: int) -> str:
    """Return the name and PVE of component `index`, with at least two significant digits."""
    percent = 100 * model.explained_variance_ratio[index]
    return f"PC{index + 1}, {percent:{'.1f' if percent >= 1 else '.2g'}}%"


def components(model: Fit, count: int | None = None) -> Plot:
    """Plot the leading components as maps, images, spectra or bar charts.

    The feature shape determines the plot type. In a map, red is positive, blue is negative, and
    gray marks excluded features. A bar chart shows the 10 loadings of largest magnitude.

    Parameters
    ----------
    model : Model
        A fitted model.
    count : int, optional
        The maximum number of components to plot. The default fills two rows: 6, or 12 small images.

    Returns
    -------
    matplotlib.figure.Figure
        A figure with one axes for each component.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> images = np.random.default_rng(0).normal(size=(100, 8, 8))
    >>> model = streampca.fit(images, 5, sample_axes=0)
    >>> figure = streampca.plots.components(model, count=3)
    >>> len(figure.axes)
    3
    """
    projection, style = model.projection, _choose_style(model)
    axis_count = sum(size > 1 for size in model.feature_shape)
    has_short_titles = axis_count == 2 or isinstance(style, _RgbImageStyle)
    column_count = (
        6
        if style.left == _FRAMELESS_MARGIN and style.aspect_ratio > 0.7 and has_short_titles
        else 3
    )
    count = min(count or 2 * column_count, model.n_components)
    width = _FIGURE_WIDTH / column_count - style.left - 0.15
    height, row_count = width * style.aspect_ratio, ceil_div(count, column_count)
    row_height = height + style.bottom + 0.35
    figure = Plot(figsize=(_FIGURE_WIDTH, row_count * row_height))
    for index in range(count):
        row, column = divmod(index, column_count)
        corner = (
            column * _FIGURE_WIDTH / column_count + style.left,
            (row_count - 1 - row) * row_height + style.bottom,
        )
        axes = add_axes(figure, *corner, width, height)
        loadings = projection.pipeline.features.expand(projection.components[index], np.nan)
        title_suffix, _ = style.draw(axes, loadings)
        set_title(axes, sanitize_label(format_component_title(model, index) + title_suffix, 28))
    return figure


def draw_component_figures(model: Fit, count: int) -> Iterator[CaptionedFigure]:
    """Yield a figure for each of the first `count` components.

    A field or spectrum that has units or a feature multiplier is drawn as its regression on the
    standardized scores.
    """
    projection, style, units = model.projection, _choose_style(model), model.reading.units
    is_physical = patterns.has_input_units(model) and (units or model.multiplier is not None)
    shows_regression = is_physical and isinstance(style, _ImageStyle | _LineStyle)
    for index in range(count):
        values, label = projection.components[index], "loadings"
        if shows_regression and projection.variances[index]:
            values = patterns.compute_regression(model, index)
            label = f"{units or 'data units'} per standard deviation of PC{index + 1}"
        max_height = 2.7 if style.left == _FRAMELESS_MARGIN else 2.4
        axes = create_single_axes(
            style.aspect_ratio, left=style.left, bottom=style.bottom, max_height=max_height
        )
        title_suffix, scale = style.draw(axes, projection.pipeline.features.expand(values, np.nan))
        if scale:
            caption = "Regression map" if label != "loadings" else "Loadings"
            yield CaptionedFigure(
                axes.figure, caption + title_suffix, scale.create_color_bar(label)
            )
        else:
            caption = "Loadings" if label == "loadings" else f"Regression, in {label}"
            yield CaptionedFigure(
                axes.figure, f"{caption}: {style.caption_note}" if style.caption_note else caption
            )
