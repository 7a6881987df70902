"""PLINK filesets, against bed-reader and plink2."""

import os
import shutil
import subprocess
from pathlib import Path

import bed_reader
import fsspec
import numpy as np
import pytest

import streampca
from streampca.basics import BufferPool
from tests.reference import assert_matches_svd, preprocess
from tests.stores import write_plink

G = np.random.default_rng(0).binomial(2, np.linspace(0.2, 0.8, 30), (23, 30)).astype("f4")
WITH_MISSING = np.where(np.random.default_rng(1).random(G.shape) < 0.05, np.nan, G)


def read_values(data, rows=slice(0, 23), columns=slice(0, 30)):
    with BufferPool() as buffer_pool:
        return streampca.open(data).source.read(rows, columns, buffer_pool).copy("K")


def get_labels(axes):
    return {name: coordinate.values.tolist() for name, coordinate in axes.coordinates.items()}


def edit_file(path, change):
    Path(path).write_text(change(Path(path).read_text()))


@pytest.mark.parametrize("major", ["SNP", "individual"])
@pytest.mark.parametrize("rows", [np.s_[0:23], np.s_[4:12], np.s_[3:5], np.s_[22:23]])
def test_dosages_match_bed_reader(major, rows):
    expected = bed_reader.open_bed(write_plink(WITH_MISSING, "usual")).read()
    with bed_reader.create_bed("x.bed", *G.shape, major=major) as writer:
        for vector in WITH_MISSING.T if major == "SNP" else WITH_MISSING:
            writer.write(np.ascontiguousarray(vector))
    block = read_values("x.bed", rows, slice(5, 27))
    np.testing.assert_array_equal(block, expected[rows, 5:27])
    assert block.dtype == np.float32 and (block.flags.f_contiguous or major != "SNP")


def test_missing_calls_are_nan(large_job):
    with pytest.raises(streampca.InputError, match="NaN"):
        streampca.fit(write_plink(WITH_MISSING), 3)
    filled = np.where(
        np.isnan(WITH_MISSING), np.nanmean(WITH_MISSING.astype(float), axis=0), WITH_MISSING
    )
    assert_matches_svd(streampca.fit("x.bed", 3, missing="mean"), preprocess(filled))


@pytest.mark.skipif(not shutil.which("plink2"), reason="it needs plink2")
def test_plink2_output_is_read():
    def run_plink2(arguments):
        subprocess.run(["plink2", "--memory", "640", *arguments.split()], check=True)

    run_plink2("--dummy 23 30 0.1 acgt --seed 1 --make-bed --out x")
    np.testing.assert_array_equal(read_values("x.bed"), bed_reader.open_bed("x.bed").read())
    run_plink2("--bfile x --make-pgen --out x")
    with pytest.raises(streampca.InputError, match="--pfile PREFIX --make-bed"):
        streampca.open("x.pgen")


def test_fam_and_bim_columns_are_coordinates():
    write_plink(G[:2, :3])
    Path("x.fam").write_text("\ufeffF1 007 0 0 1 -9 extra\r\n\r\nF1\tNA  007 0 2 1.5\r\n")
    Path("x.bim").write_text("1 rs1 0 10 A G\n1\trs1\t0\t10\tT\tG\nX . 0.5 3000000000 T C")
    data = streampca.open("x.bed")
    samples = get_labels(data.samples)
    np.testing.assert_array_equal(samples.pop("phenotype"), [np.nan, 1.5])
    assert data.samples.load_item_labels().tolist() == samples.pop("IID") == ["007", "NA"]
    assert samples == {
        "FID": ["F1", "F1"],
        "father": ["0", "007"],
        "mother": ["0", "0"],
        "sex": ["1", "2"],
    }
    assert get_labels(data.features) == {
        "variant": ["rs1", "rs1", "X:3000000000:C:T"],
        "chromosome": ["1", "1", "X"],
        "position": [10, 10, 3_000_000_000],
        "counted_allele": ["A", "T", "T"],
        "other_allele": ["G", "G", "C"],
    }


@pytest.mark.parametrize("path", ["a.b.bim", "a.b.fam", "a.b", "a.b.*"])
def test_fileset_opens_by_any_member_or_prefix(path):
    write_plink(G, "a.b")
    assert streampca.open(path).shape == G.shape
    np.testing.assert_array_equal(read_values(path), G)


def test_remote_fileset_is_read():
    write_plink(WITH_MISSING)
    memory = fsspec.filesystem("memory")
    for suffix in ("bed", "bim", "fam"):
        memory.pipe(f"/plink/x.{suffix}", Path(f"x.{suffix}").read_bytes())
    np.testing.assert_array_equal(read_values("memory://plink/x.fam"), WITH_MISSING)
    memory.rm("/plink/x.bim")
    with pytest.raises(streampca.InputError, match=r"needs memory://plink/x\.bim beside it"):
        streampca.open("memory://plink/x.bed")
    memory.rm("/plink", recursive=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate("x.bed", 100), "has 100 bytes, but the 23 people.*need 183"),
        (lambda: os.truncate("x.bed", 2), "has 2 bytes"),
        (lambda: edit_file("x.bim", lambda text: text.split("\n", 1)[1]), "29 variants in x.bim"),
        (lambda: edit_file("x.fam", lambda text: text * 2), "46 people in x.fam"),
        (
            lambda: edit_file("x.fam", lambda text: text + "F I\n"),
            "line 24 of x.fam: it has 2 fields",
        ),
        (lambda: edit_file("x.bim", "CHR ID CM POS A1 A2\n".__add__), "line 1 of x.bim.*no header"),
        (lambda: os.remove("x.fam"), "needs x.fam beside it"),
    ],
)
def test_damaged_fileset_is_refused(damage, message):
    write_plink(G)
    damage()
    with pytest.raises(streampca.InputError, match=message):
        streampca.fit("x.bed", 2)


def test_bim_edit_changes_fingerprint():
    before = streampca.open(write_plink(G)).fingerprint
    edit_file("x.bim", lambda text: text.replace("sid1\t", "renamed\t"))
    assert streampca.open("x.bed").fingerprint != before


def test_filesets_stack_by_samples_not_chromosomes():
    samples = [f"p{index}" for index in range(23)]
    halves = [write_plink(G[:9], "a", iid=samples[:9]), write_plink(G[9:], "b", iid=samples[9:])]
    assert_matches_svd(streampca.fit(halves, 3), preprocess(G))
    for index, block in enumerate(np.split(G, 2, axis=1), 1):
        write_plink(block, f"chr{index}", chromosome=[index] * 15)
    for align in (None, "intersect", "union"):
        with pytest.raises(streampca.InputError, match=r"same samples.*concat=.features"):
            streampca.fit("chr*.bed", 3, align=align)


def test_chromosome_range_is_numeric():
    chromosomes = np.repeat(["1", "2", "10", "22", "23", "X"], 5)
    model = streampca.fit(write_plink(G, chromosome=chromosomes), 2, select={"chromosome": "2:22"})
    assert_matches_svd(model, preprocess(G[:, 5:20]))
