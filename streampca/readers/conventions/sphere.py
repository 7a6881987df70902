"""Areas of grid cells on the unit sphere. Every angle is in radians."""

import numpy as np

from streampca.basics import Array, shift_range, split_range

_GAP_RATIO = 3
"""A step more than this many times its neighbors separates two regions of a grid."""
_MAX_POLE_DISTANCE_HALF_STEPS = 0.9
"""An outer edge extends to a pole that is within this many half steps, as on a Gaussian grid."""
_FLOAT32_ERROR_DEGREES = 4e-5
_DECIMAL_PRECISIONS_DEGREES = (0.1, 0.01, 0.001, 0.0001)
CELLS_PER_BATCH = 1 << 14


def _infer_precision(degrees: Array, step_degrees: float) -> float:
    """Return the decimal unit, at most `step_degrees` / 4, that `degrees` are rounded to, or 0."""
    for precision in _DECIMAL_PRECISIONS_DEGREES:
        errors = np.abs(degrees - precision * np.round(degrees / precision))
        if precision <= step_degrees / 4 and (errors <= _FLOAT32_ERROR_DEGREES).all():
            return precision
    return 0.0


def find_lattice_step(centers: Array) -> float | None:
    """Return the step of the uniform lattice that `centers` lie on within rounding, or None.

    `centers` are sorted and distinct. Lattice points may be absent, but two consecutive gaps
    indicate a coarser part of an irregular grid.
    """
    if len(centers) < 2 or not np.isfinite(centers).all():
        return None
    degrees = np.rad2deg(centers)
    steps = np.diff(degrees)
    multiples = np.round(steps / np.quantile(steps, 0.5, method="lower"))
    is_gap = multiples > 1
    if not multiples.all() or (is_gap[:-1] & is_gap[1:]).any():
        return None
    step = float(steps[~is_gap].mean())
    tolerance = _infer_precision(degrees, step) + 2 * _FLOAT32_ERROR_DEGREES
    # Separate regions need not be in phase.
    drift = np.cumsum(np.where(multiples > _GAP_RATIO, 0, steps - multiples * step))
    if np.ptp(steps[~is_gap]) > tolerance or np.ptp(np.append(drift, 0)) > 2 * tolerance:
        return None
    return float(np.deg2rad(step))


def infer_edges(centers: Array, *, is_latitude: bool) -> Array:
    """Return the two edges of each of `centers`, halfway to its neighbors, with shape (n, 2).

    `centers` may be in any order, and may repeat. The cell at the end of a region is symmetric.
    On a uniform lattice, every cell is one step wide.
    """
    distinct, inverse = np.unique(centers, return_inverse=True)
    if len(distinct) == 1:  # any width is proportional to area
        return centers[:, None] + [-1e-4, 1e-4]
    steps = np.diff(distinct)
    if (lattice_step := find_lattice_step(distinct)) is not None:
        steps = np.full(len(steps), lattice_step)
    elif len(steps) > 1:
        padded = np.pad(steps, 1, mode="reflect")
        neighbor_steps = np.maximum(padded[:-2], padded[2:])
        steps = np.where(steps > _GAP_RATIO * neighbor_steps, neighbor_steps, steps)
    half_steps = np.pad(steps, 1, mode="edge") / 2
    edges = np.column_stack([distinct - half_steps[:-1], distinct + half_steps[1:]])
    if is_latitude:
        for end, pole in ((0, -np.pi / 2), (-1, np.pi / 2)):
            if abs(pole - edges[end, end]) < _MAX_POLE_DISTANCE_HALF_STEPS * half_steps[end]:
                edges[end, end] = pole
    return edges[inverse]


def compute_band_areas(latitude_edges: Array) -> Array:
    """Return the area between each pair of `latitude_edges`, per radian of longitude."""
    sines = np.sin(latitude_edges.clip(-np.pi / 2, np.pi / 2))
    return np.asarray(np.abs(sines[:, 1] - sines[:, 0]))


def compute_longitude_widths(longitude_edges: Array) -> Array:
    """Return the angle between each pair of `longitude_edges`, which may wrap, as 359° to 1°."""
    widths = np.abs(longitude_edges[:, 1] - longitude_edges[:, 0])
    return np.minimum(widths, 2 * np.pi - widths) if len(widths) > 1 else np.ones(1)


def _to_unit_vectors(latitudes: Array, longitudes: Array) -> Array:
    cosines = np.cos(latitudes)
    return np.stack(
        [cosines * np.cos(longitudes), cosines * np.sin(longitudes), np.sin(latitudes)], axis=-1
    )


def compute_polygon_areas(latitudes: Array, longitudes: Array) -> Array:
    """Return the areas of polygons with great-circle edges, from vertices of shape (n, corners).

    It sums a fan of signed triangles (Van Oosterom and Strackee). NaN marks an unused vertex,
    which CF puts last.
    """
    vertices = _to_unit_vectors(latitudes, longitudes)
    first, second, third = vertices[:, :1], vertices[:, 1:-1], vertices[:, 2:]
    triple_products = np.vecdot(first, np.cross(second - first, third - first))
    denominators = 1 + np.vecdot(first, second) + np.vecdot(first + second, third)
    triangles = 2 * np.arctan2(triple_products, denominators)
    return np.where(np.isnan(triangles[:, 0]), np.nan, np.abs(np.nansum(triangles, axis=1)))


def _extrapolate(points: Array) -> Array:
    """Return the point before `points[0]`, on the circle through the first three `points`."""
    if len(points) < 3:
        return np.asarray(2 * points[0] - points[1])
    first, second = points[0] - points[1], points[1] - points[2]
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    cosines = np.divide(np.vecdot(first, second), lengths, np.ones_like(lengths), where=lengths > 0)
    return np.asarray(points[2] + (1 + 2 * cosines[..., None]) * first)


def _compute_central_differences(points: Array, axis: int) -> Array:
    """Unlike `np.gradient`, it has the same truncation error at the ends as in the interior."""
    points = points.swapaxes(0, axis)
    padded = np.concatenate([[_extrapolate(points)], points, [_extrapolate(points[::-1])]])
    return np.asarray((padded[2:] - padded[:-2]) / 2).swapaxes(0, axis)


def compute_jacobian_areas(latitudes: Array, longitudes: Array) -> Array:
    """Return |∂r/∂i × ∂r/∂j| for the two-dimensional cell centers r of a curvilinear grid."""
    areas, row_count = np.empty(latitudes.shape), len(latitudes)
    for rows in split_range(row_count, max(1, CELLS_PER_BATCH // latitudes.shape[1])):
        halo = slice(max(rows.start - 2, 0), min(rows.stop + 2, row_count))
        centers = _to_unit_vectors(latitudes[halo], longitudes[halo])
        normals = np.cross(
            _compute_central_differences(centers, 0), _compute_central_differences(centers, 1)
        )
        areas[rows] = np.linalg.norm(normals, axis=-1)[shift_range(rows, -halo.start)]
    return areas
