"""`update` identifies a counted file by the digest of its values."""

import json
import os
import shutil
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import anndata
import numpy as np
import pytest
import scipy.sparse

import streampca
from tests import stores
from tests.conftest import force_large_job
from tests.local_cluster import start_local_cluster
from tests.read_recorder import record_reads
from tests.reference import assert_matches_svd, make_counts, make_factor_data, preprocess

TALL = make_factor_data(9000, 32)  # format 1 saw only rows 0:2048, 3476:5524 and 6952:9000


def fit_updatable(data):
    return streampca.fit(data, 2, updatable=True)


def get_digest(data):
    return fit_updatable(data).history.files[0]["digest"]


def mix_bits(value):
    word = (value + 1) * 0x9E3779B97F4A7C15 % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def compute_reference_digest(x):
    total = 0
    for i, row in enumerate(x.tolist()):
        words = struct.unpack(f"{len(row)}Q", struct.pack(f"{len(row)}d", *row))
        row_hash = sum((w ^ w >> 32) * (mix_bits(j) | 1) for j, w in enumerate(words))
        total += mix_bits((row_hash + mix_bits(i)) % 2**64)
    return f"{total % 2**64:016x}"


@pytest.mark.parametrize("source_type", ["npy", "hdf5 gzip", "zarr", "h5ad csr", "h5ad csc"])
def test_digest_depends_only_on_values(source_type):
    x = make_counts(60, 40)
    name = stores.SOURCES[source_type](x)
    with force_large_job():
        assert get_digest(name) == compute_reference_digest(x)
    assert (
        get_digest(name)
        == get_digest(stores.write_npy(x.astype("i2"), "i.npy"))
        == compute_reference_digest(x)
    )


def test_digest_detects_permutations_and_small_edits():
    x = make_counts(20, 8) + 1.0
    signs, perturbed = x.copy(), x.copy()
    signs[3, :2] *= -1
    perturbed[7, 7] = np.nextafter(x[7, 7], 0)
    variants = [x, x[::-1], x[:, ::-1], -x, signs, perturbed]
    assert len({get_digest(stores.write_npy(variant)) for variant in variants}) == len(variants)


def edit_between_windows(x):
    x = x.copy()
    x[2500:3000] += make_factor_data(500, 32)
    return x


def test_update_distinguishes_new_edited_copied_and_touched_files():
    model = fit_updatable(stores.write_npy(TALL, "a.npy"))
    with record_reads() as read_calls:
        assert model.update("a.npy") is model
    assert not read_calls
    os.utime("a.npy")
    assert model.update(["a.npy", stores.write_hdf5(TALL)]) is model
    model = model.update(
        [
            "a.npy",
            stores.write_npy(edit_between_windows(TALL), "b.npy"),
            shutil.copy("b.npy", "c.npy"),
        ]
    )
    assert_matches_svd(model, preprocess(np.vstack([TALL, edit_between_windows(TALL)])))
    with record_reads() as read_calls:
        assert model.update(["a.npy", "b.npy"]) is model
    assert not read_calls
    original_stat = os.stat("a.npy")
    np.save("a.npy", edit_between_windows(edit_between_windows(TALL)))
    os.utime("a.npy", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    with pytest.raises(streampca.InputError, match="has changed"):
        model.update("a.npy")


def test_constant_files_are_matched_only_by_path():
    constant_files = [stores.write_npy(np.zeros((5, 32)), name) for name in ("a.npy", "b.npy")]
    model = (
        fit_updatable(stores.write_npy(TALL[:10])).update(constant_files[0]).update(constant_files)
    )
    assert model.n_samples == 20


def create_format_1_model(x, name):
    """Return a model of one file, with the manifest entry of format 1."""
    model = fit_updatable(stores.write_npy(x, name))
    crc = zlib.crc32(repr(x.shape).encode())
    for top in (0, 3476, 6952):
        crc = zlib.crc32(x[top : top + 2048].tobytes(), crc)
    entry = {
        k: v for k, v in model.history.files[0].items() if k not in ("digest", "constant", "stamp")
    }
    entry |= {"signature": f"{crc:08x}", "saved_ns": os.stat(name).st_mtime_ns}
    return replace(model, history=replace(model.history, files=[entry]))


def test_format_1_counts_no_file_twice():
    model = create_format_1_model(TALL, "a.npy")
    assert model.update("a.npy") is model.update(shutil.copy("a.npy", "copy.npy")) is model
    updated = model.update(["copy.npy", "a.npy", stores.write_npy(TALL[:9] + 1, "b.npy")])
    assert updated.n_samples == 9009 and updated.history.files[0]["digest"] == get_digest("a.npy")
    assert "signature" in model.history.files[0]
    os.remove("a.npy")
    assert model.update("copy.npy") is model
    with pytest.raises(streampca.InputError, match="has changed"):
        model.update(stores.write_npy(TALL + 1, "a.npy"))


def test_format_1_detects_edit_from_moments():
    model = create_format_1_model(TALL + 1e9, "a.npy")
    with force_large_job(500, 100):
        assert model.update(["a.npy", "a.npy"]) is model
    with pytest.raises(streampca.InputError, match="means or variances"):
        model.update(stores.write_npy(edit_between_windows(TALL + 1e9), "a.npy"))


def test_format_1_skips_no_file_that_only_shares_its_signature():
    first = edit_between_windows(np.tile(np.arange(32.0), (9000, 1)))
    model, second = (
        create_format_1_model(first, "a.npy"),
        stores.write_npy(edit_between_windows(first), "b.npy"),
    )
    assert_matches_svd(
        model.update(second), preprocess(np.vstack([first, edit_between_windows(first)]))
    )
    os.remove("a.npy")
    with pytest.raises(streampca.InputError, match=r"Cannot tell whether b\.npy is new"):
        model.update(second)


@pytest.mark.parametrize("option", ["sample_weight", "select_samples"])
def test_format_1_comparison_ignores_update_vectors(option):
    model, count = create_format_1_model(TALL, "a.npy"), len(TALL) + 50
    files = [
        stores.write_npy(edit_between_windows(TALL), "b.npy"),
        stores.write_npy(TALL[:50] + 1, "c.npy"),
    ]
    updated = model.update(files, **{option: np.ones(count, bool)})
    assert updated.n_samples == len(TALL) + count


def test_format_1_detects_edit_in_renamed_file():
    model = create_format_1_model(TALL, "a.npy")
    os.remove("a.npy")
    with pytest.raises(streampca.InputError, match="means or variances"):
        model.update(stores.write_npy(edit_between_windows(TALL), "b.npy"))


@pytest.mark.parametrize("bits", [0xFFF8 << 48, (0x7FF8 << 48) + 1954])
def test_digest_ignores_nan_payload(bits):
    x = TALL[:50].copy()
    x[5, 3] = np.nan
    model = streampca.fit(stores.write_npy(x, "a.npy"), 2, updatable=True, missing="drop-samples")
    x.view("u8")[5, 3] = bits
    assert model.update(stores.write_npy(x, "b.npy")) is model


@pytest.mark.parametrize("order", ["C", "F"])
def test_update_rejects_overlapping_memory_map_slices(order):
    np.save("a.npy", np.asarray(TALL, order=order))
    mapped = np.load("a.npy", mmap_mode="r")
    model = fit_updatable([mapped[:3000], mapped[6000:]])
    for overlapping in (mapped[2999:6000], mapped, "a.npy"):
        with pytest.raises(streampca.InputError, match="counted already"):
            model.update(overlapping)
    assert model.update(mapped[:3000]) is model
    model.save("model.zarr")
    assert_matches_svd(streampca.load("model.zarr").update(mapped[3000:6000]), preprocess(TALL))


def test_update_rejects_overlapping_anndata_views():
    x = make_counts(60, 32)
    anndata.AnnData(scipy.sparse.csr_matrix(x)).write_h5ad("x.h5ad")
    cells = anndata.read_h5ad("x.h5ad", backed="r")
    full_model, even_model = fit_updatable("x.h5ad"), fit_updatable(cells[::2])
    for model, overlapping in (
        (full_model, cells[:20]),
        (even_model, cells[:20]),
        (even_model, "x.h5ad"),
    ):
        with pytest.raises(streampca.InputError, match="counted already"):
            model.update(overlapping)
    assert full_model.update(cells[:]) is full_model
    assert_matches_svd(even_model.update(cells[1::2]), preprocess(x))


@pytest.mark.parametrize("name", ["a.npy", "moved.npy"])
def test_format_1_rejects_newer_file_without_moment_check(name):
    model = create_format_1_model(TALL, "a.npy").update(stores.write_npy(TALL[:9] + 1, "b.npy"))
    os.rename("a.npy", name)
    assert model.update(name) is model
    mtime = os.stat(name).st_mtime + 1
    os.utime(name, (mtime, mtime))
    assert model.update([name, "b.npy"]) is model
    os.utime(stores.write_npy(edit_between_windows(TALL), name), (mtime, mtime))
    with pytest.raises(streampca.InputError, match="Give all the counted files"):
        model.update(name)


def test_format_1_save_time_is_preserved():
    model = create_format_1_model(TALL, "a.npy")
    path = model.save("old.zarr")
    for name in (".zattrs", ".zmetadata"):
        text = (path / name).read_text()
        assert r"\"format\": 3" in text
        (path / name).write_text(text.replace(r"\"format\": 3", r"\"format\": 1"))
    os.utime("old.zarr/.zattrs", ns=(10**18, 10**18))
    streampca.load("old.zarr").save("new.zarr")
    assert {entry["saved_ns"] for entry in streampca.load("new.zarr").history.files} == {10**18}


def test_cluster_workers_compute_digests():
    model, x = fit_updatable(stores.write_npy(TALL[:50], "a.npy")), make_counts(60, 32)
    with start_local_cluster() as client, force_large_job():
        model = model.update(["a.npy", stores.write_hdf5(x)], scheduler=client)
        scores = client.compute(model.transform("x.h5")).result()
    assert model.history.files[1]["digest"] == compute_reference_digest(x)
    np.testing.assert_allclose(scores, model.transform(x), atol=1e-4)


def test_updatable_fit_computes_digests_in_one_pass():
    x = make_factor_data(90, 7)
    paths = [stores.write_npy(block, f"{index}.npy") for index, block in enumerate(np.split(x, 3))]
    model = streampca.fit(paths, 2, updatable=True)
    assert model.passes == 1
    assert model.update(stores.write_hdf5(x[30:60], "copy.h5")).n_samples == 90


def test_update_command_equals_a_refit_and_counts_no_file_twice(shell):
    x = make_factor_data(103, 12, offset=1e7)
    for index, block in enumerate(np.array_split(x, 3)):
        stores.write_hdf5(block, f"d{index}.h5")
    shell("fit", "d0.h5", "-k", 4, "--scale", "--updatable", "--out", "run")
    shell("update", "run", "d0.h5", "d1.h5", "./d1.h5")
    shutil.copy("d1.h5", "d1 copy.h5")
    summary = json.loads(shell("update", "run", "d*.h5", "--json").out)
    assert (summary["n_samples"], len(summary["already_counted"])) == (103, 3)
    assert "Nothing is new" in shell("update", "run", "d2.h5").out
    stores.write_hdf5(x[:40] + 1, "d0.h5")
    assert "has changed" in shell("update", "run", "d0.h5", status=2).err
    assert_matches_svd(streampca.load("run"), preprocess(x, scale=True), tol=1e-9)
    assert sorted(path.name for path in Path("run").iterdir()) == [
        "model.zarr",
        "report.html",
        "summary.json",
    ]
    with pytest.raises(streampca.OptionError, match="updatable"):
        streampca.fit(x, 2).update(x)
