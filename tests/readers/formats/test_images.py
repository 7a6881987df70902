"""TIFF stacks, OME-Zarr, and the manual's lines for images that other libraries read."""

import os
import re
from pathlib import Path

import fsspec
import mrcfile
import nibabel
import numpy as np
import pytest
import safetensors.numpy
import tifffile
import xarray as xr
import zarr
from PIL import Image

import streampca
from streampca.cli.commands.inspection import inspect_inputs
from streampca.options import Options
from streampca.readers.arrays.raw import RawReader
from tests.conftest import REPO_ROOT
from tests.readers.reading import assert_reads
from tests.reference import assert_matches_svd, make_factor_data, preprocess
from tests.stores import write_ome_zarr

FRAMES = np.random.default_rng(0).integers(0, 250, (6, 2, 3, 20, 37), "u2")
"""Along time, z, channel, y and x."""
GRAYSCALE = FRAMES[:, 0, 0]
RGB = np.moveaxis(FRAMES[:, 0], 1, -1).astype("u1")
HYPERSTACK = {"axes": "TZCYX"}


def write_grayscale(path="x.tif", values=GRAYSCALE, **options):
    tifffile.imwrite(path, values, **{"photometric": "minisblack"} | options)
    return path


def write_with_pillow(**options):
    first, *others = map(Image.fromarray, GRAYSCALE)
    first.save("x.tif", save_all=True, append_images=others, **options)


def write_pages(values=GRAYSCALE, metadata=None, **options):
    with tifffile.TiffWriter("x.tif") as writer:
        for image in values:
            writer.write(image, metadata=metadata, **options)


RAW = {
    "plain": write_grayscale,
    "big-endian BigTIFF": lambda: write_grayscale(bigtiff=True, byteorder=">"),
    "Pillow": write_with_pillow,
    "ImageJ": lambda: write_grayscale(values=FRAMES, imagej=True, metadata=HYPERSTACK),
    "ImageJ with one directory": lambda: write_grayscale(
        imagej=True, truncate=True, metadata={"axes": "TYX"}
    ),
    "OME": lambda: write_grayscale(values=FRAMES, ome=True, metadata=HYPERSTACK),
    "RGB": lambda: write_grayscale(values=RGB, photometric="rgb"),
}
ENCODED = {
    "LZW by Pillow": lambda: write_with_pillow(compression="tiff_lzw"),
    "strips": lambda: write_grayscale(
        compression="zlib", predictor=True, rowsperstrip=7, byteorder=">"
    ),
    "tiles": lambda: write_grayscale(tile=(16, 16)),
    "deep tiles": lambda: write_grayscale(tile=(4, 16, 16), volumetric=True, compression="zstd"),
    "floats": lambda: write_grayscale(
        values=GRAYSCALE / np.float32(3), compression="lzw", predictor=True
    ),
    "bits": lambda: write_grayscale(values=GRAYSCALE > 99),
    "OME": lambda: write_grayscale(
        values=FRAMES, ome=True, metadata=HYPERSTACK, compression="zlib"
    ),
    "JPEG": lambda: write_grayscale(
        values=RGB, photometric="rgb", compression="jpeg", tile=(16, 16)
    ),
    "planes": lambda: write_grayscale(
        values=FRAMES[:, 0], photometric="rgb", planarconfig="separate", compression="packbits"
    ),
    "a last axis of one": lambda: write_grayscale(values=GRAYSCALE[..., None], compression="zlib"),
}


@pytest.mark.parametrize("kind", RAW)
def test_uncompressed_stack_uses_raw_reader(kind):
    RAW[kind]()
    opened = assert_reads("x.tif", tifffile.imread("x.tif"), sample_axes=0)
    assert isinstance(opened.selected_inputs[0].variable.open(), RawReader)


@pytest.mark.parametrize("kind", ENCODED)
def test_encoded_stack_matches_tifffile(kind):
    ENCODED[kind]()
    assert_reads("x.tif", tifffile.imread("x.tif"), sample_axes=0)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("values", [GRAYSCALE, FRAMES[:, :, 0]])
def test_appended_images_form_one_stack(values, compression):
    write_pages(values, {}, compression=compression, photometric="minisblack")
    assert_reads("x.tif", values)


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um", "finterval": 3}},
        {"ome": True, "metadata": {"PhysicalSizeX": 0.5, "TimeIncrement": 3}},
    ],
)
def test_hyperstack_has_named_axes(options):
    write_grayscale(values=FRAMES, **options | {"metadata": options["metadata"] | HYPERSTACK})
    opened = assert_reads("x.tif", FRAMES)
    assert (opened.samples.names, opened.features.names) == (("time",), ("z", "channel", "y", "x"))
    np.testing.assert_allclose(opened.samples.load_item_labels(), 3 * np.arange(6))
    np.testing.assert_allclose(opened.features.coordinates["x"].values, np.arange(37) / 2)


def test_plain_stack_requires_sample_axes():
    with pytest.raises(streampca.InputError, match=r"(?s)'page': N = 6.*'y', 'x'\): N = 740"):
        streampca.fit(write_grayscale(compression="zlib"))
    model = streampca.fit("x.tif", 3, sample_axes=("y", "x"))
    assert_matches_svd(model, preprocess(GRAYSCALE.reshape(6, -1).T))


def test_single_image_file_is_one_sample():
    for index, image in enumerate(RGB):
        tifffile.imwrite(f"{5 * index}.tif", image, compression="lzw" if index % 2 else None)
    assert assert_reads("*.tif", RGB).feature_shape == (20, 37, 3)
    model = streampca.fit("*.tif", 3)
    assert_matches_svd(model, preprocess(RGB.reshape(6, -1)))
    np.testing.assert_allclose(model.transform("5.tif"), model.transform("*.tif")[1:2], 1e-4)


def test_multifile_ome_pages_are_read_once():
    planes = "".join(
        f'<TiffData FirstT="{t}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="t{t}.ome.tif">urn:uuid:{t}</UUID></TiffData>'
        for t in range(6)
    )
    for t, image in enumerate(GRAYSCALE):
        description = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{t}"><Image ID="Image:0"><Pixels ID="Pixels:0" Type="uint16" '
            'DimensionOrder="XYCZT" SizeX="37" SizeY="20" SizeC="1" SizeZ="1" SizeT="6">'
            f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
        )
        write_grayscale(f"t{t}.ome.tif", image, description=description, metadata=None, ome=False)
    assert (
        "only its own pages"
        in assert_reads("t*.tif", tifffile.imread("t0.ome.tif")).describe_reading().notes[0]
    )


def test_thumbnail_series_is_not_a_candidate():
    for subfiletype in (0, 1):
        with tifffile.TiffWriter("x.tif", ome=True) as writer:
            writer.write(GRAYSCALE, metadata={"axes": "TYX"})
            writer.write(RGB[0, :9], subfiletype=subfiletype)
        assert_reads("x.tif", GRAYSCALE, dataset="series/0")
        if not subfiletype:
            with pytest.raises(streampca.InputError, match=r"(?s)series/0.*series/1"):
                streampca.open("x.tif")
    assert_reads("x.tif", GRAYSCALE)


@pytest.mark.parametrize(
    "write", [*map(RAW.get, ("plain", "Pillow", "ImageJ", "OME")), write_pages]
)
@pytest.mark.parametrize("share", [0.5, 0.9])
def test_truncated_stack_is_refused(write, share):
    write()
    os.truncate("x.tif", int(share * os.path.getsize("x.tif")))
    with pytest.raises(streampca.InputError, match=r"x\.tif is shorter"):
        streampca.open("x.tif", sample_axes=0)


def test_damaged_strip_is_refused():
    with (
        tifffile.TiffFile(write_grayscale(compression="zlib")) as tiff,
        open("x.tif", "r+b") as file,
    ):
        os.pwrite(file.fileno(), bytes(50), tiff.pages[4].dataoffsets[0])
    with pytest.raises(streampca.InputError, match="page 4 does not decode"):
        streampca.fit("x.tif", 2, sample_axes=0)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_remote_stack_is_read(compression):
    memory = fsspec.filesystem("memory")
    memory.pipe("/images/x.tif", Path(write_grayscale(compression=compression)).read_bytes())
    assert_reads("memory://images/x.tif", GRAYSCALE, sample_axes=0)
    memory.rm("/images", recursive=True)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_zarr_has_axes_and_coordinates(version):
    write_ome_zarr(FRAMES, "tzcyx", version=version)
    write_ome_zarr(FRAMES[:, :, 0] % 3, "tzyx", "x.zarr/labels/cells", version)
    group = zarr.open_group("x.zarr")
    channels = {"omero": {"channels": [{"label": name} for name in ("DAPI", "GFP", "RFP")]}}
    group.attrs.update(channels if version == "0.4" else {"ome": group.attrs["ome"] | channels})
    opened = assert_reads("x.zarr", FRAMES)
    assert (opened.samples.names, opened.features.names) == (("t",), ("z", "c", "y", "x"))
    assert opened.features.coordinates["c"].values.tolist() == ["DAPI", "GFP", "RFP"]
    x = opened.features.coordinates["x"]
    assert x.attrs == {"units": "micrometer"}
    np.testing.assert_allclose(x.values, 10 * (0.5 * np.arange(37) + 1))
    coarse = assert_reads("x.zarr", FRAMES[..., ::2, ::2], dataset="1")
    np.testing.assert_allclose(coarse.features.coordinates["x"].values, x.values[::2])
    assert_reads("x.zarr", FRAMES[:, :, 0] % 3, dataset="labels/cells/0")


def test_ambiguous_ome_zarr_is_refused():
    write_ome_zarr(FRAMES[:1, 0], "tcyx", "x.zarr/A/1/0")
    with pytest.raises(streampca.InputError, match=r"(?s)'c': N = 3.*'y', 'x'\): N = 740"):
        streampca.open("x.zarr")
    write_ome_zarr(GRAYSCALE, "tyx", "x.zarr/A/2/0")
    with pytest.raises(streampca.InputError, match=r"(?s)A/1/0/0 .*A/2/0/0 "):
        streampca.open("x.zarr")
    assert_reads("x.zarr", GRAYSCALE, dataset="A/2")
    del zarr.open_group("x.zarr/A/2/0")["0"]
    with pytest.raises(streampca.InputError, match="lacks 0, its full resolution"):
        streampca.open("x.zarr/A/2/0")


def test_documented_library_examples_fit(large_job):
    x = make_factor_data(30, 48).astype("f4")
    mrcfile.write("particles.mrcs", x.reshape(30, 6, 8))
    nibabel.Nifti1Image(x.T.reshape(2, 4, 6, 30), np.eye(4), dtype="i2").to_filename("bold.nii")
    safetensors.numpy.save_file({"emb": x, "other": x[:3]}, "emb.safetensors")
    u, v = ((("time", "lat", "lon"), block.reshape(30, 4, 6)) for block in np.split(x, 2, axis=1))
    xr.Dataset({"u": u, "v": v}).to_netcdf("wind.nc")
    section = (REPO_ROOT / "docs/formats.md").read_text().partition("## Through other libraries")[2]
    exec(re.search("(?s)```python(.*?)```", section)[1], models := {})
    for name in ("mrc", "tensor", "winds"):
        assert_matches_svd(models[name], preprocess(x))
    assert_matches_svd(
        models["nifti"], preprocess(nibabel.load("bold.nii").get_fdata().reshape(48, 30).T)
    )
    assert models["winds"].feature_shape == (2, 4, 6)


def test_single_image_error_suggests_pixel_axes():
    pixels = np.random.default_rng(0).random((8, 9, 3), "f4")
    tifffile.imwrite("one.tif", pixels, photometric="rgb")
    with pytest.raises(streampca.InputError, match=r"1 sample.*sample_axes: image,y,x"):
        streampca.fit("one.tif", 2)
    model = streampca.fit("one.tif", 2, sample_axes="image,y,x")
    expected = np.linalg.eigvalsh(np.cov(pixels.reshape(-1, 3).T))[:0:-1]
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-5)


@pytest.mark.parametrize(("path", "expected"), [("scale", [0, 0.5, 1, 1.5]), ("absent", None)])
def test_ome_zarr_scale_is_read_from_path(path, expected):
    group = zarr.open_group("x.zarr", mode="w", zarr_format=2)
    group.create_array("0", data=np.ones((6, 4, 5)))
    group.create_array("scale", data=np.array([2.0, 0.5, 0.5]))
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "path": path}]}
    group.attrs["multiscales"] = [{"axes": list("tyx"), "datasets": [level]}]
    coordinate = streampca.open("x.zarr").features.coordinates.get("y")
    assert (coordinate and coordinate.values.tolist()) == expected


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_inspect_suggests_pixels_and_bands_for_single_image(planarconfig):
    bands = np.random.default_rng(0).random((6, 8, 9), "f4")
    values = bands if planarconfig == "separate" else bands.transpose(1, 2, 0)
    tifffile.imwrite("x.tif", values, photometric="minisblack", planarconfig=planarconfig)
    commands = [choice["command"] for choice in inspect_inputs(["x.tif"], Options())["choices"]]
    assert commands == [
        f"streampca fit x.tif --sample-axes {axes} --out run" for axes in ("image,y,x", "color")
    ]
