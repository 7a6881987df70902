"""A genotype fit excludes the variants that plink2 excludes."""

import shutil
import subprocess

import numpy as np
import pytest
import zarr

import streampca
from streampca.cli.commands.inspection import inspect_inputs
from streampca.dataset.variants import filter_variants
from streampca.options import Options
from tests.stores import write_plink, write_vcf_zarr

BINOMIAL = {"scale_by": "binomial", "missing": "mean"}
POPULATION_SHIFTS = np.repeat([-0.2, 0, 0.2], 20)[:, None] * np.cos(np.arange(120))
DOSAGES = np.random.default_rng(0).binomial(2, 0.5 + POPULATION_SHIFTS).astype(float)


def write_fileset(chromosomes, positions=None):
    """Write DOSAGES with its variants divided equally among `chromosomes`."""
    labels = np.repeat(chromosomes, 120 // len(chromosomes))
    positions = np.arange(1, 121) if positions is None else positions
    return write_plink(DOSAGES, chromosome=labels, bp_position=positions, sex=np.full(60, 2))


def get_notes(model):
    return " ".join(model.summary()["reading_notes"])


@pytest.mark.filterwarnings("ignore:.*Human chromosome codes were assumed")
@pytest.mark.skipif(not shutil.which("plink2"), reason="plink2 is not installed")
@pytest.mark.parametrize(
    "chromosomes",
    [
        ["1", "22", "X", "Y", "XY", "MT"],
        ["0", "1", "23", "24", "25", "26"],
        ["chr1", "chrX", "PAR1", "chrY", "chrM", "scaffold_1"],
    ],
)
def test_binomial_fit_matches_plink2(chromosomes):
    positions = np.arange(1, 121) * np.where(np.arange(120) % 10, 1, -1)
    path = write_fileset(chromosomes, positions)
    command = "plink2 --bfile x --pca 2 meanimpute --allow-extra-chr --memory 640 --threads 1"
    subprocess.run(command.split(), check=True)
    model = streampca.fit(path, 2, **BINOMIAL)
    assert np.count_nonzero(model.kept_features) == 54
    expected_variances = np.loadtxt("plink2.eigenval") * 54 / 59
    np.testing.assert_allclose(model.explained_variance, expected_variances, rtol=2e-5)
    scores = np.asarray(model.transform(path))
    expected_scores = np.loadtxt("plink2.eigenvec", usecols=(2, 3))
    np.testing.assert_allclose(
        abs(scores / np.linalg.norm(scores, axis=0)), abs(expected_scores), atol=1e-4
    )
    assert "Excluded 12 variant(s) with a negative position" in get_notes(model)
    assert "Excluded 54 non-autosomal variant(s)" in get_notes(model)


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ({}, 119),
        (BINOMIAL, 59),
        (BINOMIAL | {"select": {"chromosome": "1,X"}}, 119),
        (BINOMIAL | {"select": {"position": ":70"}}, 59),
        (BINOMIAL | {"select_features": "50:70"}, 10),
    ],
)
def test_kept_variant_count_depends_on_options(options, expected_count):
    model = streampca.fit(write_fileset(["1", "X"], np.arange(-1, 119)), 2, **options)
    assert np.count_nonzero(model.kept_features) == expected_count


def test_numbers_are_autosomes_if_x_is_named():
    model = streampca.fit(write_fileset(["23", "26", "29", "X"]), 2, **BINOMIAL)
    np.testing.assert_array_equal(model.kept_features, np.arange(120) < 90)


@pytest.mark.parametrize(
    ("chromosomes", "is_assumed"),
    [(["1", "23", "24", "26"], True), (["chr1", "chr23"], True), (["23", "X"], False)],
)
def test_exclusion_by_numeric_code_is_a_warning(chromosomes, is_assumed):
    dataset = streampca.open(write_fileset(chromosomes))
    variants = filter_variants(dataset, Options(n_components=2, **BINOMIAL))
    assert variants.warnings == (variants.notes if is_assumed else ())
    assert ("Human chromosome codes were assumed" in variants.notes[0]) == is_assumed
    assert streampca.fit(dataset, 2, **BINOMIAL).reading.warnings == variants.warnings


def test_nonhuman_chromosome_codes_require_select():
    path = write_fileset(["1", "23", "29", "30"])
    with pytest.raises(streampca.OptionError, match="chromosome=FIRST:LAST"):
        streampca.fit(path, 2, **BINOMIAL)
    assert streampca.fit(path, 2, select={"chromosome": "1:29"}, **BINOMIAL).n_features == 90


def test_fileset_without_autosomes_is_refused():
    with pytest.raises(streampca.OptionError, match=r"No variant .* is left.*chromosome=LIST"):
        streampca.fit(write_fileset(["X"]), 2, **BINOMIAL)


@pytest.mark.parametrize("has_contig_array", [True, False])
def test_vcf_zarr_excludes_contigs_by_name(has_contig_array):
    genotypes = (DOSAGES.T[..., None] > [0, 1]).astype("i1")
    group = zarr.open_group(write_vcf_zarr(genotypes, 3))
    contigs = ["chrX", "chr1", "chrM"]
    group.create_array("variant_contig", data=np.arange(120) // 40, dimension_names=["variants"])
    group["variant_position"][40] = -1
    if has_contig_array:
        group.create_array("contig_id", data=np.array(contigs, "T"), dimension_names=["contigs"])
    else:
        group.attrs["contigs"] = contigs
    model = streampca.fit("x.vcz", 2, **BINOMIAL)
    np.testing.assert_array_equal(np.flatnonzero(model.kept_features), np.arange(41, 80))
    assert "80 non-autosomal variant(s), on chrM, chrX" in get_notes(model)
    assert streampca.fit("x.vcz", 2, select={"variant_contig": "0"}, **BINOMIAL).n_features == 40


@pytest.mark.parametrize("scale_by", [None, "binomial"])
def test_inspect_suggests_binomial_scaling_unless_given(scale_by):
    options = Options(scale_by=scale_by)
    (choice,) = inspect_inputs([str(write_fileset(["1"]))], options)["choices"]
    assert any("--scale-by binomial" in note for note in choice["notes"]) == (scale_by is None)
