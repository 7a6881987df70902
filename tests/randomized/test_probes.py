"""The probes make block Krylov return the leading eigenpairs, not just any converged ones."""

import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca.randomized import probes
from streampca.randomized.krylov import BlockKrylov, KrylovLimits
from streampca.readers.sparse import CompressedSource
from streampca.solvers.base import SolverRequest
from streampca.solvers.component_count import ComponentTarget
from streampca.solvers.plans import Strategy
from tests import stores
from tests.conftest import SOLVERS
from tests.reference import (
    assert_matches_svd,
    compute_svd_variances,
    make_exact_spectrum,
    preprocess,
)

SIZE = 3000


def compute_ritz_values(spectrum, count, *, start=None, max_basis_size=400, seed=0):
    """Return the top Ritz values of diag(`spectrum`). A Gaussian start is rotation-invariant."""
    request = SolverRequest(target=ComponentTarget(count, SIZE), tol=1e-3, seed=seed)
    limits = KrylovLimits(max_basis_size=max_basis_size, max_block_size=40)

    def multiply(block, *_):
        return block, spectrum[:, None] * block

    krylov = BlockKrylov(SIZE, multiply, spectrum.sum, request, limits)
    return krylov.solve(start).values[:count]


def make_hidden_spikes(spikes, max_noise=0.5, known=(1.4, 1.3, 1.2, 1.1, 1.0)):
    """Return a spectrum, and a start that spans the `known` eigenvectors but not the `spikes`."""
    noise_values = np.linspace(max_noise, 0, SIZE - len(known) - len(spikes))
    return np.concatenate([known, spikes, noise_values]), np.eye(SIZE, len(known))


@pytest.mark.parametrize("max_basis_size", [48, 400], ids=["restarted", "unrestarted"])
@pytest.mark.parametrize("max_noise", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("spikes", [[1.02], [1.2], [1.25], [50], [1.5, 1.05]], ids=str)
def test_converged_start_does_not_hide_larger_eigenvalue(spikes, max_noise, max_basis_size):
    spectrum, start = make_hidden_spikes(spikes, max_noise)
    for seed in range(3):
        actual = compute_ritz_values(
            spectrum, 5, start=start, max_basis_size=max_basis_size, seed=seed
        )
        np.testing.assert_allclose(actual, np.sort(spectrum)[::-1][:5], rtol=1e-3)


@pytest.mark.parametrize("multiplicity", [7, 8, 9, 20, 29])
def test_hidden_eigenvalue_is_found_when_multiplicity_exceeds_probe_count(multiplicity):
    spectrum, start = make_hidden_spikes([2.0] * multiplicity, known=np.linspace(1.6, 1, 30))
    actual = compute_ritz_values(spectrum, 30, start=start)
    np.testing.assert_allclose(actual, np.sort(spectrum)[::-1][:30], rtol=1e-3)


@pytest.mark.parametrize("max_basis_size", [48, 400], ids=["restarted", "unrestarted"])
def test_miss_rate_is_within_miss_probability(max_basis_size, monkeypatch):
    spectrum, start = make_hidden_spikes([1.011], max_noise=0.6)

    def count_misses():
        return sum(
            compute_ritz_values(spectrum, 5, start=start, max_basis_size=max_basis_size, seed=s)[-1]
            < 1.005
            for s in range(40)
        )

    monkeypatch.setattr(probes, "MISS_PROBABILITY", 0.1)
    assert count_misses() <= 4
    monkeypatch.setattr(probes, "compute_detection_threshold", lambda *_: np.inf)
    assert count_misses() > 30  # the residual test alone


@pytest.mark.parametrize(("count", "tie_count"), [(8, 0), (8, 4), (32, 20)])
def test_detection_threshold_bounds_smallest_singular_value(count, tie_count, monkeypatch):
    monkeypatch.setattr(probes, "MISS_PROBABILITY", 0.05)
    draws = np.random.default_rng(0).standard_normal((3000, tie_count + 1, count))
    min_singular_values = np.linalg.svd(draws, compute_uv=False)[:, -1]
    assert (
        min_singular_values < probes.compute_detection_threshold(count, tie_count)
    ).mean() < 0.05


def make_spiked_data(rows, *, is_rotated):
    """Return data with five factors, except that `rows` have noise and a stronger spike instead."""
    rng, n, d = np.random.default_rng(0), 4224, 640
    x = np.zeros((n, d))
    x[:, :20] = make_exact_spectrum(n, 20, [7, 6.8, 6.6, 6.4, 6.2])
    x[rows] = 0
    count = len(x[rows])
    noise = rng.standard_normal((count, d - 20)) * (rng.random((count, d - 20)) < 0.1)
    x[rows, 20:] = 7 * noise
    spike = np.full(d - 20, (d - 20) ** -0.5) if is_rotated else np.eye(d - 20)[0]
    x[rows, 20:] += np.outer(np.resize([1, -1], count), spike * np.sqrt(6 * n / count))
    return x.astype("f4")


@pytest.mark.parametrize("rows", [slice(0, 800), slice(130, 1020), slice(3210, 4090)], ids=str)
@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("is_warm", [False, True])
def test_fit_finds_spike_in_any_row_range(rows, is_rotated, sparse, is_warm, monkeypatch, tune):
    tune(forced_strategies=(Strategy("randomized", 0),))
    if is_warm:
        tune(max_cached_fraction=0)
    x = make_spiked_data(rows, is_rotated=is_rotated)
    monkeypatch.setattr(CompressedSource, "estimate_read_seconds", lambda _, shape: 1e-6 * shape[0])
    model = streampca.fit(scipy.sparse.csr_array(x) if sparse else stores.write_npy(x), 5)
    assert bool(model.passes % 1) == is_warm
    a = x - x.mean(axis=0, dtype=float)
    expected = np.linalg.eigvalsh(a.T @ a)[::-1][:5] / (len(a) - 1)
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-5)
    assert np.square(model.components[:, 20:]).sum() > 0.99


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("multiplicity", [33, 60])
def test_pve_target_handles_repeated_eigenvalue(solver, multiplicity):
    """The covariance and the Gram matrix are large enough to be iterated on."""
    x = make_exact_spectrum(900, 800, np.repeat([1, 0.49], [multiplicity, 60]))
    model, expected = (
        streampca.fit(x, 0.5, solver=solver),
        compute_svd_variances(a := preprocess(x)),
    )
    assert model.n_components == 1 + np.argmax(expected.cumsum() >= 0.5 * expected.sum())
    assert_matches_svd(model, a)
