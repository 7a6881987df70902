"""`select_samples` and `select_features`: label files, and which values are read."""

from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import streampca
from streampca.errors import OptionError
from streampca.readers.filesystems.local import LocalFiles
from tests import reference
from tests.conftest import STRATEGIES, force_large_job

VALUES = reference.make_factor_data(400, 600)
COLUMNS = np.array([3, 4, 17, 250, 251, 259, 598])


def write_bed(prefix, dosages, first_variant=0):
    codes = np.array([3, 2, 0], "u1")[dosages].T.reshape(dosages.shape[1], -1, 4)
    packed = np.bitwise_or.reduce(codes << np.array([0, 2, 4, 6], "u1"), axis=2)
    Path(f"{prefix}.bed").write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
    variants = range(first_variant, first_variant + dosages.shape[1])
    Path(f"{prefix}.bim").write_text("".join(f"1 rs{i} 0 {i + 1} A G\n" for i in variants))
    people = range(len(dosages))
    Path(f"{prefix}.fam").write_text("".join(f"F{i // 20} I{i % 20} 0 0 1 -9\n" for i in people))


def check_commands(data, values, columns, **options):
    """Compare fit, evaluate and transform on `data` with a reference on `values[:, columns]`."""
    model = streampca.fit(data, 2, select_features=columns, **options)
    centered = reference.center_columns(values[:, columns].astype(float))
    expected = reference.compute_svd_variances(centered)[:2]
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-4)
    assert model.components.shape == (2, values.shape[1])
    assert not np.delete(model.components, columns, axis=1).any()
    scores = centered @ model.components[:, columns].T
    np.testing.assert_allclose(model.transform(data), scores, atol=1e-4 * abs(scores).max())
    model.evaluate(data)


@pytest.mark.parametrize("path", ["x.h5", "x.zarr", "x?.h5"])
def test_select_features_reads_only_selected_chunks(path, monkeypatch):
    zarr.create_array("x.zarr", data=VALUES, chunks=(100, 10))
    for name, rows in [("x", VALUES), ("x1", VALUES[:150]), ("x2", VALUES[150:])]:
        with h5py.File(f"{name}.h5", "w") as file:
            file.create_dataset("x", data=rows, chunks=(100, 10), compression="gzip")
    reader_type = type(streampca.open(path).selected_inputs[0].source.reader)
    chunk_columns, read_into = set(), reader_type.read_into

    def record_read(reader, region, out, buffer_pool):
        chunk_columns.update(np.arange(region[1].start, region[1].stop) // 10)
        read_into(reader, region, out, buffer_pool)

    monkeypatch.setattr(reader_type, "read_into", record_read)
    check_commands(path, VALUES, COLUMNS)
    assert chunk_columns == set(COLUMNS // 10)


@pytest.mark.parametrize("path", ["x.npy", "all.bed", "chr?.bed"])
def test_select_features_reads_only_selected_byte_ranges(path, monkeypatch):
    dosages = np.random.default_rng(0).binomial(2, 0.4, (600, 600))
    np.save("x.npy", np.asfortranarray(dosages, "f4"))
    write_bed("all", dosages)
    write_bed("chr1", dosages[:, :255])
    write_bed("chr2", dosages[:, 255:], first_variant=255)
    column_bytes = 2400 if path == "x.npy" else 150
    ranges, read_runs = set(), LocalFiles.read_runs

    def record_runs(files, file_path, starts, out, buffer_pool):
        for start in starts.tolist():
            offsets = range(start, start + out.shape[1])
            ranges.update((file_path, offset) for offset in offsets)
        read_runs(files, file_path, starts, out, buffer_pool)

    monkeypatch.setattr(LocalFiles, "read_runs", record_runs)
    check_commands(path, dosages, COLUMNS, concat="features" if "?" in path else None)
    assert len(ranges) == len(COLUMNS) * column_bytes


def test_select_features_computes_only_selected_dask_blocks():
    computed = set()

    def record_block(block, block_id):
        computed.add(block_id[1])
        return block

    data = da.from_array(VALUES, (200, 50)).map_blocks(record_block, meta=VALUES[:0])
    check_commands(data, VALUES, COLUMNS)
    assert computed == set(COLUMNS // 50)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_every_solver_fits_selected_cells_of_joined_variables(strategy):
    grids = VALUES[:60].reshape(60, 2, 15, 20).copy()
    grids[:, 0, 0, 4] = np.nan  # a selected feature that is always missing
    dims = ("time", "y", "x")
    data = xr.Dataset({"u": (dims, grids[:, 0]), "v": (dims, grids[:, 1])}).chunk(time=30, y=5)
    with force_large_job(strategies=[strategy]):
        model = streampca.fit(data, 2, dataset="u,v", select_features=COLUMNS)
    used = COLUMNS[COLUMNS != 4]
    expected = reference.compute_svd_variances(reference.center_columns(VALUES[:60, used]))[:2]
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-4)
    assert np.flatnonzero(model.components[0]).tolist() == used.tolist()


def test_select_features_after_select_on_table_and_array():
    frame = pd.DataFrame(VALUES[:, :40]).add_prefix("c")
    frame.to_parquet("x.parquet")
    np.save("x.npy", np.asfortranarray(VALUES))
    expected = reference.compute_svd_variances(reference.center_columns(VALUES[:, [2, 8, 38]]))[:2]
    for data, select in [("x.npy", "feature=::2"), ("x.parquet", {"column": frame.columns[::2]})]:
        labels = [1, 4, 19] if data == "x.npy" else ["c2", "c8", "c38"]
        model = streampca.fit(data, 2, select=select, select_features=labels)
        np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-4)


def test_normalize_l2_uses_unselected_features():
    np.save("x.npy", np.asfortranarray(VALUES))
    model = streampca.fit("x.npy", 2, select_features=COLUMNS, normalize_l2=True)
    normalized = VALUES / np.linalg.norm(VALUES, axis=1, keepdims=True)
    expected = reference.compute_svd_variances(reference.center_columns(normalized[:, COLUMNS]))[:2]
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-4)


def test_infinite_value_error_names_stored_column():
    values = VALUES.copy()
    values[5, 250] = np.inf
    np.save("x.npy", np.asfortranarray(values))
    with pytest.raises(streampca.InputError, match="column 250"):
        streampca.fit("x.npy", 2, select_features=COLUMNS)


def test_cli_scores_and_evaluates_selected_features(shell):
    np.save("x.npy", np.asfortranarray(VALUES))
    text = ",".join(map(str, COLUMNS))
    shell("fit", "x.npy", "--select-features", text, "-k", 2, "--out", "run", "--scores", "s.npy")
    model = streampca.load("run")
    expected = reference.center_columns(VALUES[:, COLUMNS]) @ model.components[:, COLUMNS].T
    np.testing.assert_allclose(np.load("s.npy"), expected, atol=1e-4 * abs(expected).max())


def test_label_file_with_any_suffix_and_coordinate_header():
    dosages = np.random.default_rng(0).binomial(2, 0.4, (40, 30))
    write_bed("cohort", dosages)
    Path("ld.prune.in").write_text("".join(f"rs{i}\n" for i in range(0, 30, 3)))
    Path("king.in.id").write_text("#FID\tIID\n" + "".join(f"F1\tI{i}\n" for i in range(12)))
    options = {"select_features": "ld.prune.in", "select_samples": "king.in.id"}
    model = streampca.fit("cohort.bed", 2, **options)
    expected = reference.compute_svd_variances(
        reference.center_columns(dosages[20:32, ::3].astype(float))
    )[:2]
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-4)
    Path("keep.txt").write_text("#FID\tIID\nF0\tI1\nF0\tI2\nF0\tI3\n")
    assert streampca.fit("cohort.bed", 2, select_samples="keep.txt").n_samples == 3
    Path("keep.txt").write_text("IID\tkeep\nI1\ttrue\nI2\tfalse\n")
    with pytest.raises(OptionError, match="several columns in line 1"):
        streampca.fit("cohort.bed", 2, select_samples="keep.txt")


def test_table_column_lists_labels_unless_it_repeats_one():
    frame = pd.DataFrame(VALUES[:20, :4], [f"s{i}" for i in range(20)], list("abcd"))
    Path("keep.csv").write_text("name,group\ns3,a\ns5,a\ns9,b\ns11,b\n")
    model = streampca.fit(frame, 2, select_samples="keep.csv:name")
    reference.assert_matches_svd(model, reference.center_columns(VALUES[[3, 5, 9, 11], :4]))
    with pytest.raises(OptionError, match="needs numbers"):
        streampca.fit(frame, 2, select_samples="keep.csv:group")


def test_label_in_several_inputs_warns():
    barcodes = [f"BC{i}" for i in range(10)]
    frames = [pd.DataFrame(VALUES[i : i + 10, :4], barcodes, list("abcd")) for i in (0, 10)]
    with pytest.warns(streampca.StreamPCAWarning) as records:
        model = streampca.fit(frames, 2, select_samples=barcodes[:4])
    assert model.n_samples == 8
    assert any("4 labels select 8 samples" in str(record.message) for record in records)
