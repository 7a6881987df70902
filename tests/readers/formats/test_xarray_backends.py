"""Files that installed xarray backends read, and the `read_options` of each format."""

import io
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import eccodes
import numpy as np
import pytest
import rasterio
import xarray as xr
from rasterio.transform import Affine

import streampca
from streampca.basics import BufferPool
from streampca.readers.formats import xarray_backends
from tests.reference import assert_matches_svd, preprocess

FIELDS = np.random.default_rng(0).integers(200, 300, (12, 7, 10)).astype("f4")
SAMPLES = FIELDS.reshape(12, -1)


def write_grib(path, fields=FIELDS, level_type="isobaricInhPa", mode="wb", *, is_forecast=False):
    _, row_count, column_count = fields.shape
    keys = {
        "Ni": column_count,
        "Nj": row_count,
        "latitudeOfFirstGridPointInDegrees": 50,
        "latitudeOfLastGridPointInDegrees": 50 - (row_count - 1) / 4,
        "longitudeOfFirstGridPointInDegrees": 0,
        "longitudeOfLastGridPointInDegrees": (column_count - 1) / 4,
        "iDirectionIncrementInDegrees": 0.25,
        "jDirectionIncrementInDegrees": 0.25,
        "typeOfLevel": level_type,
        "level": 10,
        "bitsPerValue": 16,
    }
    with open(path, mode) as file:
        for year, values in enumerate(fields, 1900):
            message = eccodes.codes_grib_new_from_samples("regular_ll_pl_grib2")
            time = {"step": year - 1900} if is_forecast else {"dataDate": year * 10_000 + 101}
            for key, value in (keys | time).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, values.ravel().astype(float))
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)
    return path


def write_envi(path, interleave="bil"):
    profile = {"count": 12, "height": 7, "width": 10, "dtype": "float32", "crs": "EPSG:32633"}
    transform = Affine(30, 0, 5e5, 0, -30, 4e6)
    with rasterio.open(
        path, "w", "ENVI", transform=transform, interleave=interleave, **profile
    ) as file:
        file.write(FIELDS)
    return path


def fit_in_shell(*arguments):
    """Return the model of `streampca fit`, and check that it writes nothing beside the input."""
    expected_names = {*os.listdir(), "run"}
    command = [sys.executable, "-m", "streampca", "fit", *arguments, "-k", "3", "--out", "run"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert set(os.listdir()) == expected_names
    return streampca.load("run")


def test_shell_fits_grib_through_cfgrib():
    model = fit_in_shell(write_grib("t.grib"))
    assert_matches_svd(model, preprocess(SAMPLES))
    np.testing.assert_allclose(model.to_xarray()["latitude"], 50 - np.arange(7) / 4)


@pytest.mark.parametrize(
    "arguments", [["cube.img"], ["cube.dat", "--read-options", "engine=rasterio"]]
)
def test_shell_fits_envi_through_rioxarray(arguments):
    model = fit_in_shell(write_envi(arguments[0]), *arguments[1:], "--sample-axes", "y,x")
    assert_matches_svd(model, preprocess(SAMPLES.T))
    np.testing.assert_allclose(
        np.reshape(model.transform(arguments[0]), (-1, 3)), model.transform(SAMPLES.T), atol=1e-3
    )


def test_forecast_steps_can_be_the_samples_of_several_files():
    halves = zip("ab", np.split(FIELDS, 2), strict=True)
    paths = [write_grib(f"{name}.grib", half, is_forecast=True) for name, half in halves]
    with pytest.raises(streampca.OptionError, match="sample_axes='step'"):
        streampca.fit(paths, 3)
    assert_matches_svd(streampca.fit(paths, 3, sample_axes="step"), preprocess(SAMPLES))


def test_files_of_one_time_step_are_one_sample_each():
    with open(write_grib("all.grib"), "rb") as file:
        for index in range(len(FIELDS)):
            message = eccodes.codes_grib_new_from_file(file)
            Path(f"step{index}.grib").write_bytes(eccodes.codes_get_message(message))
            eccodes.codes_release(message)
    model = streampca.fit("step*.grib", 3)
    assert_matches_svd(model, preprocess(SAMPLES))
    np.testing.assert_allclose(
        model.transform("step4.grib"), model.transform("all.grib")[4:5], atol=1e-3
    )


def test_other_read_options_reach_the_backend():
    write_grib(write_grib("t.grib"), FIELDS[::-1] * 2, "heightAboveGround", "ab")
    with pytest.raises(streampca.InputError, match=r"(?s)filter_by_keys.*engine=cfgrib"):
        streampca.fit("t.grib", 3)
    read_options = ["engine=cfgrib", "filter_by_keys.typeOfLevel=heightAboveGround"]
    assert_matches_svd(
        streampca.fit("t.grib", 3, read_options=read_options), preprocess(SAMPLES * 2)
    )


@pytest.mark.parametrize("max_request_bytes", [1, 200, 1000])
@pytest.mark.parametrize(("write", "path"), [(write_grib, "t.grib"), (write_envi, "cube.img")])
def test_unpickled_reader_reads_unaligned_region(write, path, max_request_bytes, monkeypatch):
    monkeypatch.setattr(xarray_backends, "_MAX_REQUEST_BYTES", max_request_bytes)
    source = pickle.loads(pickle.dumps(streampca.open(write(path), sample_axes=0).source))
    with BufferPool() as buffer_pool:
        actual = source.read(slice(1, 11), slice(13, 58), buffer_pool)
        np.testing.assert_array_equal(actual, SAMPLES[1:11, 13:58])


def test_column_read_stays_within_declared_buffer(monkeypatch):
    monkeypatch.setattr(xarray_backends, "_MAX_REQUEST_BYTES", 1 << 17)
    fields = np.random.default_rng(0).random((80, 100, 200), "f4")
    source = streampca.open(write_grib("t.grib", fields)).source
    tracemalloc.start()
    with BufferPool() as buffer_pool:
        source.read(slice(0, 80), slice(0, 5), buffer_pool)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < source.estimate_buffer_bytes((80, 5)) < fields.nbytes / 4


@pytest.mark.parametrize("chunks", [(1, 7, 10), (5, 4, 6)])
@pytest.mark.parametrize("has_free_space", [True, False])
def test_column_scan_decodes_file_a_bounded_number_of_times(chunks, has_free_space, monkeypatch):
    read_region, decoded_counts = xarray_backends._DatasetHandle.read_region, []

    def count_messages(handle, name, region):
        decoded_counts.append(len(values := read_region(handle, name, region)))
        return values

    monkeypatch.setattr(xarray_backends, "_infer_chunks", lambda variable: chunks)
    monkeypatch.setattr(xarray_backends, "_MAX_REQUEST_BYTES", 1000)
    if not has_free_space:
        usage = shutil.disk_usage(".")._replace(free=FIELDS.nbytes)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    source = streampca.open(write_grib("t.grib")).source
    monkeypatch.setattr(xarray_backends._DatasetHandle, "read_region", count_messages)
    with BufferPool() as buffer_pool:
        for start in range(0, 70, 2):
            actual = source.read(slice(0, 12), columns := slice(start, start + 2), buffer_pool)
            np.testing.assert_array_equal(actual, SAMPLES[:, columns])
        assert (sum(decoded_counts) < 15 * len(FIELDS)) == has_free_space
        actual = pickle.loads(pickle.dumps(source)).read(slice(1, 11), slice(13, 58), buffer_pool)
        np.testing.assert_array_equal(actual, SAMPLES[1:11, 13:58])


def test_fingerprint_covers_file_and_sidecar():
    def get_fingerprint():
        return streampca.open("cube.img", sample_axes=0).fingerprint

    write_envi("cube.img")
    Path("cube.img.aux.xml").unlink(missing_ok=True)
    original = get_fingerprint()
    assert get_fingerprint() == original
    header = Path("cube.hdr")
    header.write_text(header.read_text().replace("interleave = bil", "interleave = bsq"))
    assert (after_header_edit := get_fingerprint()) != original
    Path("cube.img").write_bytes(FIELDS.tobytes())
    assert get_fingerprint() != after_header_edit


class SingleUseArray(xr.backends.BackendArray):
    """It cannot be pickled, or read after its file is closed."""

    shape, dtype = SAMPLES.shape, SAMPLES.dtype

    def __init__(self, file):
        self.file = file

    def __getitem__(self, key):
        self.file.seek(0)
        return np.frombuffer(self.file.read(), self.dtype).reshape(self.shape)[key.tuple]


class SingleUseBackend(xr.backends.BackendEntrypoint):
    open_dataset_parameters = ("filename_or_obj", "drop_variables")

    def open_dataset(self, filename_or_obj, *, drop_variables=None):
        file = io.BytesIO(Path(filename_or_obj).read_bytes())
        values = xr.core.indexing.LazilyIndexedArray(SingleUseArray(file))
        dataset = xr.Dataset({"values": (("time", "cell"), values)})
        dataset.set_close(file.close)
        return dataset

    def guess_can_open(self, filename_or_obj):
        return filename_or_obj.endswith(".custom")


def test_backend_that_cannot_reopen_its_file_is_read(monkeypatch):
    monkeypatch.setitem(xr.backends.list_engines(), "single_use", SingleUseBackend())
    Path("x.custom").write_bytes(SAMPLES.tobytes())
    assert_matches_svd(streampca.fit("x.custom", 3), preprocess(SAMPLES))


def test_unknown_engine_is_refused_with_installed_engines():
    with pytest.raises(streampca.OptionError, match=r"engine=grib, but .* cfgrib"):
        streampca.fit(write_grib("t.grib"), 3, read_options="engine=grib")


def test_unrecognized_file_is_refused_with_engine_option():
    with pytest.raises(streampca.InputError, match="engine=NAME"):
        streampca.fit(write_grib("t.unknown"), 3)


def test_read_options_for_binary_format_are_refused():
    np.save("x.npy", SAMPLES)
    with pytest.raises(streampca.OptionError, match=r"has sep, but x\.npy is not a text table"):
        streampca.fit("x.npy", 3, read_options={"sep": ";"})


def test_model_read_options_are_ignored_for_other_formats():
    np.save("x.npy", SAMPLES)
    np.savetxt("x.csv", SAMPLES + 0.5, delimiter=";", fmt="%.1f")
    text_model = streampca.fit("x.csv", 3, read_options={"sep": ";", "header": None})
    grib_model = streampca.fit(write_grib("t.unknown"), 3, read_options="engine=cfgrib")
    for model in (text_model, grib_model):
        np.testing.assert_allclose(model.transform("x.npy"), model.transform(SAMPLES), atol=1e-3)
    actual = grib_model.transform("t.unknown")
    np.testing.assert_allclose(actual, grib_model.transform(SAMPLES), atol=1e-3)
