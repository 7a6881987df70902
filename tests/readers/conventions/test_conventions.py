"""10x, Loom, VCF Zarr and NeXus files give the matrix that their own libraries give."""

import dataclasses

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca.basics import BufferPool
from streampca.dataset.opening import open_catalogs
from streampca.dataset.reading import Reading
from streampca.options import Options
from tests import stores
from tests.conftest import SOLVERS
from tests.property_testing import enter_temporary_directory, limit_examples
from tests.reference import assert_matches_svd, make_counts, preprocess
from tests.stores import write_vcf_zarr

X = make_counts(40, 12, depth=3)
GENES, ANTIBODIES, GUIDES = "Gene Expression", "Antibody Capture", "CRISPR Guide Capture"
TYPES = np.array([GENES] * 4 + [ANTIBODIES] * 3 + [GENES] * 5)
GENOMES = np.array(["hg"] * 4 + [""] * 3 + ["hg"] * 2 + ["mm"] * 3)


def make_names(prefix, count):
    return np.array([f"{prefix}{i}" for i in range(count)], "S")


def read_matrix(data):
    with BufferPool() as buffer_pool:
        block = data.source.read(slice(0, data.shape[0]), slice(0, data.shape[1]), buffer_pool)
    return block.toarray() if data.source.sparse else block


def assert_same_cells(data, cells):
    """An opened dataset has the values and the labels of an AnnData."""
    np.testing.assert_array_equal(read_matrix(data), scipy.sparse.csr_array(cells.X).toarray())
    assert data.samples.load_item_labels().tolist() == cells.obs_names.tolist()
    assert data.features.load_item_labels().tolist() == cells.var_names.tolist()


def list_visible_arrays(path):
    variables = open_catalogs(path, Options())[0].variables
    return [name for name, array in variables.items() if not array.internal]


def write_counts(group, x):
    stores.write_sparse_arrays(group, scipy.sparse.csr_array(x.astype("i4")))
    group["shape"], group["barcodes"] = x.shape[::-1], make_names("cell", len(x))


def write_tenx(x=X, types=TYPES, genomes=GENOMES, path="x.h5"):
    with h5py.File(path, "w") as file:
        write_counts(group := file.create_group("matrix"), x)
        features = group.create_group("features")
        features["id"], features["name"] = make_names("E", len(types)), make_names("G", len(types))
        features["feature_type"], features["genome"] = np.array(types, "S"), np.array(genomes, "S")
    return path


@pytest.mark.filterwarnings("ignore")
@limit_examples(25, 500)
@given(
    st.lists(
        st.tuples(st.sampled_from([GENES, ANTIBODIES, GUIDES]), st.sampled_from(["hg", "mm", ""])),
        max_size=11,
    ),
    st.integers(0, 11),
)
def test_tenx_matches_scanpy(features, index):
    read = pytest.importorskip("scanpy").read_10x_h5
    features.insert(index, (GENES, "hg"))
    types, genomes = zip(*features, strict=True)
    with enter_temporary_directory():
        path = write_tenx(X[:, : len(types)], types, genomes)
        everything = read(path, gex_only=False)
        expected = {None: read(path), "all": everything}
        expected |= {name: everything[:, everything.var.feature_types == name] for name in types}
        for genome in {
            genome for feature_type, genome in features if genome and feature_type == GENES
        }:
            expected[genome] = read(path, genome=genome)
        for name, cells in expected.items():
            assert_same_cells(data := streampca.open(path, dataset=name), cells)
            assert data.features.coordinates["gene_ids"].values.tolist() == list(cells.var.gene_ids)


@pytest.mark.filterwarnings("ignore")
def test_legacy_tenx_genome_is_selected():
    scanpy = pytest.importorskip("scanpy")
    with h5py.File("x.h5", "w") as file:
        for genome, x in {"hg": X[:, :7], "mm": X[:, 7:]}.items():
            write_counts(group := file.create_group(genome), x)
            group["genes"], group["gene_names"] = (
                make_names("E", x.shape[1]),
                make_names(genome, x.shape[1]),
            )
    assert list_visible_arrays("x.h5") == ["hg", "mm"]
    for genome in ("hg", "mm"):
        expected = scanpy.read_10x_h5("x.h5", genome=genome)
        assert_same_cells(streampca.open("x.h5", dataset=genome), expected)


@pytest.mark.parametrize("solver", SOLVERS)
def test_tenx_gene_expression_is_fitted(solver, large_job):
    model = streampca.fit(write_tenx(), 3, solver=solver)
    assert_matches_svd(model, preprocess(X[:, TYPES == GENES]))
    assert "3 Antibody Capture" in streampca.open("x.h5").describe_reading().notes[0]
    assert list_visible_arrays("x.h5") == ["matrix", ANTIBODIES, "hg", "mm", "all"]


def test_tenx_labels_select_within_feature_subset():
    model = streampca.fit(write_tenx(), 2, dataset="hg", select_features=["G1", "G7", "G8"])
    assert_matches_svd(
        model, preprocess(X[:, GENOMES == "hg"], select_features=np.isin(range(6), [1, 4, 5]))
    )


@pytest.mark.parametrize(
    ("name", "chosen"), [(None, TYPES == GENES), ("hg", GENOMES == "hg"), ("all", TYPES != "")]
)
def test_tenx_masks_apply_to_feature_subset(name, chosen):
    mask = np.arange(12) % 3 > 0
    with h5py.File(write_tenx(), "a") as file:
        file["matrix/features/keep"] = mask
    for explicit_mask in ("matrix/features/keep", "x.h5:matrix/features/keep", mask, mask[chosen]):
        model = streampca.fit("x.h5", 2, dataset=name, select_features=explicit_mask)
        assert_matches_svd(model, preprocess(X[:, chosen], select_features=mask[chosen]))


def test_tenx_without_gene_expression_requires_dataset():
    assert streampca.open(write_tenx(types=["Peaks"] * 12)).shape == X.shape
    with pytest.raises(streampca.InputError, match=f"(?s)Choose one.*{ANTIBODIES}.*{GUIDES}"):
        streampca.open(write_tenx(types=[ANTIBODIES, GUIDES] * 6))


def test_model_of_all_tenx_features_reads_all_features():
    model = streampca.fit(write_tenx(types=[GENES] * 12, path="plain.h5"), 3)
    np.testing.assert_allclose(model.transform(write_tenx()), model.transform(X), atol=1e-9)


def write_loom(x=X, path="x.loom"):
    with h5py.File(path, "w") as file:
        file["matrix"], file["layers/unspliced"] = x.T, 2 * x.T
        file["col_attrs/CellID"] = make_names("cell", len(x))
        file["row_attrs/Gene"] = make_names("TGF&#946;", x.shape[1])
        file["col_attrs/keep"] = np.arange(len(x)) % 2
        file["row_attrs/keep"] = np.arange(x.shape[1]) % 2
        file["col_attrs/embedding"] = x[:, :3]
        file["col_graphs/knn/a"] = np.arange(5)
    return path


@pytest.mark.parametrize("x", [X, X[:12]], ids=["tall", "square"])
def test_loom_is_cells_by_genes(x):
    cells = anndata.AnnData(x)
    cells.obs_names = [f"cell{i}" for i in range(len(x))]
    cells.var_names = [f"TGFβ{i}" for i in range(12)]
    path = write_loom(x)
    assert_same_cells(streampca.open(path), cells)
    assert_same_cells(streampca.open(path, sample_axes=1), cells)
    np.testing.assert_array_equal(read_matrix(streampca.open(path, sample_axes=0)), x.T)
    np.testing.assert_array_equal(
        read_matrix(streampca.open(path, dataset="layers/unspliced")), 2 * x
    )
    embedding = streampca.open(path, dataset="col_attrs/embedding")
    np.testing.assert_array_equal(read_matrix(embedding), x[:, :3])
    masks = {"select_samples": "col_attrs/keep", "select_features": "row_attrs/keep"}
    assert_matches_svd(
        streampca.fit(path, 2, **masks), preprocess(x[1::2], select_features=np.arange(12) % 2 == 1)
    )
    assert "col_graphs/knn/a" not in list_visible_arrays(path)


@pytest.mark.filterwarnings("ignore")
@limit_examples(8, 100)
@given(st.integers(2, 40), st.integers(2, 12), st.sampled_from(["", "CellID"]))
def test_loom_matches_anndata(cell_count, gene_count, index_name):
    pytest.importorskip("loompy")
    x = X[:cell_count, :gene_count].astype("f4")
    cells = anndata.AnnData(x, layers={"twice": 2 * x})
    cells.obs_names = pd.Index([f"cell{name}" for name in cells.obs_names], name=index_name or None)
    with enter_temporary_directory():
        cells.write_loom("x.loom")
        labels = {"obs_names": index_name or "obs_names", "var_names": "var_names"}
        for name, layer in {"matrix": "", "layers/twice": "twice"}.items():
            expected = anndata.io.read_loom("x.loom", X_name=layer, **labels)
            assert_same_cells(streampca.open("x.loom", dataset=name), expected)


def compute_dosage(call):
    alleles = [allele for allele in call if allele != -2]
    return np.nan if -1 in alleles or not alleles else len(alleles) - alleles.count(0)


@limit_examples(12, 300)
@given(st.integers(1, 20), st.integers(1, 12), st.integers(1, 4), st.sampled_from([2, 3]))
def test_vcf_zarr_is_samples_by_dosages(variant_count, sample_count, ploidy, version):
    rng, shape = np.random.default_rng(0), (variant_count, sample_count, ploidy)
    genotypes = rng.choice([-1, 0, 0, 0, 1, 1, 2, 3], shape).astype("i1")
    genotypes[np.arange(ploidy) > rng.integers(-1, 2 * ploidy, (*shape[:2], 1))] = -2
    expected = np.array(
        [[compute_dosage(call) for call in calls] for calls in genotypes.tolist()]
    ).T
    with enter_temporary_directory():
        data = streampca.open(write_vcf_zarr(genotypes, version))
        np.testing.assert_array_equal(read_matrix(data), expected)
        assert data.samples.load_item_labels().tolist() == [f"NA{n}" for n in range(sample_count)]
        positions = data.features.coordinates["variant_position"].values
        assert positions.tolist() == list(range(variant_count))
        depths = np.where(genotypes[..., 0] < 0, np.nan, genotypes[..., 0]).T
        np.testing.assert_array_equal(
            read_matrix(streampca.open("x.vcz", dataset="call_DP")), depths
        )
        assert "call_genotype_mask" not in list_visible_arrays("x.vcz")


def test_vcf_zarr_with_another_reference_allele_is_refused():
    genotypes = np.random.default_rng(0).integers(0, 2, (9, 6, 2), "i1")
    for path, last in (("x.vcz", ["C", "T", ""]), ("swapped.vcz", ["T", "C", ""])):
        zarr.open_group(write_vcf_zarr(genotypes, 3, path)).create_array(
            "variant_allele",
            data=np.array([["A", "G", ""]] * 8 + [last], "T"),
            chunks=(7, 3),
            dimension_names=("variants", "alleles"),
        )
    model = streampca.fit("x.vcz", 2)
    assert model.features.coordinates["other_allele"].values.tolist() == ["A"] * 8 + ["C"]
    for align in (None, "union"):
        with pytest.raises(streampca.InputError, match=r"other_allele(\[8\])? is T instead of C"):
            model.transform("swapped.vcz", align=align)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("solver", SOLVERS)
def test_missing_genotypes_are_nan(solver, large_job):
    genotypes = np.random.default_rng(0).choice([-1, *[0] * 9, *[1] * 9], (25, 30, 2)).astype("i1")
    calls = xr.DataArray(genotypes, dims=("variants", "samples", "ploidy"), name="call_genotype")
    calls.to_zarr("x.vcz")
    dosages = calls.where(calls >= 0).sum("ploidy", skipna=False).astype(float)
    with pytest.raises(streampca.InputError, match="NaN"):
        streampca.fit("x.vcz", 3, solver=solver)
    model = streampca.fit("x.vcz", 3, missing="mean", solver=solver)
    assert_matches_svd(model, preprocess(dosages.fillna(dosages.mean("samples")).values.T))


def write_nexus_entry(file, entry, x, signal):
    file[f"{entry}/instrument/detector/counts"] = x
    file[f"{entry}/data/counts"] = file[f"{entry}/instrument/detector/counts"]
    file[f"{entry}/data/errors"] = np.sqrt(x)
    file[entry].attrs["NX_class"], file[f"{entry}/data"].attrs["NX_class"] = "NXentry", "NXdata"
    if signal == "counts":
        file[f"{entry}/data"].attrs["signal"] = signal
    else:
        file[f"{entry}/data/counts"].attrs["signal"] = signal
        file[f"{entry}/data/errors"].attrs["signal"] = 2


@pytest.mark.parametrize("signal", ["counts", 1, "1", np.bytes_("1"), [1]], ids=repr)
def test_nexus_signal_is_default(signal):
    with h5py.File("x.nxs", "w") as file:
        write_nexus_entry(file, "first", X, signal)
    np.testing.assert_array_equal(read_matrix(streampca.open("x.nxs")), X)
    with h5py.File("x.nxs", "a") as file:
        write_nexus_entry(file, "second", 2 * X, signal)
    with pytest.raises(streampca.InputError, match=r"(?s)first/data/counts.*second/data/counts"):
        streampca.open("x.nxs")
    with h5py.File("x.nxs", "a") as file:
        file.attrs["default"], file["second"].attrs["default"] = "second", "data"
    np.testing.assert_array_equal(read_matrix(streampca.open("x.nxs")), 2 * X)


def downgrade_reading_to_format_1(model, dataset, sample_axes):
    """A model with only what format 1 records of how its data was read."""
    reading = Reading(dataset, True, sample_axes, feature_shape=model.feature_shape)
    return dataclasses.replace(model, reading=reading)


@pytest.mark.parametrize("x", [X, X[:12]], ids=["tall", "square"])
def test_format_1_loom_model_reads_handle_by_rows(x):
    model = downgrade_reading_to_format_1(streampca.fit(x.T, 2), "matrix", (0,))
    for data in (write_loom(x), streampca.open("x.loom")):
        np.testing.assert_allclose(model.transform(data), model.transform(x.T), atol=1e-4)
    of_cells = streampca.fit(x, 2)
    scores = of_cells.transform(streampca.open("x.loom"))
    np.testing.assert_allclose(scores, of_cells.transform(x), atol=1e-4)


@pytest.mark.parametrize("name", ["call_genotype", "call_DP"])
def test_format_1_vcf_model_reads_sentinels_as_values(name):
    genotypes = np.random.default_rng(0).choice([-1, 0, 1], (20, 12, 2)).astype("i1")
    x = (genotypes if name == "call_genotype" else genotypes[..., 0]).swapaxes(0, 1)
    model = downgrade_reading_to_format_1(streampca.fit(x, 2, sample_axes=0), name, (1,))
    expected = (x.reshape(12, -1) - model.mean.ravel()) @ model.components.T
    for data in (write_vcf_zarr(genotypes, 3), streampca.open("x.vcz")):
        np.testing.assert_allclose(model.transform(data), expected, atol=1e-4)
    with_missing = streampca.fit("x.vcz", 2, dataset="call_DP", missing="mean")
    depths = np.where(genotypes[..., 0] < 0, np.nan, genotypes[..., 0]).T
    np.testing.assert_allclose(
        with_missing.transform("x.vcz"), with_missing.transform(depths), atol=1e-4
    )


def test_tenx_select_covers_all_feature_types():
    model = streampca.fit(write_tenx(), 2, select={"var/feature_type": ANTIBODIES})
    assert_matches_svd(model, a := preprocess(X[:, TYPES == ANTIBODIES]))
    np.testing.assert_allclose(model.transform("x.h5"), a @ model.components.T, atol=1e-4)
    assert streampca.open("x.h5", select="var/genome=mm").shape == (40, 3)
