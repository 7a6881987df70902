"""Draw binned scores as a time series, a map over two sample axes, or a scatter plot."""

from dataclasses import replace

import matplotlib
import numpy as np

from streampca.basics import Array
from streampca.evaluation.score_views import MAX_CATEGORY_COUNT, Coloring, Scan, Scatter, Series
from streampca.plots.calendar_ticks import compute_date_ticks, format_date
from streampca.plots.canvas import BLUE, GRAY, create_single_axes, set_axis_labels
from streampca.plots.color_scales import (
    MISSING_COLOR,
    CaptionedFigure,
    ColorBar,
    ColorScale,
    Legend,
)
from streampca.plots.images import ImagePlane, format_with_units
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.labels.dates import MAX_DAYS

_BREAK_STEPS = 1.8  # the line breaks at a time step over this multiple of the typical step
_IRREGULAR_BREAK_STEPS = 10  # in median steps; an exponential step exceeds it once in 1,000
_STEP_TOLERANCE = 0.12  # the relative difference between month lengths
_MIN_REGULAR_FRACTION = 0.4  # half of the steps in a two-month season are regular
_DATE_LABEL_MARGIN = 0.4  # in inches: half a label, for a tick at the right edge
_MAX_MARKER_COUNT = 150
_SCATTER_PIXELS = 540, 660
_POINT_RADII = {300: 7.5, 3000: 4.8, np.inf: 2.5}  # maximum point count: radius in pixels
_TAB20 = [matplotlib.colors.to_hex(matplotlib.colormaps["tab20"](index)) for index in range(20)]
# Saturated colors come first. Gray is reserved for samples without a category.
_PALETTE = [*_TAB20[0:14:2], *_TAB20[16::2], "#1d232b", *_TAB20[1:14:2], *_TAB20[17::2], "#f5d000"]
_SCORE_LABEL = "standardized score"


def _find_breaks(series: Series) -> Array:
    """Return the indices of the intervals that follow an unusually long time step."""
    steps = series.start_times[1:] - series.end_times[:-1]
    typical_step = np.quantile(steps, 0.25, method="lower")
    is_regular = np.isclose(steps, typical_step, rtol=_STEP_TOLERANCE, atol=0)
    if is_regular.mean() >= _MIN_REGULAR_FRACTION:
        max_step = _BREAK_STEPS * typical_step
    else:
        max_step = _IRREGULAR_BREAK_STEPS * np.median(steps)
    return 1 + np.flatnonzero(steps > max_step)


def draw_series(series: Series, component: int) -> CaptionedFigure:
    """Draw the mean scores of `component` as a line that breaks at long time steps."""
    axes = create_single_axes(0.65, right=_DATE_LABEL_MARGIN)
    times = (series.start_times + series.end_times) / 2
    breaks = _find_breaks(series)

    def insert_breaks(values: Array) -> Array:
        return np.insert(values, breaks, np.nan)

    axes.axhline(0, color=GRAY, lw=0.6)
    caption = "Scores over time"
    if series.counts.max() > 1:
        extremes = [series.minima[component], series.maxima[component], np.full(len(times), np.nan)]
        axes.plot(times.repeat(3), np.stack(extremes, 1).ravel(), color="#b5cbe6", lw=0.8)
        caption += f": means of up to {series.counts.max():,} samples, and their range"
    means, width = series.means[component], 1.1 if len(times) <= _MAX_MARKER_COUNT else 0.7
    axes.plot(insert_breaks(times), insert_breaks(means), color=BLUE, lw=width)
    ends = np.r_[0, breaks, len(times)]
    marked = slice(None) if len(times) <= _MAX_MARKER_COUNT else ends[:-1][np.diff(ends) == 1]
    axes.plot(times[marked], means[marked], "o", color=BLUE, ms=2.4 * width, mew=0)
    axes.margins(x=0.02)
    name = "" if series.has_dates else format_with_units(series.name, series.attrs.get("units"))
    set_axis_labels(axes, name, _SCORE_LABEL, y_label_offset=0.5)
    if series.has_dates:
        ticks = compute_date_ticks(series.start_times[0], series.end_times[-1], series.attrs)
        axes.set_xticks(list(ticks), list(ticks.values()))
    return CaptionedFigure(axes.figure, caption)


def draw_scan(scan: Scan, component: int) -> CaptionedFigure:
    image = scan.means[component]
    labels = {
        name: Coordinate.from_values([name], centers, attrs)
        for name, (centers, attrs) in scan.coordinates.items()
    }
    plane = ImagePlane(Axes(scan.axis_names, image.shape, labels, scan.is_named))
    margins = {} if plane.coordinates else {"left": 0.1, "bottom": 0.1}
    axes = create_single_axes(plane.aspect_ratio, max_height=2.3, **margins)
    scale = ColorScale.from_values(image, diverging=bool(np.nanmin(image) < 0 < np.nanmax(image)))
    plane.draw(axes, image, scale)
    if plane.coordinates and not plane.is_geographic:  # image convention: row 0 is at the top
        axes.invert_yaxis()
    suffix = (
        f": means of up to {scan.max_sample_count:,} samples" if scan.max_sample_count > 1 else ""
    )
    return CaptionedFigure(
        axes.figure, f"Scores over the scan{suffix}", scale.create_color_bar(_SCORE_LABEL)
    )


def _parse_colors(colors: list[str]) -> Array:
    return np.asarray(255 * matplotlib.colors.to_rgba_array(colors)[:, :3]).round().astype(np.uint8)


class Palette:
    """The point colors and the key that several scatter plots share."""

    def __init__(self, scatters: tuple[Scatter, ...]) -> None:
        self.key: ColorBar | Legend | None = None
        if (coloring := scatters[0].coloring) is None:
            return
        values = np.concatenate(
            [scatter.coloring.values for scatter in scatters if scatter.coloring]
        )
        if coloring.categories is None:
            self._scale = ColorScale.from_values(values, diverging=False)
            self.key = self._create_color_bar(coloring)
        else:
            self.key = self._create_legend(coloring.name, coloring.categories, values)

    def _create_color_bar(self, coloring: Coloring) -> ColorBar:
        scale, attrs = self._scale, coloring.date_attrs
        bar = scale.create_color_bar(coloring.name)
        if attrs is None or max(-scale.low, scale.high) > MAX_DAYS:
            return bar
        return replace(bar, ticks=tuple(format_date(end, attrs) for end in (scale.low, scale.high)))

    def _create_legend(self, label: str, names: tuple[str, ...], codes: Array) -> Legend:
        """Assign a color to each of the most frequent `codes`, and gray to the others."""
        counts = np.bincount(codes[codes >= 0], minlength=len(names))
        category_count = int(np.count_nonzero(counts))
        color_count = min(category_count, MAX_CATEGORY_COUNT)
        frequent_codes = np.sort(np.argsort(-counts, kind="stable")[:color_count])
        colors = dict(zip(frequent_codes.tolist(), _PALETTE, strict=False))
        self._color_table = _parse_colors(
            [colors.get(code, MISSING_COLOR) for code in range(len(names) + 1)]
        )
        entries = [(color, names[code]) for code, color in colors.items()]
        others = (
            [f"{category_count - color_count:,} others"] if category_count > color_count else []
        )
        if gray_labels := [*others, *(["no value"] if (codes < 0).any() else [])]:
            entries.append((MISSING_COLOR, ", or ".join(gray_labels)))
        return Legend(tuple(entries), label)

    def to_rgb(self, scatter: Scatter) -> Array:
        """Return each point's color. Without a coloring, a higher sample count is darker."""
        if (coloring := scatter.coloring) is None:
            max_count = scatter.counts.max()
            light, dark = _parse_colors(["#9dbbe0", "#0b2c55"]).astype(float)
            if max_count == 1:
                return _parse_colors([BLUE]).repeat(len(scatter.counts), axis=0)
            fractions = np.log(scatter.counts) / np.log(max_count)
            return np.asarray(light + fractions[:, None] * (dark - light), np.uint8)
        if coloring.categories is None:
            return self._scale.to_rgb(coloring.values)
        return np.asarray(self._color_table[coloring.values])


def _compute_limits(values: Array) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    margin = 0.04 * (high - low) or 0.1 * abs(low) or 1
    return low - margin, high + margin


def _rasterize_points(fractions: Array, colors: Array) -> Array:
    """Return an RGB image of discs at `fractions` of its width and height, later ones on top.

    This is much faster than one matplotlib path for each point.
    """
    (height, width), count = _SCATTER_PIXELS, len(colors)
    radius = next(radius for max_count, radius in _POINT_RADII.items() if count <= max_count)
    offsets = np.arange(-int(radius), int(radius) + 1)
    disc = (offsets[:, None] * width + offsets)[np.hypot(offsets[:, None], offsets) <= radius]
    columns, rows = (fractions * [[width], [height]]).astype(np.intp)
    centers = rows * width + columns
    top_points = np.full(height * width, -1, np.int32)
    point_indices = np.arange(count, dtype=np.int32)
    for offset in disc:
        np.maximum.at(top_points, centers + offset, point_indices)
    with_white = np.vstack([colors, _parse_colors(["white"])])
    return np.asarray(with_white.take(top_points, axis=0).reshape(height, width, 3))


def draw_scatter(scatter: Scatter, palette: Palette) -> CaptionedFigure:
    axes = create_single_axes(_SCATTER_PIXELS[0] / _SCATTER_PIXELS[1])
    x_component, y_component = scatter.components
    limits = np.array([_compute_limits(values) for values in scatter.positions])
    fractions = (scatter.positions - limits[:, :1]) / np.diff(limits)
    colors = palette.to_rgb(scatter)
    draw_order = np.argsort((colors != _parse_colors([MISSING_COLOR])).any(axis=1), kind="stable")
    image = _rasterize_points(fractions[:, draw_order], colors[draw_order])
    axes.imshow(image, origin="lower", extent=limits.ravel(), aspect="auto", interpolation="none")
    x_label = "sample" if x_component == y_component else f"PC{x_component + 1}"
    y_label = f"PC{y_component + 1}"
    set_axis_labels(axes, x_label, y_label)
    caption = f"Scores, {y_label} by {x_label}"
    if scatter.counts.max() > 1:
        note = "subsampled" if palette.key else "darker if denser"
        caption += f" ({note})"
    return CaptionedFigure(
        axes.figure, caption, palette.key if isinstance(palette.key, ColorBar) else None
    )
