"""Choose the number of components M: a fixed count, a PVE target, or the elbow of the spectrum."""

import math
from dataclasses import dataclass

import numpy as np

from streampca.basics import Array
from streampca.blocks.rounding import RANK_FLOOR

ELBOW_WINDOW = 50
"""The number of leading eigenvalues in which the elbow is found."""
TIE_TOLERANCE = 0.01
"""Components whose variances differ by less than this fraction are near-tied."""
_INITIAL_PVE_COUNT = 20
_PLATEAU_LENGTH = 6
_PLATEAU_RATIO = 1.25  # a plateau declines by less than this factor, and follows a larger gap
_LARGE_GAP_RATIO = 2.0
_MAX_NOISE_GAP_RATIO = 50.0  # noise levels differ by less, so a plateau above such a gap is signal
_MAX_FLAT_GAP_RATIO = 1.1
_MAX_FLAT_PEAK_RATIO = 2.0  # λ₁ / mean(λ) of a flat spectrum


def find_elbow(values: Array) -> int:
    """Return how many of the eigenvalues `values`, in descending order, lie above the noise.

    The first rule that applies decides. A gap is the ratio of two consecutive eigenvalues.

    1. The first gap that leads to a plateau of noise, as in Cattell's scree test (1966).
    2. 1, if the spectrum is flat.
    3. The knee, where the cumulative PVE is farthest above its chord, or a later large gap. The
       knee alone would miss weak components that are well separated from the noise.
    """
    if len(values) < 2 or values[0] <= 0:
        return 1
    values = np.where(values > 0, values, RANK_FLOOR * values[values > 0][-1])
    values = np.maximum(values, np.finfo(float).tiny)
    log_gaps = np.log(values[:-1]) - np.log(values[1:])
    for count in range(1, len(values) - _PLATEAU_LENGTH + 1):
        log_decline = log_gaps[count : count + _PLATEAU_LENGTH - 1].sum()
        is_noise = log_gaps[count:].max() < math.log(_MAX_NOISE_GAP_RATIO)
        if is_noise and log_decline < math.log(_PLATEAU_RATIO) < log_gaps[count - 1]:
            return count
    is_smooth = log_gaps.max() < math.log(_MAX_FLAT_GAP_RATIO)
    if is_smooth and values[0] < _MAX_FLAT_PEAK_RATIO * values.mean():
        return 1
    knee = int(np.count_nonzero(values > values.mean()))
    while knee > 1 and values[knee] >= (1 - TIE_TOLERANCE) * values[knee - 1]:  # do not split a tie
        knee -= 1
    is_large = (log_gaps[:-1] >= math.log(_LARGE_GAP_RATIO)) & (log_gaps[1:] <= log_gaps[:-1] / 2)
    return max([knee, *(np.flatnonzero(is_large) + 1).tolist()])


@dataclass(frozen=True)
class ComponentTarget:
    """The `n_components` option: a count (int), a PVE target (float) or "elbow".

    The methods take the leading eigenvalues `values` of a matrix, and its `trace`.
    """

    n_components: int | float | str
    max_count: int
    """An upper bound on the rank of the centered data."""
    expected_count: int = 0
    """For a PVE target, the count to plan for, once some eigenvalues are known."""

    @property
    def is_pve_target(self) -> bool:
        return isinstance(self.n_components, float)

    @property
    def initial_count(self) -> int:
        """The number of eigenpairs to compute before any eigenvalue is known."""
        if isinstance(self.n_components, int):
            return self.n_components
        count = (self.expected_count or _INITIAL_PVE_COUNT) if self.is_pve_target else ELBOW_WINDOW
        return min(self.max_count, count)

    def bound_required_count(self, values: Array, trace: float) -> int:
        """Return an upper bound on the final count. It is reached if the other eigenvalues tie."""
        if not isinstance(self.n_components, float):
            return self.initial_count
        explained = float(values.sum())
        unexplained = max(trace - explained, np.finfo(float).tiny)
        fraction = (self.n_components * trace - explained) / unexplained
        extra_count = math.ceil(max(fraction, 0.0) * (self.max_count - len(values)))
        return min(self.max_count, len(values) + extra_count)

    def count_required(self, values: Array, trace: float) -> int:
        """Return the number of eigenpairs that must be accurate. It may exceed len(values)."""
        if not isinstance(self.n_components, float):
            return self.initial_count
        deficits = self.n_components * trace * (1 - 1e-9) - np.cumsum(values)
        if deficits[-1] > 0:
            return min(self.max_count, len(values) + 1)
        return min(self.max_count, int(np.argmax(deficits <= 0)) + 1)

    def choose_count(self, values: Array, trace: float) -> int:
        """Return the number of components that the model keeps."""
        count = self.count_required(values, trace)
        return find_elbow(values[:count]) if self.n_components == "elbow" else count


def find_near_ties(values: Array, next_values: Array) -> list[list[int]]:
    """Return the groups of near-tied component indices. Index len(values) is `next_values[0]`."""
    values = np.append(values, next_values[:1])
    groups: list[list[int]] = []
    for i in np.flatnonzero(values[:-1] - values[1:] <= TIE_TOLERANCE * values[:-1]).tolist():
        if groups and groups[-1][-1] == i:
            groups[-1].append(i + 1)
        else:
            groups.append([i, i + 1])
    return groups
