"""Color scales, and the captions and keys that the report renders as HTML text."""

import math
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.colors import Colormap

from streampca.basics import Array
from streampca.plots.canvas import Plot

MISSING_COLOR = "#b9bdc3"
_GRADIENT_STOP_COUNT = 11
_SATURATED_FRACTION = 0.005  # clipped, so that outliers do not compress the color range


@dataclass(frozen=True)
class ColorBar:
    colors: tuple[str, ...]
    """Evenly spaced, from low to high."""
    ticks: tuple[str, ...]
    """Evenly spaced, including both ends."""
    label: str


@dataclass(frozen=True)
class Legend:
    entries: tuple[tuple[str, str], ...]
    """Pairs of a color and a category name."""
    label: str


@dataclass(frozen=True, eq=False)
class CaptionedFigure:
    figure: Plot
    caption: str
    color_bar: ColorBar | None = None


@dataclass(frozen=True)
class ColorScale:
    """A linear map from the interval [`low`, `high`] to a colormap."""

    colormap_name: str
    low: float
    high: float

    @classmethod
    def from_values(cls, values: Array, *, diverging: bool) -> ColorScale:
        """Return a scale for the finite `values`. If `diverging`, it is symmetric about zero."""
        finite = values[np.isfinite(values)].astype(float)
        if not finite.size:
            finite = np.zeros(1)
        if diverging:
            magnitudes = np.abs(finite)
            limit = float(
                f"{np.quantile(magnitudes, 1 - _SATURATED_FRACTION) or magnitudes.max() or 1:.2g}"
            )
            return cls("RdBu_r", -limit, limit)
        low, high = np.quantile(finite, [_SATURATED_FRACTION, 1 - _SATURATED_FRACTION])
        if low == high:
            low, high = finite.min(), finite.max()
        return cls("viridis", float(low), float(high if high > low else low + (abs(low) or 1)))

    @property
    def _colormap(self) -> Colormap:
        return matplotlib.colormaps[self.colormap_name].with_extremes(bad=MISSING_COLOR)

    def to_rgb(self, values: Array) -> Array:
        fractions = (values - self.low) / (self.high - self.low)
        return np.asarray(self._colormap(fractions.astype(np.float32), bytes=True)[..., :3])

    def create_color_bar(self, label: str) -> ColorBar:
        values = np.linspace(self.low, self.high, 3)
        decimals = 2 - math.floor(math.log10((self.high - self.low) / 2))
        ticks = (f"{round(float(value), decimals) or 0:.9g}" for value in values)
        stops = map(
            matplotlib.colors.to_hex, self._colormap(np.linspace(0, 1, _GRADIENT_STOP_COUNT))
        )
        return ColorBar(
            tuple(stops), tuple(tick.replace("-", "−", tick[0] == "-") for tick in ticks), label
        )
