"""Seeded data with a known spectrum, generated in blocks of rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from streampca.basics import Array

VALUES_PER_BLOCK = 1 << 25


@dataclass(frozen=True)
class Spectrum:
    """Factors with variances 1/i**`decay`, plus noise of standard deviation `noise`."""

    factors: int = 200
    decay: float = 1.0
    noise: float = 0.015
    seed: int = 0


DEFAULT_SPECTRUM = Spectrum()


def generate_factor_blocks(
    n: int, d: int, multiple: int = 1, spectrum: Spectrum = DEFAULT_SPECTRUM
) -> Iterator[Array]:
    """Yield the float32 rows of an (n, d) matrix, in blocks of a multiple of `multiple` rows."""
    rng = np.random.default_rng(spectrum.seed)
    k = min(spectrum.factors, d)
    loadings = np.linalg.qr(rng.standard_normal((d, k)))[0].T
    loadings = (loadings * np.arange(1, k + 1)[:, None] ** (-spectrum.decay / 2)).astype("f4")
    offset = (rng.uniform(0, 2, d) * np.sqrt((loadings**2).sum() / d)).astype("f4")
    step = max(1, VALUES_PER_BLOCK // d // multiple) * multiple
    for start in range(0, n, step):
        row_count = min(step, n - start)
        block = rng.standard_normal((row_count, d), dtype="f4")
        block *= spectrum.noise
        block += rng.standard_normal((row_count, k), dtype="f4") @ loadings
        block += offset
        yield block


def generate_count_matrix(n: int, d: int, density: float) -> scipy.sparse.csr_matrix:
    """Return (n, d) log counts of genes with unequal abundance, driven by 100 factors."""
    rng = np.random.default_rng(0)
    loadings = rng.standard_normal((100, d)) * 0.45 / np.sqrt(np.arange(1, 101))[:, None]
    loadings = loadings.astype("f4")
    abundance = rng.normal(0, 1, d).astype("f4")

    def draw_rates(row_count: int) -> Array:
        return np.asarray(
            np.exp(rng.standard_normal((row_count, 100), dtype="f4") @ loadings + abundance)
        )

    trial_rates, depth = draw_rates(500), density
    for _ in range(20):
        depth *= density / float(np.mean(1 - np.exp(-depth * trial_rates)))
    blocks = []
    step = max(1, VALUES_PER_BLOCK // d)
    for start in range(0, n, step):
        rate = depth * draw_rates(min(step, n - start))
        is_nonzero = rng.standard_exponential(rate.shape, dtype="f4") < rate
        block = scipy.sparse.csr_matrix(np.where(is_nonzero, rate, 0))
        block.data = np.log1p(1 + rng.poisson(block.data)).astype("f4")
        blocks.append(block)
    return scipy.sparse.vstack(blocks, format="csr")
