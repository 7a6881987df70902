"""Choosing the number of components by a PVE target or the elbow, and truncating a model."""

import numpy as np
import pytest

import streampca
from tests.conftest import SOLVERS
from tests.reference import (
    assert_matches_svd,
    make_exact_spectrum,
    make_factor_data,
    preprocess,
)

parametrize_solver = pytest.mark.parametrize("solver", SOLVERS)


@parametrize_solver
def test_pve_target_selects_the_smallest_sufficient_count(solver):
    x = make_exact_spectrum(50, 4, [4, 3, 2, 1])
    for target, count in ((0.85, 3), (0.9, 3), (0.4, 1), (0.999, 4)):
        assert streampca.fit(x, target, solver=solver).n_components == count
    assert streampca.fit(x, 0.85, solver=solver).evaluate(x).pve == pytest.approx(0.9)


def test_randomized_solver_grows_its_subspace_for_a_pve_target():
    spectrum = 1 / np.arange(1, 301)
    model = streampca.fit(x := make_exact_spectrum(700, 600, spectrum), 0.85, solver="randomized")
    assert model.n_components == np.argmax(spectrum.cumsum() >= 0.85 * spectrum.sum()) + 1 > 100
    assert_matches_svd(model, preprocess(x))
    assert model.passes <= 10


@parametrize_solver
@pytest.mark.parametrize("spectrum", [[5.0] * 3, [50, 20, 10, 5, 3, 2, 1], np.linspace(9, 3, 24)])
def test_elbow_finds_the_rank_of_a_noisy_signal(solver, spectrum):
    x = make_factor_data(600, 150, spectrum, noise=0.2)
    assert streampca.fit(x, "elbow", solver=solver).n_components == len(spectrum)


@parametrize_solver
@pytest.mark.parametrize(
    ("spectrum", "count"),
    [
        ([207, 71, 41, 40, 40, 39, 39, 38, 38, 37, *np.linspace(12, 9, 60)], 2),
        ([3.0] * 70, 1),
        (np.linspace(3, 2.5, 70), 1),
        ([9, 6, *[1] * 60], 2),
        ([25_000, *np.linspace(11_000, 9_000, 9), *[2] * 50], 10),
    ],
    ids=["stepped noise", "tie", "slow decay", "plateau", "clusters above a gap"],
)
def test_elbow_stops_at_the_first_plateau(solver, spectrum, count):
    x = make_exact_spectrum(200, 70, spectrum).astype("f4")
    assert streampca.fit(x, "elbow", solver=solver).n_components == count


def test_elbow_finds_two_sources_in_poisson_noise():
    rng = np.random.default_rng(0)
    rates = np.repeat([40.0, 8.0], [10, 90])
    sources = rng.uniform(-1, 1, (20_000, 2)) * [22, 9.6] @ np.eye(2, 100)
    assert streampca.fit(rng.poisson(rates + sources), "elbow").n_components == 2


def test_truncate_matches_a_fit_with_fewer_components():
    x = make_exact_spectrum(50, 6, [4, 3, 2, 1])
    model = streampca.fit(x, 4, whiten=True)
    for n_components in (2, 0.65):
        np.testing.assert_allclose(
            model.truncate(n_components).transform(x), streampca.fit(x, 2, whiten=True).transform(x)
        )
    assert model.evaluate(x, n_components=1).pve == pytest.approx(0.4)
    with pytest.raises(streampca.OptionError, match="has 4 components"):
        model.truncate(5)


@parametrize_solver
def test_near_ties_lists_close_eigenvalues(solver):
    model = streampca.fit(make_exact_spectrum(80, 40, [9, 5, 4.999, 3, 1, 1]), 5, solver=solver)
    assert model.near_ties == [[1, 2], [4, 5]]
    assert "near-tied" in repr(model)
