"""Matrices whose offsets, scales or spectra are numerically difficult."""

import numpy as np

from tests.reference import make_exact_spectrum, make_factor_data


def _make_hard_cases():
    z, row_indices = make_factor_data(400, 60, offset=0), np.arange(400)[:, None]
    return {
        "pure noise": np.random.default_rng(0).standard_normal((400, 60)).astype("f4"),
        "drifting rows": (z + 1e4 * row_indices).astype("f4"),
        "drifting far": z + 1e3 * row_indices + 1e9,
        "first row is an outlier": np.vstack([z[:1] + 1e4, z]).astype("f4"),
        "offset 1e14": z + 1e14,
        "int32 near 2^30": (z * 20 + 2**30).astype("i4"),
        "tiny values": (z * 1e-23).astype("f4"),
        "huge values": (z * 1e18).astype("f4"),
        "tiny float64": z * 1e-100,
        "huge float64": z * 1e100,
        "steep": make_factor_data(400, 60, 10.0 ** -np.arange(12), noise=0, offset=0).astype("f4"),
        "steep float64": make_factor_data(400, 60, 100.0 ** -np.arange(12), noise=0),
        "mixed units": (z * 10.0 ** np.linspace(-6, 6, 60)).astype("f4"),
        "below full rank": make_factor_data(400, 60, [3, 2, 1], noise=0, offset=0).astype("f4"),
        "repeated eigenvalues": make_exact_spectrum(400, 60, [2] * 7 + [1] * 30),
        "weak spike": make_exact_spectrum(400, 60, [1.1] + [1] * 59),
        "one-hot": np.eye(60, dtype="u1")[np.random.default_rng(0).zipf(1.3, 400) % 60],
    }


HARD_CASES = _make_hard_cases()
