"""Fingerprints and updates of an input that joins several files along the features."""

import os

import h5py
import numpy as np
import pytest

import streampca
from tests import stores
from tests.reference import assert_matches_svd, make_factor_data, preprocess
from tests.sources import open_counting

X = make_factor_data(90, 12)


def write_halves(values, suffix=""):
    return [
        stores.write_npy(half, f"{name}{suffix}.npy")
        for name, half in zip("ab", np.hsplit(values, 2), strict=True)
    ]


def write_link(name, target):
    with h5py.File(name, "w") as file:
        file["x"] = h5py.ExternalLink(target, "x")
    return name


@pytest.mark.parametrize("changed_index", [0, 1])
def test_change_to_any_member_changes_fingerprint_and_fails_lazy_result(changed_index):
    paths = write_halves(X)
    before = streampca.open(paths, concat="features").fingerprint
    scores = streampca.fit(paths, 2, concat="features").transform(paths)
    os.replace(stores.write_npy(2 * X[:, :6], "new.npy"), paths[changed_index])
    assert streampca.open(paths, concat="features").fingerprint != before
    with pytest.raises(streampca.StorageError, match=f"{paths[changed_index]} has changed"):
        scores.compute()


def test_relinked_second_member_fails_running_job():
    paths = [
        stores.write_hdf5(X[:, :6], "a.h5"),
        write_link("b.h5", stores.write_hdf5(X[:, 6:], "old.h5")),
    ]
    stores.write_hdf5(2 * X[:, 6:], "new.h5")
    handle, _ = open_counting(paths, 1, lambda: write_link("b.h5", "new.h5"), concat="features")
    with pytest.raises(streampca.StorageError, match="changed while"):
        streampca.fit(handle, 2)


def test_file_joined_with_array_is_not_verifiable():
    paths = write_halves(X)
    assert streampca.open(paths, concat="features").is_verifiable
    assert not streampca.open([paths[0], X[:, 6:]], concat="features").is_verifiable


def test_summary_names_all_members():
    (entry,) = streampca.fit(write_halves(X), 2, concat="features").summary()["inputs"]
    assert [member["file"] for member in entry["joined"]] == ["a.npy", "b.npy"]
    assert (entry["first_row"], entry["rows"]) == (0, 90)


def test_update_counts_no_member_twice():
    first, second = write_halves(X[:45], "1"), write_halves(X[45:], "2")
    streampca.fit(first, 2, concat="features", updatable=True).save("model.zarr")
    model = streampca.load("model.zarr")
    assert model.update(first) is model.update(write_halves(X[:45], "copy")) is model
    assert_matches_svd(model.update(second), preprocess(X))
    with pytest.raises(streampca.InputError, match=r"b1\.npy that were counted already"):
        model.update([second[0], first[1]])
    stores.write_npy(2 * X[:45, 6:], first[1])
    with pytest.raises(streampca.InputError, match=r"a1\.npy or b1\.npy has changed"):
        model.update(first)
