"""Every source type, as a function from a matrix to an input of `fit`."""

import shutil

import anndata
import bed_reader
import dask.array as da
import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse
import tifffile
import xarray as xr
import zarr

hdf5plugin.register()  # or netCDF4's plug-ins, which cannot write for h5py, may come first


def write_hdf5(x, path="x.h5", name="x", *, file_options=None, **options):
    with h5py.File(path, "w", **(file_options or {})) as file:
        file.create_dataset(name, data=x, **options)
    return path


def write_zarr_array(x, path="x.zarr", **options):
    zarr.create_array(path, data=x, **options)
    return path


def write_npy(x, path="x.npy"):
    np.save(path, x)
    return path


def write_netcdf(x, file_format, records=None):
    with netCDF4.Dataset("x.nc", "w", format=file_format) as file:
        file.createDimension("time", records)
        file.createDimension("station", x.shape[1])
        file.createVariable("x", x.dtype, ("time", "station"))[:] = x
        file.createVariable("time", "i2", ("time",))[:] = np.arange(len(x))
    return "x.nc"


def make_data_array(x):
    return xr.DataArray(x, dims=("time", "station"), name="x")


def make_anndata(x):
    return anndata.AnnData(x)


def save_with(writer, path, **options):
    writer(path, **options)
    return path


def write_parquet_lists(x, fixed):
    column = (
        pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1]) if fixed else pa.array(list(x))
    )
    pq.write_table(
        pa.table({"embedding": column, "id": np.arange(len(x))}), "x.parquet", row_group_size=37
    )
    return "x.parquet"


def make_embedding_table(x):
    return pa.table({"id": np.arange(len(x)), "emb": pa.array(list(x))})


def write_arrow_file(table, path="x.arrow", *, stream=False, compression=None, rows=37):
    new = pa.ipc.new_stream if stream else pa.ipc.new_file
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as file:
        file.write_table(table, rows)
    return path


def make_hugging_face_dataset(x):
    import datasets

    return datasets.Dataset(make_embedding_table(x))


def make_polars_frame(x):
    import polars as pl

    return pl.from_pandas(make_frame(x))


def make_frame(x):
    return pd.DataFrame(x).add_prefix("c").assign(note="text")


def write_matlab(x):
    with h5py.File("x.mat", "w", userblock_size=512) as file:
        file.create_dataset("x", data=x.T, compression="gzip").attrs["MATLAB_class"] = np.bytes_(
            "single"
        )
        file.create_dataset("title", data=np.ones((9, 2), "u2")).attrs["MATLAB_class"] = np.bytes_(
            "char"
        )
    return "x.mat"


def write_hyperspy(x):
    with h5py.File("x.hspy", "w") as file:
        file["Experiments/map/data"] = x.reshape(2, -1, x.shape[1])
        for axis, name in enumerate(("y", "x", "energy")):
            attrs = {"name": name, "navigate": axis < 2, "scale": 0.5, "offset": 1.0}
            file.create_group(f"Experiments/map/axis-{axis}").attrs.update(attrs)
    return "x.hspy"


def write_tiff(x, **options):
    tifffile.imwrite("x.tif", x.reshape(len(x), 6, -1), metadata={"axes": "TYX"}, **options)
    return "x.tif"


def write_ome_zarr(x, names, path="x.zarr", version="0.5"):
    """Write an OME-Zarr image with two resolution levels."""
    axis_types = {"t": {"type": "time", "unit": "second"}, "c": {"type": "channel"}}
    space = {"type": "space", "unit": "micrometer"}
    group = zarr.open_group(path, zarr_format=3 if version == "0.5" else 2)
    multiscale = {
        "axes": [{"name": name, **axis_types.get(name, space)} for name in names],
        "datasets": [],
        "coordinateTransformations": [{"type": "scale", "scale": [10] * x.ndim}],
    }
    layout = {"dimension_names": list(names)}
    if version == "0.4":
        layout = {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
    for level, step in enumerate((1, 2)):
        group.create_array(str(level), data=x[..., ::step, ::step], **layout)
        steps = [
            {"type": "scale", "scale": [1] * (x.ndim - 2) + [step / 2] * 2},
            {"type": "translation", "translation": [1] * x.ndim},
        ]
        multiscale["datasets"].append({"path": str(level), "coordinateTransformations": steps})
    if version == "0.4":
        group.attrs["multiscales"] = [multiscale | {"version": version}]
    else:
        group.attrs["ome"] = {"version": version, "multiscales": [multiscale]}
    return path


def write_plink(dosages, prefix="x", **properties):
    bed_reader.to_bed(f"{prefix}.bed", np.asfortranarray(dosages), properties)
    return f"{prefix}.bed"


def write_vcf_zarr(genotypes, version=2, path="x.vcz"):
    """Write VCF Zarr as bio2zarr does, with a fill value of 0."""
    variant_count, sample_count, _ = genotypes.shape
    arrays = {
        "call_genotype": (("variants", "samples", "ploidy"), genotypes),
        "call_genotype_mask": (("variants", "samples", "ploidy"), genotypes < 0),
        "call_DP": (("variants", "samples"), genotypes[..., 0]),
        "variant_position": (("variants",), np.arange(variant_count)),
        "sample_id": (("samples",), np.array([f"NA{i}" for i in range(sample_count)], "T")),
    }
    group = zarr.create_group(path, zarr_format=version, attributes={"vcf_zarr_version": "0.4"})
    for name, (dims, values) in arrays.items():
        naming = {"attributes": {"_ARRAY_DIMENSIONS": dims}}
        options = naming if version == 2 else {"dimension_names": dims}
        group.create_array(name, data=values, chunks=(7, 5, 2)[: values.ndim], **options)
    return path


def write_sparse_arrays(group, matrix):
    for name in ("data", "indices", "indptr"):
        group[name] = getattr(matrix, name)


def write_tenx(x):
    with h5py.File("x.h5", "w") as file:
        write_sparse_arrays(group := file.create_group("matrix"), scipy.sparse.csr_array(x))
        group["shape"], group["barcodes"] = x.shape[::-1], np.arange(len(x)).astype("S")
        group["features/name"] = np.arange(x.shape[1]).astype("S")
    return "x.h5"


def write_legacy_h5ad(x):
    with h5py.File("x.h5ad", "w") as file:
        write_sparse_arrays(group := file.create_group("X"), scipy.sparse.csr_array(x))
        group.attrs.update(h5sparse_format="csr", h5sparse_shape=x.shape)
        for name, size in zip(("obs", "var"), x.shape, strict=True):
            file[name] = np.rec.fromarrays([np.arange(size).astype("S")], names="index")
    return "x.h5ad"


def make_noncanonical_csr(x):
    """Return `x` with each value split into two duplicates, and descending indices."""
    canonical = scipy.sparse.csr_array(x[:, ::-1])
    parts = (
        np.repeat(canonical.data / 2, 2),
        np.repeat(x.shape[1] - 1 - canonical.indices, 2),
        2 * canonical.indptr,
    )
    return scipy.sparse.csr_array(parts, shape=x.shape)


def write_virtual_hdf5(x):
    layout = h5py.VirtualLayout(x.shape, x.dtype)
    for index, rows in enumerate((slice(0, 11), slice(11, len(x)))):
        layout[rows] = h5py.VirtualSource(
            write_hdf5(x[rows], f"part{index}.h5"), "x", x[rows].shape
        )
    with h5py.File("x.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    return "x.h5"


def write_linked_hdf5(x):
    with h5py.File("x.h5", "w") as file:
        file["x"] = h5py.ExternalLink(write_hdf5(x, "other.h5"), "x")
    return "x.h5"


def write_interleaved_hdf5(x):
    """Write a dataset whose small chunks alternate with those of another dataset."""
    with h5py.File("x.h5", "w", rdcc_nbytes=0) as file:
        rows = file.create_dataset("x", x.shape, x.dtype, chunks=(1, x.shape[1]))
        times = file.create_dataset("time", len(x), "f8", chunks=(1,))
        for index, row in enumerate(x):
            rows[index], times[index] = row, index
    return "x.h5"


def write_npy_files(x):
    for index, block in enumerate(np.array_split(x, 12)):
        write_npy(block, f"part{index}.npy")
    return "part*.npy"


def make_unknown_row_count_array(x):
    lazy = da.from_array(x, chunks=(13, -1))
    return lazy[da.ones(len(x), dtype=bool, chunks=13)]


def get_half_chunks(x):
    return max(1, x.shape[0] // 2 + 1), max(1, x.shape[1] // 2 + 1)


EXPANDING_YAML = "a0: &a0 [x, x]\n" + "".join(
    f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60)
)

SOURCES = {
    "array": lambda x: x,
    "fortran array": np.asfortranarray,
    "big-endian array": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "memory map": lambda x: np.load(write_npy(x), mmap_mode="r"),
    "npy": write_npy,
    "fortran npy": lambda x: write_npy(np.asfortranarray(x)),
    "npz": lambda x: save_with(np.savez, "x.npz", x=x),
    "npz compressed": lambda x: save_with(np.savez_compressed, "x.npz", x=x),
    "npz csr": lambda x: save_with(
        scipy.sparse.save_npz, "x.npz", matrix=scipy.sparse.csr_array(x)
    ),
    "glob": write_npy_files,
    "mixed list": lambda x: [write_hdf5(x[:1]), write_zarr_array(x[1:20]), x[20:]],
    "hdf5": write_hdf5,
    "hdf5 small chunks": lambda x: write_hdf5(x, chunks=(3, 2)),
    "hdf5 log": write_interleaved_hdf5,
    "hdf5 gzip": lambda x: write_hdf5(
        x, chunks=get_half_chunks(x), compression="gzip", shuffle=True, fletcher32=True
    ),
    "hdf5 lzf": lambda x: write_hdf5(x, chunks=get_half_chunks(x), compression="lzf"),
    "hdf5 blosc": lambda x: write_hdf5(x, chunks=get_half_chunks(x), **hdf5plugin.Blosc()),
    "hdf5 zstd": lambda x: write_hdf5(x, chunks=get_half_chunks(x), **hdf5plugin.Zstd()),
    "hdf5 lz4": lambda x: write_hdf5(x, chunks=get_half_chunks(x), **hdf5plugin.LZ4()),
    "hdf5 bitshuffle": lambda x: write_hdf5(
        x, chunks=get_half_chunks(x), **hdf5plugin.Bitshuffle()
    ),
    "hdf5 user block": lambda x: write_hdf5(
        x, chunks=get_half_chunks(x), file_options={"userblock_size": 1024}
    ),
    "hdf5 virtual": write_virtual_hdf5,
    "hdf5 external link": write_linked_hdf5,
    "open h5py": lambda x: h5py.File(write_hdf5(x))["x"],
    "zarr": lambda x: write_zarr_array(x, chunks=(17, 9)),
    "zarr raw": lambda x: write_zarr_array(x, chunks=(17, 9), compressors=None),
    "zarr v2 fortran": lambda x: write_zarr_array(x, chunks=(17, 9), zarr_format=2, order="F"),
    "zarr shards": lambda x: write_zarr_array(x, chunks=(8, 8), shards=(32, 16)),
    "zarr zip": lambda x: shutil.make_archive("x.zarr", "zip", write_zarr_array(x, chunks=(17, 9))),
    "open zarr": lambda x: zarr.open_array(write_zarr_array(x, chunks=(17, 9)), mode="r"),
    "zarr in memory": lambda x: zarr.array(x, chunks=(64, 64)),
    "dask": lambda x: da.from_array(x, chunks=(23, 31)),
    "dask unknown rows": make_unknown_row_count_array,
    "netcdf3": lambda x: write_netcdf(x, "NETCDF3_CLASSIC"),
    "netcdf3 64-bit": lambda x: write_netcdf(x, "NETCDF3_64BIT_DATA", len(x)),
    "netcdf4": lambda x: write_netcdf(x, "NETCDF4"),
    "xarray": lambda x: make_data_array(x).T.expand_dims("level"),
    "xarray lazy": lambda x: make_data_array(x).chunk(time=40).to_dataset(),
    "xarray file": lambda x: xr.open_dataset(write_netcdf(x, "NETCDF4")),
    "xarray zarr": lambda x: save_with(make_data_array(x).to_zarr, "x.zarr", consolidated=False),
    "frame": make_frame,
    "parquet columns": lambda x: save_with(
        make_frame(x).to_parquet, "x.parquet", row_group_size=37
    ),
    "parquet lists": lambda x: write_parquet_lists(x, fixed=False),
    "parquet fixed lists": lambda x: write_parquet_lists(x, fixed=True),
    "feather columns": lambda x: save_with(make_frame(x).to_feather, "x.feather", chunksize=37),
    "arrow stream lists": lambda x: write_arrow_file(make_embedding_table(x), stream=True),
    "hugging face directory": lambda x: save_with(
        make_hugging_face_dataset(x).save_to_disk, "saved", num_shards=3
    ),
    "hugging face": make_hugging_face_dataset,
    "polars": make_polars_frame,
    "polars lazy": lambda x: make_polars_frame(x).lazy(),
    "csv": lambda x: save_with(make_frame(x.astype(float)).to_csv, "x.csv"),
    "matlab": write_matlab,
    "hyperspy": write_hyperspy,
    "tiff": write_tiff,
    "tiff compressed": lambda x: write_tiff(x, ome=True, compression="zlib", rowsperstrip=4),
    "ome-zarr": lambda x: write_ome_zarr(x.reshape(len(x), 6, -1), "tyx"),
    "csr": scipy.sparse.csr_array,
    "csc": scipy.sparse.csc_matrix,
    "coo": scipy.sparse.coo_array,
    "noncanonical csr": make_noncanonical_csr,
    "dask sparse": lambda x: da.from_array(x, chunks=(23, 31)).map_blocks(scipy.sparse.csr_matrix),
    "anndata": lambda x: make_anndata(scipy.sparse.csr_matrix(x)),
    "h5ad csr": lambda x: save_with(
        make_anndata(scipy.sparse.csr_matrix(x)).write_h5ad, "x.h5ad", compression="gzip"
    ),
    "h5ad csc": lambda x: save_with(make_anndata(scipy.sparse.csc_matrix(x)).write_h5ad, "x.h5ad"),
    "h5ad backed": lambda x: anndata.read_h5ad(SOURCES["h5ad csr"](x), backed="r"),
    "h5ad old": write_legacy_h5ad,
    "anndata zarr": lambda x: save_with(
        make_anndata(scipy.sparse.csr_matrix(x)).write_zarr, "x.zarr"
    ),
    "10x": write_tenx,
}
DOSAGE_SOURCES = {"plink": write_plink}
"""These hold only 0, 1 and 2."""


def make_labeled_frame(x, rows, columns, stem=None):
    return pd.DataFrame(x, pd.Index(rows, name="name"), columns)


def make_labeled_anndata(x, rows, columns, stem=None):
    return anndata.AnnData(x, pd.DataFrame(index=rows), pd.DataFrame(index=columns))


def make_labeled_field(x, rows, columns, stem=None):
    labels = {"row": np.array(rows, object), "name": np.array(columns, object)}
    return xr.DataArray(x, labels, ("row", "name"), "x")


def write_labeled_tenx(x, rows, columns, stem):
    with h5py.File(f"{stem}.h5", "w") as file:
        write_sparse_arrays(group := file.create_group("matrix"), scipy.sparse.csr_array(x))
        group["shape"] = x.shape[::-1]
        for name, labels in (("barcodes", rows), ("features/name", columns)):
            group.create_dataset(name, data=np.char.encode(labels), compression="gzip")
    return f"{stem}.h5"


def make_labeled_writer(build, method, suffix, **options):
    def write(x, rows, columns, stem):
        return save_with(getattr(build(x, rows, columns), method), stem + suffix, **options)

    return write


# Each takes a matrix, the names of its rows and columns, and a stem for its file's name.
LABELED_SOURCES = {
    "frame": make_labeled_frame,
    "anndata": make_labeled_anndata,
    "xarray": make_labeled_field,
    "parquet": make_labeled_writer(make_labeled_frame, "to_parquet", ".parquet"),
    "h5ad": make_labeled_writer(make_labeled_anndata, "write_h5ad", ".h5ad"),
    "anndata zarr": make_labeled_writer(make_labeled_anndata, "write_zarr", ".zarr"),
    "10x": write_labeled_tenx,
    "netcdf3": make_labeled_writer(make_labeled_field, "to_netcdf", ".nc", format="NETCDF3_64BIT"),
    "netcdf4": make_labeled_writer(make_labeled_field, "to_netcdf", ".nc"),
    "xarray zarr": make_labeled_writer(
        make_labeled_field, "to_zarr", ".zarr", zarr_format=2, encoding={"row": {"chunks": 20_000}}
    ),
}
