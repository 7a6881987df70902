"""Draw an image over two axes, labeled with their coordinates if they have any."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes as PlotAxes

from streampca.basics import Array, ceil_div
from streampca.plots.canvas import sanitize_label, set_axis_labels
from streampca.plots.color_scales import ColorScale
from streampca.readers.conventions.cell_areas import find_coordinate
from streampca.readers.labels import Axes

_MAX_PIXELS = 360
_MIN_ASPECT_RATIO, _MAX_ASPECT_RATIO = 0.3, 1.6
_DEGREES = {"degrees_north": "°N", "degrees_east": "°E"}


class AxisCoordinate(NamedTuple):
    values: Array
    name: str


def format_with_units(name: str, units: object) -> str:
    return sanitize_label(f"{name} ({_DEGREES.get(str(units), units)})" if units else name)


def find_monotonic_coordinate(axes: Axes, axis: int) -> AxisCoordinate | None:
    """Return the coordinate of `axis` if it is numeric and strictly monotonic, or else None."""
    label = axes.coordinates.get(name := axes.names[axis])
    if label is None or label.values.shape != (axes.shape[axis],):
        return None
    if label.values.dtype.kind not in "fiu":
        return None
    steps = np.diff(values := label.values.astype(float))
    if not ((steps > 0).all() or (steps < 0).all()):
        return None
    return AxisCoordinate(values, format_with_units(name, label.attrs.get("units")))


def downsample(image: Array, max_pixels: int = _MAX_PIXELS) -> Array:
    return image[:: ceil_div(image.shape[0], max_pixels), :: ceil_div(image.shape[1], max_pixels)]


def _resample_uniformly(values: Array) -> tuple[Array, list[float]]:
    """Return each uniform pixel's cell index, and the outer edges, for cell centers `values`."""
    order = np.argsort(values)
    ascending, steps = values[order], np.diff(values[order])
    edges = np.r_[
        ascending[0] - steps[0] / 2, ascending[:-1] + steps / 2, ascending[-1] + steps[-1] / 2
    ]
    is_uniform = np.allclose(steps, steps[0], rtol=1e-3, atol=0)
    pixel_count = min(_MAX_PIXELS, len(values) * (1 if is_uniform else 4))
    centers = edges[0] + (np.arange(pixel_count) + 0.5) * (edges[-1] - edges[0]) / pixel_count
    return order[np.searchsorted(edges, centers) - 1], [edges[0], edges[-1]]


def _is_latitude_increasing(axes: Axes, axis: int) -> bool:
    """Return whether latitude mostly increases along `axis`, even on a curvilinear grid."""
    label = axes.coordinates.get(find_coordinate(axes, "latitude") or "")
    if label is None or axes.names[axis] not in label.dims or label.values.dtype.kind not in "fiu":
        return False
    shape = [axes.shape[axes.names.index(dim)] for dim in label.dims]
    steps = np.diff(
        label.values.astype(float).reshape(shape), axis=label.dims.index(axes.names[axis])
    )
    return bool((steps > 0).sum() > (steps < 0).sum())


class ImagePlane:
    """The last two axes that are longer than 1. Latitude is always the vertical one."""

    def __init__(self, axes: Axes) -> None:
        plane_axes = [axis for axis, size in enumerate(axes.shape) if size > 1][-2:]
        self._is_transposed = axes.names[plane_axes[-1]].lower().startswith("lat")
        y_axis, x_axis = plane_axes[::-1] if self._is_transposed else plane_axes
        self.is_geographic = axes.names[y_axis].lower().startswith("lat")
        self.aspect_ratio = min(
            max(axes.shape[y_axis] / axes.shape[x_axis], _MIN_ASPECT_RATIO), _MAX_ASPECT_RATIO
        )
        """Height divided by width."""
        x, y = (find_monotonic_coordinate(axes, axis) for axis in (x_axis, y_axis))
        self.coordinates = (x, y) if x and y else None
        self._origin = "lower" if _is_latitude_increasing(axes, y_axis) else "upper"

    def draw(self, axes: PlotAxes, image: Array, scale: ColorScale) -> None:
        image = image.T if self._is_transposed else image
        style = {"interpolation": "none", "aspect": "auto"}
        if not self.coordinates:
            axes.imshow(scale.to_rgb(downsample(image)), origin=self._origin, **style)
            axes.set_axis_off()
            return
        (columns, x_limits), (rows, y_limits) = (
            _resample_uniformly(coordinate.values) for coordinate in self.coordinates
        )
        pixels = scale.to_rgb(image[np.ix_(rows, columns)])
        axes.imshow(pixels, origin="lower", extent=[*x_limits, *y_limits], **style)
        axes.locator_params(nbins=4)
        set_axis_labels(
            axes, self.coordinates[0].name, self.coordinates[1].name, y_label_offset=0.5
        )
