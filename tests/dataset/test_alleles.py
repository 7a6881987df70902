"""Matching variants between PLINK filesets: swapped alleles and equivalent codes."""

import bed_reader
import numpy as np
import pytest

import streampca
from tests.reference import assert_matches_svd, preprocess

DOSAGES = np.random.default_rng(0).binomial(2, 0.4, (23, 30)).astype("f4")


def write_fileset(prefix, variants, swapped=(), dosages=DOSAGES, **columns):
    """Write the columns `variants` of `dosages`. Those in `swapped` count their other allele."""
    is_swapped, values = np.isin(variants, swapped), dosages[:, variants]
    properties = {
        "iid": [f"{prefix}{index}" for index in range(len(dosages))],
        "sid": [f"rs{index}" for index in variants],
        "chromosome": [str(1 + index // 2) for index in variants],
        "bp_position": [100 + index for index in variants],
        "allele_1": np.where(is_swapped, "G", "A"),
        "allele_2": np.where(is_swapped, "A", "G"),
    }
    path = f"{prefix}.bed"
    bed_reader.to_bed(path, np.where(is_swapped, 2 - values, values), properties | columns)
    return path


def project(model, dosages):
    return np.nan_to_num(dosages - model.mean) @ model.components.T


def test_stored_model_reads_swapped_alleles_as_two_minus_dosage(shell):
    streampca.fit(write_fileset("cohort", range(20)), 2, missing="mean").save("model.zarr")
    dosages = DOSAGES.copy()
    dosages[0, 7] = np.nan
    query = write_fileset("query", range(20), [3, 7], dosages)
    result = shell("transform", "model.zarr", query, "--out", "scores.npy")
    assert "2 variant(s) are swapped" in result.out + result.err
    assert "rs3, rs7" in result.out + result.err
    expected = project(streampca.load("model.zarr"), dosages[:, :20])
    np.testing.assert_allclose(np.load("scores.npy"), expected, atol=1e-5)


@pytest.mark.parametrize("align", ["intersect", "union"])
@pytest.mark.parametrize("variants", [range(20), range(19, -1, -1), range(25, 3, -1)])
def test_swapped_alleles_are_flipped_after_alignment(align, variants):
    cohort, query = write_fileset("c", range(20)), write_fileset("q", variants, [7, 24])
    model, is_present = streampca.fit(cohort, 2, missing="mean"), np.isin(range(20), variants)
    expected = project(model, np.where(is_present, DOSAGES[:, :20], np.nan))
    np.testing.assert_allclose(model.transform(query, align=align), expected, atol=1e-5)
    shared = DOSAGES[:, :20][:, is_present]
    stacked = streampca.fit([cohort, query], 2, align="intersect")
    assert_matches_svd(stacked, preprocess(np.vstack([shared, shared])))


def test_union_keeps_positions_and_alleles():
    paths = [write_fileset("a", range(10)), write_fileset("b", [14, 3, 12], [12])]
    model = streampca.fit(paths, 2, align="union", missing="mean")
    coordinates = model.features.coordinates
    assert coordinates["position"].values.tolist() == [*range(100, 110), 114, 112]
    assert coordinates["counted_allele"].values.tolist() == ["A"] * 11 + ["G"]
    expected = project(model, np.column_stack([DOSAGES[:, [*range(10), 14]], 2 - DOSAGES[:, 12]]))
    np.testing.assert_allclose(model.transform(write_fileset("q", range(15))), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("fitted", "query", "is_swapped"),
    [
        ("AG", "0G", False),
        ("AG", ".g", False),
        ("AG", "00", False),
        ("0G", "A0", False),
        ("AG", "0A", True),
        ("0G", "G0", True),
        ("0G", "0A", True),
    ],
)
def test_unknown_allele_matches_any_allele(fitted, query, is_swapped):
    paths = [
        write_fileset(prefix, range(3), allele_1=[pair[0], *"AA"], allele_2=[pair[1], *"GG"])
        for prefix, pair in (("cohort", fitted), ("query", query))
    ]
    model, dosages = streampca.fit(paths[0], 2), DOSAGES[:, :3].copy()
    dosages[:, 0] = 2 - dosages[:, 0] if is_swapped else dosages[:, 0]
    np.testing.assert_allclose(model.transform(paths[1]), project(model, dosages), atol=1e-5)


@pytest.mark.parametrize("align", [None, "intersect"])
def test_other_allele_is_refused_only_for_a_used_variant(align):
    cohort, query = write_fileset("c", range(4)), write_fileset("q", range(4), allele_1=[*"AAAT"])
    with pytest.raises(streampca.InputError, match="counted_allele is T instead of A, for rs3"):
        streampca.fit(cohort, 2).transform(query, align=align)
    with pytest.raises(streampca.InputError, match="for rs3"):
        streampca.open([cohort, query], align=align)
    model = streampca.fit(cohort, 2, select_features=[0, 1, 2])
    scores = model.transform([query, cohort], align=align)
    expected = preprocess(DOSAGES[:, :3]) @ model.components[:, :3].T
    np.testing.assert_allclose(scores, np.vstack([expected, expected]), atol=1e-5)


@pytest.mark.parametrize("ids", [["rs0", "rs1", "rs2"], ["."] * 3])
def test_chromosome_spellings_are_equal(ids):
    cohort = write_fileset("c", range(3), chromosome=["1", "X", "MT"], sid=ids)
    model = streampca.fit(cohort, 2)
    for chromosomes in (["chr1", "chrX", "chrM"], ["1", "23", "26"]):
        query = write_fileset("q", range(3), chromosome=chromosomes, sid=ids)
        expected = project(model, DOSAGES[:, :3])
        np.testing.assert_allclose(model.transform(query), expected, atol=1e-5)


def test_chromosome_23_is_not_x_in_a_species_with_more_autosomes():
    model = streampca.fit(write_fileset("c", range(3), chromosome=["1", "23", "29"]), 2)
    with pytest.raises(streampca.InputError, match="chromosome is X instead of 23, for rs1"):
        model.transform(write_fileset("q", range(3), chromosome=["1", "X", "29"]))
