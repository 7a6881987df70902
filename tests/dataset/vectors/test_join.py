"""Tests of `join_vector`, through the options and functions that use it."""

import cProfile
import pstats
import tracemalloc

import anndata
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import streampca
from streampca import OptionError
from streampca.dataset.vectors.covariates import read_groups
from streampca.dataset.vectors.vectors import resolve_vector
from streampca.model.evaluating.coloring import read_colors
from streampca.options import Options
from streampca.preprocessing.job import Job

ROW_COUNT = 30
VALUES = np.random.default_rng(0).normal(size=(ROW_COUNT, 4))
NAMES = [f"s{index}" for index in range(ROW_COUNT + 6)]
METADATA = pd.DataFrame(
    {"batch": list("aabbbc") * 6, "weight": np.arange(1.0, len(NAMES) + 1)}, NAMES
)
EXPECTED = METADATA[:ROW_COUNT]
SHUFFLED = METADATA.sample(frac=1, random_state=0)
FRAME = pd.DataFrame(VALUES, EXPECTED.index, list("wxyz"))


def join_weights(data, value, **options):
    return resolve_vector(
        streampca.open(data, **options), "sample_weight", value, samples=True
    ).tolist()


def join_groups(data, value, **options):
    groups = read_groups(streampca.open(data, **options), "center_by", value)
    return [groups.names[code] for code in groups.codes]


def join_multiplier(data, value, **options):
    dataset = streampca.open(data, **options)
    actual = resolve_vector(dataset, "feature_multiplier", value, samples=False)
    return actual.reshape(dataset.feature_shape)


def write_metadata(table, filename):
    """Write `table`, and return the prefix of a reference to one of its columns."""
    stem, suffix = filename.split(".")
    if stem != "index":
        table = table.rename_axis(stem).reset_index()
    if suffix == "csv":
        table.to_csv(filename, index=stem == "index")
    elif suffix == "parquet":
        table.to_parquet(filename)
    elif suffix == "h5ad":
        anndata.AnnData(obs=table).write_h5ad(filename)
        return f"{filename}:obs/"
    else:
        dataset = xr.Dataset(
            {name: ("cell", np.array(list(column))) for name, column in table.items()},
            {"cell": list(table.index)},
        )
        dataset.to_netcdf(filename) if suffix == "nc" else dataset.to_zarr(filename, zarr_format=2)
    return f"{filename}:"


@pytest.mark.parametrize(
    "filename",
    [
        *(f"index.{suffix}" for suffix in ("csv", "parquet", "h5ad", "nc", "zarr")),
        *("sample.csv", "sample.parquet", "barcode.csv"),
    ],
)
@pytest.mark.parametrize("data", [FRAME, anndata.AnnData(FRAME)], ids=["frame", "anndata"])
def test_file_with_shuffled_extra_rows_is_joined_by_label(data, filename):
    prefix = write_metadata(SHUFFLED, filename)
    assert join_groups(data, f"{prefix}batch") == list(EXPECTED.batch)
    assert join_weights(data, f"{prefix}weight") == list(EXPECTED.weight)


def test_text_only_table_is_joined_by_index():
    SHUFFLED[["batch"]].to_parquet("metadata.parquet")
    assert join_groups(FRAME, "metadata.parquet:batch") == list(EXPECTED.batch)


@pytest.mark.parametrize(
    "create_vector",
    [
        lambda series: series,
        lambda series: series.to_frame(),
        lambda series: series.rename_axis("sample").reset_index(),
        lambda series: pa.table({"sample": list(series.index), "value": list(series)}),
        lambda series: pl.DataFrame({"cell_id": list(series.index), "value": list(series)}),
        lambda series: xr.DataArray(list(series), {"cell": list(series.index)}, "cell"),
    ],
    ids=["series", "frame", "frame_with_key", "arrow", "polars", "xarray"],
)
def test_object_with_shuffled_extra_rows_is_joined_by_label(create_vector):
    assert join_groups(FRAME, create_vector(SHUFFLED.batch)) == list(EXPECTED.batch)
    assert join_weights(FRAME, create_vector(SHUFFLED.weight)) == list(EXPECTED.weight)


def test_fit_and_transform_with_shuffled_metadata_match_reference():
    SHUFFLED.to_csv("metadata.csv")
    options = {"center_by": "metadata.csv:batch", "regress_out": "metadata.csv:weight"}
    design = np.column_stack([pd.get_dummies(EXPECTED.batch), EXPECTED.weight]).astype(float)
    residuals = VALUES - design @ np.linalg.lstsq(design, VALUES)[0]
    model = streampca.fit([FRAME[:10], FRAME[10:]], 2, **options)
    expected = np.linalg.eigvalsh(np.cov(residuals.T))[:1:-1]
    np.testing.assert_allclose(model.explained_variance, expected)
    scores = model.transform(FRAME[::-2], **options)
    np.testing.assert_allclose(scores, residuals[::-2] @ model.components.T, atol=1e-9)


def test_estimator_joins_center_by_series_to_a_frame_by_label():
    estimator = streampca.PCA(2, center_by=SHUFFLED.batch)
    scores = estimator.fit_transform(FRAME)
    residuals = (FRAME - FRAME.groupby(EXPECTED.batch).transform("mean")).to_numpy()
    np.testing.assert_allclose(scores, residuals @ estimator.components_.T, atol=1e-9)


@pytest.mark.parametrize("filename", ["index.csv", "sample.csv", "barcode.csv"])
def test_missing_or_repeated_key_is_refused_by_name(filename):
    prefix = write_metadata(SHUFFLED.drop("s7"), filename)
    with pytest.raises(OptionError, match="center_by lacks 1 of the data's labels, such as s7"):
        streampca.fit(FRAME, 1, center_by=f"{prefix}batch")
    write_metadata(pd.concat([SHUFFLED, SHUFFLED.loc[["s33", "s4"]]]), filename)
    with pytest.raises(OptionError, match="center_by has the label s4 more than once"):
        streampca.fit(FRAME, 1, center_by=f"{prefix}batch")


def test_table_with_other_labels_is_refused_despite_equal_length():
    EXPECTED.rename(index=str.upper).to_csv("metadata.csv")
    with pytest.raises(OptionError, match="lacks 30 of the data's labels"):
        join_groups(FRAME, "metadata.csv:batch")


@pytest.mark.parametrize(
    "selection", [{"select_samples": "10:"}, {"select": {"sample": NAMES[10:ROW_COUNT]}}]
)
def test_excluded_samples_need_no_key(selection):
    SHUFFLED.drop(NAMES[:10]).to_csv("metadata.csv")
    options = {"center_by": "batch", "regress_out": "weight", "sample_weight": "weight"}
    references = {option: f"metadata.csv:{name}" for option, name in options.items()}
    arrays = {option: EXPECTED[name].to_numpy()[10:] for option, name in options.items()}
    actual = streampca.fit(FRAME, 2, **selection, **references)
    expected = streampca.fit(VALUES[10:], 2, **arrays)
    np.testing.assert_allclose(actual.explained_variance, expected.explained_variance)


def test_excluded_features_need_no_key():
    factors = pd.Series([3.0, 2.0], ["z", "x"])
    model = streampca.fit(FRAME, 2, select_features=["x", "z"], feature_multiplier=factors)
    expected = np.linalg.eigvalsh(np.cov((VALUES[:, [1, 3]] * [2, 3]).T))[::-1]
    np.testing.assert_allclose(model.explained_variance, expected)


def test_color_by_is_joined_by_label_for_selected_samples():
    SHUFFLED.drop(NAMES[:10]).to_csv("metadata.csv")
    job = Job.open(FRAME, Options(select_samples="10:"))
    colors = read_colors(job, "metadata.csv:batch", np.arange(10, ROW_COUNT))
    assert [colors.categories[code] for code in colors.values] == list(EXPECTED.batch[10:])


def test_repeated_data_labels_share_a_row_or_follow_an_identical_index():
    frame = pd.DataFrame(VALUES[:4], ["a", "b", "a", "c"]).assign(year=[1, 2, 2, 2])
    assert join_weights(frame, pd.Series([3, 2, 1], ["c", "b", "a"])) == [1, 2, 1, 3]
    per_row = pd.Series([1, 2, 3, 4], frame.index.copy())
    assert join_weights(frame, per_row) == [1, 2, 3, 4]
    assert join_weights(frame, per_row, select={"year": 2}) == [2, 3, 4]
    with pytest.raises(OptionError, match="label a more than once"):
        join_weights(frame, per_row[::-1])


@pytest.mark.parametrize(
    ("labels", "keys"),
    [
        (["7", "10", "9"], [9, 7, 10]),
        (["007", "010", "009"], [9, 7, 10]),
        ([7, 10, 9], ["009", "7", "10"]),
        (["7", "10", "9"], [9.0, 7.0, 10.0]),
        ([2**60 + 1, 2**60 + 2, 2**60], [2**60, 2**60 + 1, 2**60 + 2]),
        ([10**9 + 1, 10**9 + 2, 10**9], [1e9, 1e9 + 1, 1e9 + 2]),
    ],
)
def test_integer_identifiers_match_across_types(labels, keys):
    assert join_weights(pd.DataFrame(VALUES[:3], labels), pd.Series([3, 1, 2], keys)) == [1, 2, 3]


def test_key_column_is_found_by_sample_labels_or_index_name():
    frame = pd.DataFrame(VALUES[:3], columns=list("wxyz")).assign(patient=[70, 50, 60])
    frame.set_index("patient").to_parquet("data.parquet")
    pd.DataFrame({"weight": [2, 3, 1], "patient": [50, 60, 70]}).to_csv("w.csv", index=False)
    assert join_weights(frame, "w.csv:weight", sample_labels="patient") == [1, 2, 3]
    assert join_weights(frame.set_index("patient"), "w.csv:weight") == [1, 2, 3]
    assert join_weights("data.parquet", "w.csv:weight") == [1, 2, 3]


def test_text_column_of_unlabeled_data_is_a_key():
    FRAME.assign(site="x").rename_axis("name").reset_index().to_csv("data.csv", index=False)
    metadata = EXPECTED.rename_axis("name").reset_index().assign(site="x")[::-1]
    metadata[["site", "name", "weight"]].to_csv("metadata.csv", index=False)
    assert join_weights("data.csv", "metadata.csv:weight") == list(EXPECTED.weight)


def test_index_takes_precedence_over_a_column_named_sample():
    SHUFFLED.assign(sample="donor1").to_csv("metadata.csv")
    assert join_weights(FRAME, "metadata.csv:weight") == list(EXPECTED.weight)


def test_undeclared_key_with_two_readings_is_refused():
    table = pd.DataFrame({"tumor": NAMES[:3], "normal": NAMES[2::-1], "weight": [1, 2, 3]})
    table.to_csv("pairs.csv", index=False)
    with pytest.raises(OptionError, match="by tumor or by normal"):
        join_weights(FRAME[:3], "pairs.csv:weight")
    pd.DataFrame({"rank": [3, 1, 2], "weight": [1, 2, 3]}).to_csv("ranks.csv", index=False)
    with pytest.raises(OptionError, match="column rank contains the data's labels"):
        join_weights(pd.DataFrame(VALUES[:3], [1, 2, 3]), "ranks.csv:weight")


def test_position_is_used_where_one_side_has_no_labels():
    EXPECTED[::-1].to_csv("labeled.csv")
    EXPECTED.to_csv("unlabeled.csv", index=False)
    EXPECTED.reset_index(drop=True).to_csv("numbered.csv")
    for data in (VALUES, pd.DataFrame(VALUES), anndata.AnnData(VALUES)):
        assert join_weights(data, "labeled.csv:weight") == list(EXPECTED.weight[::-1])
    for filename in ("unlabeled.csv", "numbered.csv"):
        assert join_weights(FRAME, f"{filename}:weight") == list(EXPECTED.weight)
    frames = [pd.DataFrame(VALUES[:10]), pd.DataFrame(VALUES[10:])]
    assert join_weights(frames, pd.Series(EXPECTED.weight.to_numpy())) == list(EXPECTED.weight)


def test_inputs_with_different_axis_names_are_joined_by_label():
    inputs = [FRAME[:10], anndata.AnnData(FRAME[10:])]
    assert join_weights(inputs, SHUFFLED.weight) == list(EXPECTED.weight)


def test_plink_samples_are_joined_by_iid_and_fid(tmp_path):
    (tmp_path / "g.bed").write_bytes(bytes([0x6C, 0x1B, 0x01, 0b00111000, 0b00001011]))
    (tmp_path / "g.bim").write_text("1 a 0 1 A G\n1 b 0 2 A G\n")
    (tmp_path / "g.fam").write_text("f 11 0 0 1 -9\nf 12 0 0 1 -9\ng 11 0 0 2 -9\n")
    (tmp_path / "w.tsv").write_text("FID\tIID\tweight\ng\t11\t3\nf\t12\t2\nf\t11\t1\n")
    (tmp_path / "iid.tsv").write_text("IID\tweight\n12\t2\n11\t1\n13\t9\n")
    assert join_weights(tmp_path / "g.bed", f"{tmp_path}/w.tsv:weight") == [1, 2, 3]
    assert join_weights(tmp_path / "g.bed", f"{tmp_path}/iid.tsv:weight") == [1, 2, 1]


def test_feature_vectors_are_joined_by_name():
    table = pd.DataFrame({"gene": list("zqyxw"), "factor": [4, 9, 3, 2, 1]})
    table.assign(keep=table.factor % 2 == 0).to_csv("genes.csv", index=False)
    assert join_multiplier(FRAME, "genes.csv:factor").tolist() == [1, 2, 3, 4]
    model = streampca.fit(anndata.AnnData(FRAME), 1, select_features="genes.csv:keep")
    assert model.kept_features.tolist() == [False, True, False, True]
    repeated_names = FRAME.set_axis(["A", "B", "A", "C"], axis=1)
    factors = pd.Series([4, 3, 2, 1], ["C", "A-1", "B", "A"])
    assert join_multiplier(repeated_names, factors).tolist() == [1, 2, 3, 4]


GRID = xr.DataArray(
    np.arange(1.0, 33).reshape(4, 8),
    {"lat": [-10.1, 0.1, 10.1, 20.1], "lon": np.arange(8) * 45.0},
    ("lat", "lon"),
    name="factor",
)
TIMES = pd.date_range("2000", periods=12, freq="MS")
FIELD = xr.DataArray(
    np.random.default_rng(0).normal(size=(12, 3, 8)),
    {"time": TIMES, "lat": GRID.lat[:3], "lon": GRID.lon},
    ("time", "lat", "lon"),
)
GRID_VARIANTS = {
    "superset": GRID,
    "flipped": GRID[::-1],
    "permuted": GRID[[2, 0, 3, 1], [5, 0, 1, 7, 6, 2, 3, 4]],
    "transposed": GRID.T,
    "renamed": GRID.T.rename(lat="latitude", lon="longitude"),
    "float32": GRID.assign_coords(lat=GRID.lat.astype("f4")),
    "signed_longitude": GRID.assign_coords(lon=(GRID.lon + 180) % 360 - 180).sortby("lon"),
    "extra_dimension": GRID.expand_dims(time=TIMES[:1]),
    "series": GRID.to_series()[::-1],
    "table": GRID.to_dataframe().reset_index()[::-1],
}


@pytest.mark.parametrize("grid", GRID_VARIANTS.values(), ids=GRID_VARIANTS)
@pytest.mark.parametrize("longitudes", ["0:360", "-180:180", "-90:90"])
def test_grid_vector_is_joined_by_coordinates(grid, longitudes):
    selection = {"lon": longitudes}
    labels = streampca.open(FIELD, select=selection).features.coordinates["lon"].values
    expected = GRID[:3].sel(lon=labels % 360)
    np.testing.assert_array_equal(join_multiplier(FIELD, grid, select=selection), expected)


def test_vector_along_one_grid_axis_is_joined_and_broadcast():
    zonal = GRID[::-1, 0].drop_vars("lon")
    zonal.to_series().to_csv("zonal.csv")
    for value in (
        zonal,
        zonal.to_series(),
        zonal.to_series().rename_axis(None),
        "zonal.csv:factor",
    ):
        np.testing.assert_array_equal(join_multiplier(FIELD, value), GRID[:3, [0] * 8])


def test_dropped_axis_is_selected_by_label():
    actual = join_multiplier(FIELD, GRID[::-1], select={"lat": 10.1})
    np.testing.assert_array_equal(actual, GRID[2])


def test_grid_vector_with_missing_coordinate_is_refused():
    with pytest.raises(OptionError, match=r"lacks 8 of the data's labels, such as -10.1"):
        join_multiplier(FIELD, GRID[1:])


def test_curvilinear_vector_with_other_coordinates_is_refused():
    latitudes = (("y", "x"), GRID.values)
    data = xr.DataArray(np.ones((5, 4, 8)), {"lat": latitudes}, ("time", "y", "x"))
    factors = xr.DataArray(GRID.values, {"lat": latitudes}, ("y", "x"))
    np.testing.assert_array_equal(join_multiplier(data, factors), GRID)
    with pytest.raises(OptionError, match="other feature labels"):
        join_multiplier(data, factors[::-1])


def test_csv_dates_are_joined_to_a_time_axis():
    dates = pd.date_range("1999", periods=30, freq="MS")
    pd.DataFrame({"date": dates, "nino": np.arange(30.0)})[::-1].to_csv("nino.csv", index=False)
    FIELD.to_netcdf("field.nc")
    assert join_weights("field.nc", "nino.csv:nino") == list(range(12, 24))


def test_unlabeled_array_that_fits_two_orders_is_refused():
    selection = {"lon": "-180:180"}
    with pytest.raises(OptionError, match=r"(?s)two orders.*\[0, 0\].*as stored.*\[0, 5\].*labels"):
        join_multiplier(FIELD, GRID[:3].values, select=selection)
    zonal = GRID[:3, [0] * 8].values  # both orders give the same values
    np.testing.assert_array_equal(join_multiplier(FIELD, zonal, select=selection), zonal)
    actual = join_multiplier(FIELD, GRID[:3].values, select={"lon": "-45:45"})
    np.testing.assert_array_equal(actual, GRID[:3, [7, 0, 1]])


def test_join_memory_does_not_depend_on_label_length():
    row_count = 100_000
    table = pd.DataFrame({"weight": np.arange(row_count, dtype=float)})
    table.index = [f"{index:0>300}x" for index in range(row_count)]
    table.to_parquet("data.parquet", row_group_size=5000)
    table[::-1].to_parquet("metadata.parquet", row_group_size=5000)
    dataset = streampca.open("data.parquet")
    tracemalloc.start()
    try:
        actual = resolve_vector(dataset, "sample_weight", "metadata.parquet:weight", samples=True)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(actual, table.weight)
    assert peak_bytes < 150 * row_count


def test_center_by_file_call_count_is_linear_in_file_count():
    def count_calls(paths):
        with cProfile.Profile() as profile:
            streampca.fit(paths, 1, center_by="file", threads=1)
        return sum(
            entry[1] for key, entry in pstats.Stats(profile).stats.items() if "crc32" in key[2]
        )

    paths = [f"part{index}.npy" for index in range(100)]
    for path in paths:
        np.save(path, VALUES[:3])
    assert count_calls(paths) <= 11 * count_calls(paths[:10])


def test_shared_identifier_ranks_above_an_unnamed_integer_index():
    data = FRAME.rename_axis("sample").reset_index()
    metadata = SHUFFLED[["batch"]].rename_axis("sample").reset_index().sort_values("batch")
    assert join_groups(data, metadata) == list(EXPECTED.batch)
    for offset in (0, 1):
        data.set_axis(data.index + offset).to_csv(f"data{offset}.csv")
        metadata.set_axis(metadata.index + offset).to_csv(f"metadata{offset}.csv")
        actual = join_groups(f"data{offset}.csv", f"metadata{offset}.csv:batch")
        assert actual == list(EXPECTED.batch)
    metadata["sample"] += "-1"
    for value in (metadata, metadata.sort_index(), metadata.set_index("sample").batch):
        with pytest.raises(OptionError, match=r"lacks 30.*key: sample.*by position"):
            join_groups(data, value)


@pytest.mark.parametrize("key", ["barcode", "cell_id"])
@pytest.mark.parametrize("create_table", [pd.DataFrame, pl.DataFrame])
def test_text_key_is_found_by_content_and_refused_without_matches(key, create_table):
    table = create_table({"batch": list(SHUFFLED.batch), key: list(SHUFFLED.index)})
    assert join_groups(FRAME, table) == list(EXPECTED.batch)
    with pytest.raises(OptionError, match=f"lacks 30.*s0-1 .key: {key}.*by position"):
        join_groups(anndata.AnnData(FRAME.rename(index="{}-1".format)), table)


@pytest.mark.parametrize("offset", [pd.DateOffset(years=10), pd.DateOffset(days=14)])
def test_date_column_without_matches_is_refused(offset):
    pd.DataFrame({"date": TIMES + offset, "z": range(12)}).to_csv("z.csv", index=False)
    with pytest.raises(OptionError, match=r"lacks 12 of the data's dates.*key: date"):
        join_weights(FIELD, "z.csv:z")


def test_year_and_month_columns_form_one_key():
    table = pd.DataFrame({"Year": TIMES.year, "month": TIMES.month, "z": range(12)})
    table[::-1].to_csv("z.csv", index=False)
    assert join_weights(FIELD, "z.csv:z") == list(range(12))


def test_grid_table_with_other_column_names_is_joined_by_content():
    table = GRID[:3].rename(lat="y", lon="x").to_dataframe().reset_index()
    table.sample(frac=1, random_state=0).to_csv("grid.csv", index=False)
    np.testing.assert_array_equal(join_multiplier(FIELD, "grid.csv:factor"), GRID[:3])
    table.assign(x=table.x + 1, y=table.y + 1).to_csv("shifted.csv", index=False)
    with pytest.raises(OptionError, match=r"lacks 24.*key: y, x"):
        join_multiplier(FIELD, "shifted.csv:factor")


def write_monthly_means(filename, edge_slice, calendar="standard"):
    """Write the 12 months of 2000, whose times are `edge_slice` of their 13 boundaries."""
    edges = xr.date_range("2000", periods=13, freq="MS", calendar=calendar).values
    variables = {
        "v": (("time", "x"), VALUES[:12]),
        "z": ("time", np.arange(12.0)),
        "bounds": (("time", "edge"), np.column_stack([edges[:-1], edges[1:]])),
    }
    dataset = xr.Dataset(variables, {"time": ("time", edges[edge_slice], {"bounds": "bounds"})})
    dataset.to_netcdf(filename, encoding={"time": {"units": "days since 2000-01-01"}})


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_dates_are_joined_to_the_intervals_that_contain_them(calendar):
    write_monthly_means("end.nc", slice(1, None), calendar)
    write_monthly_means("start.nc", slice(-1), calendar)
    series = pd.Series(np.arange(-12.0, 24), pd.date_range("1999", periods=36, freq="MS"))
    table = pd.DataFrame({"year": series.index.year, "month": series.index.month, "z": series})
    table.to_csv("z.csv", index=False)
    stored_times = xr.load_dataset("end.nc").z[::-1]
    for value in (series, series.shift(14, "D"), "z.csv:z", "start.nc:z", stored_times, "z"):
        assert join_weights("end.nc", value, dataset="v") == list(range(12))
        assert join_weights("end.nc", value, dataset="v", select={"time.month": "2:3"}) == [1, 2]
    assert join_weights("start.nc", "end.nc:z", dataset="v") == list(range(12))
    with pytest.raises(OptionError, match="ambiguous"):
        join_weights("end.nc", stored_times[5:], dataset="v", select={"time.month": "2:3"})
    with pytest.raises(OptionError, match="more than once"):
        join_weights("end.nc", series.resample("D").ffill(), dataset="v")


@pytest.mark.parametrize("columns", [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1], [1, 2]])
@pytest.mark.parametrize("step", [1, -1])
def test_integer_column_labels_are_joined_as_by_pandas(columns, step):
    factors = pd.Series([1.0, 2, 3, 4])[::step]
    actual = join_multiplier(pd.DataFrame(VALUES)[columns], factors)
    assert actual.tolist() == factors.loc[columns].tolist()


def test_grid_with_other_dimension_names_is_refused_if_two_pairings_match():
    renamed = GRID.rename(lat="Y", lon="X").T
    np.testing.assert_array_equal(join_multiplier(FIELD, renamed), GRID[:3])
    labels = [10.0, 20, 30]
    square = FIELD[:, :, :3].assign_coords(lat=labels, lon=labels)
    with pytest.raises(OptionError, match="more than one order"):
        join_multiplier(square, renamed[:3, :3].assign_coords(X=labels, Y=labels))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_estimator_joins_sample_weight_series_by_label(method):
    estimator = getattr(streampca.PCA(2), method)(FRAME, sample_weight=SHUFFLED.weight)
    np.testing.assert_allclose(estimator.mean_, np.average(VALUES, 0, EXPECTED.weight))


def test_sample_column_of_the_data_is_joined_to_a_key_with_another_name():
    data = FRAME.rename_axis("sample").reset_index()
    metadata = SHUFFLED[["weight"]].rename_axis("barcode").reset_index()
    assert join_weights(data, metadata) == list(EXPECTED.weight)
    with pytest.raises(OptionError, match=r"lacks 30.*key: barcode"):
        join_weights(data, metadata.assign(barcode=metadata.barcode + "-1")[:ROW_COUNT])
