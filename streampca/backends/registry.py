"""The precisions that a fit may use."""

from streampca.backends.float32 import FLOAT32_PRECISION
from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.backends.integer.precision import INT16_PRECISION
from streampca.backends.precision import Precision

PRECISIONS: tuple[Precision, ...] = (INT16_PRECISION, FLOAT32_PRECISION, FLOAT64_PRECISION)
"""Ordered by speed. A fit starts with the first that is suitable and fits in its memory budget."""
