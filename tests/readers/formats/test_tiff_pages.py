"""GeoTIFF nodata, and TIFF pages that need more than the first page's decoder."""

import numpy as np
import pytest
import tifffile

import streampca
from streampca.readers.formats.tiff.pages import WholePageReader
from tests.readers.reading import assert_reads
from tests.reference import assert_matches_svd, preprocess

GDAL_NODATA, MD_FILE_TAG, MD_SCALE_PIXEL, FILL_ORDER = 42113, 33445, 33446, 266
IMAGE = np.random.default_rng(0).integers(1, 200, (32, 48), np.uint16)
CUBE = IMAGE.reshape(16, 16, 6)


def write_geotiff(values, nodata_text, path="scene.tif", **options):
    options |= {"photometric": "minisblack", "planarconfig": "contig", "metadata": None}
    tifffile.imwrite(path, values, extratags=[(GDAL_NODATA, "s", 0, nodata_text, True)], **options)
    return path


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("dtype", "nodata_text"),
    [("i2", "-9999"), ("i2", "-9999.0"), ("u1", "0"), ("f4", "-3.4028234663852886e+38")],
)
def test_nodata_is_a_missing_value(dtype, nodata_text, compression):
    values = CUBE.astype(dtype)
    values[:5] = float(nodata_text)
    path = write_geotiff(values, nodata_text, compression=compression)
    model = streampca.fit(path, 2, sample_axes="image,y,x")
    assert_matches_svd(model, preprocess(CUBE[5:].reshape(-1, 6)))
    assert "nodata value" in model.summary()["reading_notes"][0]


@pytest.mark.parametrize("nodata_text", ["-9999", "nan", "none", "0.5"])
def test_nodata_that_dtype_cannot_hold_masks_nothing(nodata_text):
    values = (CUBE % 3).astype("u1")
    assert_reads(write_geotiff(values, nodata_text), values[None])


@pytest.mark.parametrize("nodata_text", ["-3.40282e+38", "3.402823e+38", "-3.4e+38", "-3.403e+38"])
def test_rounded_nodata_masks_float32_limit(nodata_text):
    values, limit = CUBE.astype("f4"), float(np.finfo("f4").max)
    values[:3] = np.copysign(limit, float(nodata_text))
    values[3:5] = np.clip(float(nodata_text), -limit, limit)
    model = streampca.fit(write_geotiff(values, nodata_text), 2, sample_axes="image,y,x")
    assert_matches_svd(model, preprocess(CUBE[5:].reshape(-1, 6)))


@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize(
    ("first_text", "last_text", "is_refused"),
    [("-9999", "-1", True), (None, "-1", True), ("-9999", "-9999.0", False)],
)
def test_pages_with_different_nodata_are_refused(first_text, last_text, is_refused, metadata):
    with tifffile.TiffWriter("x.tif") as writer:
        for text in [first_text] * 11 + [last_text]:
            tags = [(GDAL_NODATA, "s", 0, text, True)] if text else []
            writer.write(IMAGE.astype("i2"), metadata=metadata, extratags=tags)
    if is_refused:
        with pytest.raises(streampca.InputError, match="different GDAL_NODATA"):
            streampca.fit("x.tif", 2, sample_axes=0)
    else:
        assert_reads("x.tif", np.stack([IMAGE] * 12), sample_axes=0)


def test_unwritten_tiles_are_nodata():
    tiles = iter([CUBE.astype("i2"), None])
    write_geotiff(tiles, "-9999.0", shape=(32, 16, 6), dtype="i2", tile=(16, 16))
    assert_reads("scene.tif", np.concatenate([CUBE, np.full(CUBE.shape, np.nan)])[None])


def test_model_of_other_data_masks_nodata():
    tifffile.imwrite("plain.tif", CUBE, photometric="minisblack", planarconfig="contig")
    model = streampca.fit("plain.tif", 2, sample_axes="image,y,x", missing="mean")
    values = CUBE.copy()
    values[0, 0, 0] = 9999
    expected = model.transform(np.where(values == 9999, np.nan, values).reshape(-1, 6))
    actual = model.transform(write_geotiff(values, "9999"))
    np.testing.assert_allclose(np.reshape(actual, (-1, 2)), expected, atol=1e-3)


@pytest.mark.parametrize("layout", [{"tile": (16, 16)}, {"rowsperstrip": 5}])
def test_subifd_is_decoded_with_its_own_tags(layout):
    options = {"metadata": None, "compression": "zlib", **layout}
    with tifffile.TiffWriter("x.tif") as writer:
        writer.write(IMAGE[::2, ::2].copy(), subifds=1, subfiletype=1, **options)
        writer.write(IMAGE, subfiletype=0, predictor=True, **options)
    assert_reads("x.tif", IMAGE[None])


def test_series_with_transform_is_read_by_tifffile():
    tags = [(MD_FILE_TAG, "I", 1, 2, True), (MD_SCALE_PIXEL, "2I", 1, (1, 4), True)]
    tifffile.imwrite("x.tif", IMAGE, metadata=None, extratags=tags)
    assert_reads("x.tif", IMAGE[None].astype(float) ** 2 / 4)
    assert isinstance(streampca.open("x.tif").selected_inputs[0].variable.open(), WholePageReader)


@pytest.mark.parametrize("is_appended", [False, True])
def test_contiguous_pages_with_reversed_bits_are_read_by_tifffile(is_appended):
    pages = np.stack([IMAGE + offset for offset in range(5)]).astype("u1")
    placeholder = [(FILL_ORDER - 1, "H", 1, 2, False)]  # tifffile does not write FillOrder
    with tifffile.TiffWriter("x.tif") as writer:
        for page in pages:
            writer.write(page, extratags=placeholder, metadata={} if is_appended else None)
    with tifffile.TiffFile("x.tif", mode="r+") as tiff:
        for offset in [page.tags[FILL_ORDER - 1].offset for page in tiff.pages]:
            tiff.filehandle.seek(offset)
            tiff.filehandle.write(FILL_ORDER.to_bytes(2, "little"))
    expected = np.packbits(np.unpackbits(pages), bitorder="little").reshape(pages.shape)
    dataset = assert_reads("x.tif", expected, sample_axes=0)
    assert isinstance(dataset.selected_inputs[0].variable.open(), WholePageReader)
