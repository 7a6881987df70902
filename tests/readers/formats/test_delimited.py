"""Text tables, as spreadsheets, R, pandas and NumPy write them."""

import gc
import gzip
import io
import os
import pickle
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca.basics import BufferPool
from streampca.readers.formats.delimited import parsing
from tests.conftest import run_python
from tests.peak_memory import IMPORT_PEAK_MEMORY
from tests.reference import assert_matches_svd, make_factor_data, preprocess

NAN = np.nan
X = np.array([[1.5, 2, -3.25], [4, NAN, 6e-3], [7.125, 8, 9]])
ROW_NAMES = ["Zürich", "b, c", "NA"]
R_CSV = '"","x","y","z"\n"Zürich",1.5,2,-3.25\n"b, c",4,NA,6e-03\n"NA",7.125,8,9\n'
TSV = "\tx\ty\tz\r\nZürich\t1.5\t2\t-3.25\r\nb, c\t4\t#N/A\t0.006\r\nNA\t7.125\t8\t9\r\n"
DIALECTS = {
    "write.csv": R_CSV.encode(),
    "write.table": R_CSV[3:].replace(",", " ").replace("b ", "b,").encode(),
    "write.table with commas": R_CSV[3:].encode(),
    "byte order mark": R_CSV.encode("utf-8-sig"),
    "CRLF": R_CSV.replace("\n", "\r\n").encode(),
    "CR": R_CSV.replace("\n", "\r").encode(),
    "no final newline": R_CSV.strip().encode(),
    "gzip": gzip.compress(TSV.encode()),
    "decimal commas": ";x;y;z\nZürich;1,5;2;-3,25\nb, c;4;;0,006\nNA;7,125;8;9\n".encode(),
    "tabs and decimal commas": TSV.replace(".", ",").encode(),
    "semicolons and points": TSV.replace("\t", ";").encode(),
    "empty rows and columns": (R_CSV.replace("\n", ",,\n") + ",,,,,\n,,,,,\n\n").encode(),
    "empty first column": "".join(f",{line}\n" for line in R_CSV.splitlines()).encode(),
    "title": ("Arrests,,,\n,,,\n# per year\n" + R_CSV).encode(),
    "sep line": ("sep=,\n" + R_CSV).encode(),
    "spaces and minus signs": TSV.replace("\t", " \t ").replace("-", "−").encode(),
    "all quoted": R_CSV.replace("1.5,2", '"1.5","2"').replace(",NA,", ',"",').encode(),
}


def write_file(text, path="x.csv"):
    Path(path).write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def read_values(data, **options):
    source = streampca.open(data, **options).source
    with BufferPool() as buffer_pool:
        return source.read(slice(0, source.shape[0]), slice(0, source.shape[1]), buffer_pool).copy()


def read_labels(data, name="sample", **options):
    return streampca.open(data, **options).samples.coordinates[name].values.tolist()


def get_notes(data, **options):
    return " ".join(streampca.open(data, **options).describe_reading().notes)


@pytest.fixture
def parsed_files(monkeypatch):
    """The name of the file of each parsing pass."""
    names, parse = [], parsing.ParsedTable

    def record_and_parse(location, *arguments):
        names.append(location.name)
        return parse(location, *arguments)

    monkeypatch.setattr(parsing, "ParsedTable", record_and_parse)
    return names


@pytest.fixture(params=["narrow", "wide"])
def each_parser(request, monkeypatch):
    if request.param == "wide":
        monkeypatch.setattr(parsing, "_MAX_READER_COLUMN_COUNT", 0)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects_give_the_same_table(dialect, each_parser):
    path = write_file(DIALECTS[dialect], "x.tsv.gz" if dialect == "gzip" else "x.csv")
    data = streampca.open(path)
    np.testing.assert_array_equal(read_values(data), X)
    assert read_labels(data) == ROW_NAMES
    assert data.features.load_item_labels().tolist() == ["x", "y", "z"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-32"])
def test_encoding_other_than_utf8_needs_the_option(encoding):
    write_file(TSV.encode(encoding))
    with pytest.raises(streampca.InputError, match=r"not utf-8 text.*encoding=cp1252"):
        streampca.open("x.csv")
    data = streampca.open("x.csv", read_options={"encoding": encoding})
    np.testing.assert_array_equal(read_values(data), X)
    assert read_labels(data) == ROW_NAMES


@pytest.mark.parametrize(
    "options",
    [{}, {"fmt": "%10.4f"}, {"header": "x y z"}, {"delimiter": ",", "header": "x,y,z"}],
)
def test_savetxt_output_is_read(options):
    np.savetxt("x.txt", X, **options)
    data = streampca.open("x.txt")
    np.testing.assert_array_equal(read_values(data), X)
    assert (data.features.load_item_labels() is None) == ("header" not in options)
    assert ("not as a header" in get_notes(data)) == ("header" not in options)


@pytest.mark.parametrize(
    "columns",
    [range(12), range(2001, 2013), np.geomspace(400, 700, 12), np.arange(12) * 5 % 12 + 100],
)
def test_numeric_header_needs_an_index_column_or_the_option(columns):
    frame = pd.DataFrame(x := make_factor_data(9, 12).astype(float), columns=columns)
    frame.to_csv("indexed.csv")
    np.testing.assert_array_equal(read_values("indexed.csv"), x)
    frame.to_csv("x.csv", index=False)
    with pytest.raises(streampca.InputError, match=r"line 1 could.*header=0.*header=none"):
        streampca.open("x.csv")
    np.testing.assert_array_equal(read_values("x.csv", read_options="header=0"), x)
    np.testing.assert_array_equal(read_values("x.csv", read_options="header=none"), [columns, *x])


def test_suggested_header_index_counts_titles_but_not_blank_lines():
    write_file("Spectra\n\n,,\n400,500,600\n0.5,0.25,0.75\n0.1,0.3,0.2\n")
    with pytest.raises(streampca.InputError, match=r"line 4 could.*header=2"):
        streampca.open("x.csv")
    expected = pd.read_csv("x.csv", header=2, names=list("abc"))
    np.testing.assert_array_equal(read_values("x.csv", read_options="header=2"), expected)


def test_column_levels_are_refused_until_header_lists_them():
    columns = pd.MultiIndex.from_product([["t", "u"], [500, 850]])
    pd.DataFrame(x := make_factor_data(9, 4).astype(float), columns=columns).to_csv("x.csv")
    with pytest.raises(streampca.InputError, match=r"line 2 could.*header=\[0,1\].*header=0"):
        streampca.open("x.csv")
    data = streampca.open("x.csv", read_options="header=[0,1]")
    np.testing.assert_array_equal(read_values(data), x)
    assert data.features.load_item_labels().tolist() == ["t_500", "t_850", "u_500", "u_850"]


def test_row_levels_are_labels_unless_the_model_has_them_as_features():
    index = pd.MultiIndex.from_product([["p", "q"], range(2000, 2003)])
    pd.DataFrame(x := make_factor_data(6, 3).astype(float), index, list("abc")).to_csv("x.csv")
    np.testing.assert_array_equal(read_values("x.csv"), x)
    assert read_labels("x.csv", "column_2") == [2000, 2001, 2002] * 2
    assert read_values("x.csv", dataset="all").shape == (6, 4)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("x,y\n1,?\n3,4\n5,6\n", {"na_values": "?"}),
        ("x,y\n1,-999.0\n3,n.d.\n5,-999\n7,NA\n8,9\n", {"na_values": [-999, "n.d."]}),
        ('x,y\n"1,234.5",2\n"-2,000,000",4\n', {"thousands": ","}),
        ("x;y\n1.050;2,5\n950;4\n", {"sep": ";", "thousands": ".", "decimal": ","}),
        ("x;y\n1,050;2\n950;4\n", {"sep": ";", "decimal": ","}),
        ("x:y\n1:2\n3:4\n", {"sep": ":"}),
        ("x \ty\n 1\t\t2\n3   4 \n", {"sep": r"\s+"}),
        ("x y z\n1  3\n4 5 6\n", {"sep": " "}),
        ("x,y\nm,kg\n1,2\n3,4\nend\n", {"skiprows": [1, 4]}),
        ("a,b\n\nc,d\nx,y\n1,2\n3,4\n", {"skiprows": 2, "header": 1}),
        ("x,y\n500,850\n1,2\n3,4\n", {"header": [0, 1]}),
        ('%a,"b\nx,y\n1,2%c\n%d\n3,4\n', {"comment": "%"}),
    ],
)
def test_read_options_agree_with_pandas(text, options, each_parser, tune):
    tune(parsed_character_count=6)
    expected = pd.read_csv(io.StringIO(text), **options)
    np.testing.assert_array_equal(read_values(write_file(text), read_options=options), expected)


def test_comment_skips_long_metadata_above_and_below_the_table():
    metadata = '!Sample_title\t"a"\t"b"\n' * 20_000
    table = '"ID_REF"\t"GSM1"\t"GSM2"\n"10_at!"\t1.5\t2\n"11_at"\t3\t4\n'
    write_file(f"{metadata}\n!series_matrix_table_begin\n{table}!series_matrix_table_end\n")
    data = streampca.open("x.csv", read_options="comment=!", sample_labels="ID_REF")
    np.testing.assert_array_equal(read_values(data), [[1.5, 2], [3, 4]])
    assert read_labels(data) == ["10_at!", "11_at"]


def test_read_options_reach_the_model_from_the_shell_and_a_config(shell):
    x = make_factor_data(20, 3).astype(float)
    rows = "".join(";".join(map(str, row)) + "\n" for row in x)
    write_file(f"a;b;c\nm;s;kg\n{rows}?;?;?\n!end\n")
    settings = [f"--read-options={text}" for text in ("skiprows=[1]", "na_values=?", "comment=!")]
    shell("fit", "x.csv", *settings, "--missing", "drop-samples", "-k", 2, "--out", "typed")
    Path("jobs.yaml").write_text(
        "jobs:\n  - input: x.csv\n    out: listed\n    n_components: 2\n    missing: drop-samples\n"
        "    read_options: {sep: ;, header: [0, 1], na_values: ['?', -999], comment: '!'}\n"
    )
    shell("run", "jobs.yaml")
    for run in ("typed", "listed"):
        assert_matches_svd(model := streampca.load(run), preprocess(x))
        scores = np.asarray(model.transform("x.csv"))[:20]
        np.testing.assert_allclose(scores, preprocess(x) @ model.components.T, atol=1e-3)


def test_copies_are_shared_only_for_equal_read_options(parsed_files):
    write_file("x,y\n1,2\n3,4\n")
    handles = [streampca.open("x.csv", read_options={"na_values": n}) for n in (1, 2, 1)]
    assert [np.isnan(read_values(handle)).argmax() for handle in handles] == [0, 1, 0]
    assert len(parsed_files) == 2


def test_empty_rows_are_counted_in_a_note():
    assert "Skipped 2 empty rows." in get_notes(write_file("x,y\n1,2\n,\n\n3,4\n,\n"))


def test_header_may_start_with_the_signature_of_a_binary_format():
    np.testing.assert_array_equal(
        read_values(write_file("PAR1,PAR2\n1,2\n3,4\n")), [[1, 2], [3, 4]]
    )


def test_spaces_in_labels_are_not_separators():
    write_file("name,x,y\nplot 1 2 5 a,1,2\nplot 3 4 6 b,3,4\n")
    np.testing.assert_array_equal(read_values("x.csv"), [[1, 2], [3, 4]])


def test_booleans_are_numbers(each_parser):
    write_file("x,y\nTRUE,2\nfalse,4\n")
    np.testing.assert_array_equal(read_values("x.csv"), [[1, 2], [0, 4]])


def test_identifiers_keep_leading_zeros_and_all_digits():
    large_job = 2**62 + 1
    write_file(f"x,zip,user_id,y\n1,02134,{large_job},2\n3,94110,{large_job + 1},5\n")
    np.testing.assert_array_equal(read_values("x.csv"), [[1, 2], [3, 5]])
    assert read_labels("x.csv", sample_labels="zip") == ["02134", "94110"]
    assert read_labels("x.csv", "user_id") == [large_job, large_job + 1]


def write_long_table(last_row):
    rows = [f"{n % 7},{n % 5},{90000 + n},{n % 22 + 1}" for n in range(3000)]
    return write_file("\n".join(["x,y,zip,chromosome", *rows, last_row, ""]))


def test_late_fractions_and_leading_zeros_need_one_pass(tune, parsed_files):
    tune(parsed_character_count=5000)
    data = streampca.open(write_long_table("1,2.5,02134,3"), sample_labels="zip")
    assert read_values(data)[-2:].tolist() == [[3, 4, 8], [1, 2.5, 3]]
    assert read_labels(data)[-2:] == ["92999", "02134"]
    assert len(parsed_files) == 1


def test_late_text_is_refused_unless_the_column_is_not_a_feature(tune, each_parser):
    tune(parsed_character_count=5000)
    write_long_table("1,2,93000,X")
    with pytest.raises(streampca.InputError, match=r"x.csv has 'X' in line 3002, column chromos"):
        streampca.open("x.csv")
    assert read_labels("x.csv", sample_labels="chromosome")[-2:] == ["8", "X"]
    assert read_values("x.csv", dataset="numeric").shape == (3001, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n3\n5,6\n7,8\n", r"1 cell in line 3, and 2 in most.*skiprows=\[2\]"),
        ('x,y\n1,2\n3,"1,234.5"\n5,6\n', "'1,234.5' in line 3, column y.*thousands"),
        ("x\ty\n1\t1,234\n3\t5,678\n", "'1,234' in line 2.*decimal=,.*thousands=,"),
        ("x;y\n1;950\n3;1,050\n", "'1,050' in line 3.*decimal=,.*thousands=,"),
        ("x\ty\n1\t950\n3\t1.050\n", r"'1.050' in line 3.*decimal=\..*thousands=\."),
        ("x;y\n1,5;2\n3,5;1.234\n", "'1.234' in line 3, column y"),
        ("x,y\n1,5%\n3,6%\n", "'5%' in line 2, column y"),
        ("x,y\n1,2\n3,#DIV/0!\n4,5\n", "'#DIV/0!' in line 3, column y.*na_values=#DIV/0!"),
        ("x,y\nm,kg\n1,2\n4,5\n", r"'m' in line 2, column x.*skiprows=\[1\]"),
        (",x,y\na,1,2\nb,3,5\nTotal,4,7\n,,\n", "last row of x.csv says 'Total'"),
        ('x,y,z\n1,2,a\n3,4,"b\n5,6,c\n', "quote in line 3 that is not closed"),
        ("x,y,z,w\n1,2\n3,4\n", "4 names in line 1, but 2 cells"),
        ("x,y\n1,2\n".encode("utf-16-le"), "binary data, or needs encoding"),
        ("x,y\n", "empty"),
        ("\n\n", "empty"),
        ("x,y\na,b\n", "no numeric"),
    ],
)
def test_invalid_or_ambiguous_file_is_refused_with_line_and_option(text, message, each_parser):
    with pytest.raises(streampca.InputError, match=message):
        streampca.open(write_file(text))


def test_quoted_cells_may_span_lines_and_blocks(tune, each_parser):
    tune(parsed_character_count=50)
    table = pd.DataFrame(x := make_factor_data(30, 3).astype(float)).add_prefix("c")
    table["note"] = notes = [f'line\n"{n}", and\nmore' for n in range(30)]
    table.to_csv("x.csv", index=False)
    np.testing.assert_array_equal(read_values("x.csv"), x)
    assert read_labels("x.csv", sample_labels="note") == notes


def test_text_columns_are_sample_vectors():
    catalog = streampca.open(write_file("x,batch,y\n1,a,2\n3,b,5\n")).selected_inputs[0].catalog
    assert catalog.text_vectors()["batch"].values.tolist() == ["a", "b"]


def test_columns_of_several_files_are_matched_by_name():
    write_file("x,y,note\n1,2,a\n", "1.csv")
    write_file("note,y,x\n,4,3\n", "2.csv")
    np.testing.assert_array_equal(read_values("?.csv"), [[1, 2], [3, 4]])


def test_batch_parses_once_for_all_passes_and_jobs(shell, parsed_files, large_job):
    pd.DataFrame(x := make_factor_data(200, 30).astype(float)).to_csv("x.csv")
    Path("jobs.yaml").write_text(
        "jobs:\n"
        "  - {name: a, input: x.csv, out: run, n_components: 3, solver: randomized}\n"
        "  - {name: b, command: transform, model: run, input: x.csv, out: scores.npy}\n"
    )
    shell("run", "jobs.yaml")
    assert parsed_files == ["x.csv"]
    assert_matches_svd(model := streampca.load("run"), preprocess(x))
    np.testing.assert_allclose(np.load("scores.npy"), preprocess(x) @ model.components.T, atol=1e-3)


def test_unpickled_source_creates_its_own_unnamed_copy(parsed_files):
    def count_copies():
        gc.collect()
        return Path("/proc/self/maps").read_text().count(os.path.abspath("temporary"))

    os.mkdir("temporary")
    with dask.config.set({"temporary-directory": "temporary"}):
        pickled = pickle.dumps(streampca.open(write_file(R_CSV)).source)
        assert count_copies() == 0
        source = pickle.loads(pickled)
        with BufferPool() as buffer_pool:
            for _ in range(2):
                np.testing.assert_array_equal(source.read(slice(0, 3), slice(0, 3), buffer_pool), X)
        assert count_copies() and not os.listdir("temporary") and len(parsed_files) == 2


def test_unusable_temporary_directory_is_named():
    with (
        dask.config.set({"temporary-directory": "absent"}),
        pytest.raises(streampca.StreamPCAError, match=r"absent failed.*TMPDIR"),
    ):
        streampca.open(write_file(R_CSV))


def test_modified_file_is_parsed_again():
    data = streampca.open(write_file("x,y\n1,2\n3,4\n"))
    write_file("x,y\n1,2\n3,4\n5,6\n")
    assert read_values(data).shape == (3, 2)


@pytest.mark.parametrize("path", ["x.csv", "x.arrow"])
def test_table_larger_than_memory_stays_within_the_budget(path):
    import pyarrow as pa

    x = np.random.default_rng(0).integers(10, size=(5000, 100))
    table = pd.DataFrame(x).add_prefix("c")
    if path == "x.csv":
        header, _, rows = table.to_csv(index=False).partition("\n")
        write_file(f"{header}\n{rows * 40}")
    else:
        with pa.ipc.new_file(path, (batch := pa.record_batch(table)).schema) as file:
            file.write(pa.concat_batches([batch] * 40))
    growth = run_python(
        "import streampca, pyarrow.csv, pyarrow.compute\n"
        f"{IMPORT_PEAK_MEMORY}\n"
        "streampca.fit([[1, 2], [3, 5], [2, 1]], 1)\n"
        "before = peak()\n"
        f"assert streampca.fit({path!r}, 2, memory='120MB').n_samples == 200_000\n"
        "print(peak() - before)"
    )
    assert int(growth) < 120e6 < 40 * x.nbytes


def test_us_arrests_matches_published_values(public_data, shell):
    path = public_data / "reference/USArrests.csv"
    shell("fit", path, "--scale", "-k", 4, "--out", "run")
    shell("transform", "run", path, "--out", "scores.zarr")
    model = streampca.load("run")
    expected = [2.4802416, 0.9897652, 0.3565632, 0.1734301]
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-6)
    first = [0.53589947, 0.58318363, 0.27819087, 0.54343209]
    np.testing.assert_allclose(model.components[0], first, rtol=1e-6)
    scores = xr.open_zarr("scores.zarr", consolidated=False).scores
    assert scores["sample"].values[[0, -1]].tolist() == ["Alabama", "Wyoming"]


def test_space_as_thousands_separator_does_not_split_cells():
    path = write_file("a;b\n5 126,00;4 868,50\n1 000,25;2 000,00\n3 000,00;4 000,75\n")
    expected = [[5126, 4868.5], [1000.25, 2000], [3000, 4000.75]]
    np.testing.assert_array_equal(read_values(path, read_options={"thousands": " "}), expected)
    with pytest.raises(streampca.InputError, match="thousands"):
        read_values(path)


@pytest.mark.parametrize(
    "text",
    [
        "5.1,4.8,?,5.3\n1.5,0.5,3.5,2.5\n4.5,1.5,3.5,2.5\n",
        "country,2001,2002,2003\nx,7,2,5\ny,1,9,4\n",
        ",400.5,401.5,402.5\na,1.5,0.5,3.5\nb,4.5,1.5,3.5\na,2.5,1.5,3.5\n",
    ],
)
def test_first_row_of_mostly_numbers_is_refused_as_ambiguous(text):
    with pytest.raises(streampca.InputError, match="line 1 could hold column labels or samples"):
        read_values(write_file(text))


def test_na_values_match_with_decimal_comma():
    path = write_file("a;b\n1,5;-999,90\n2,5;3,5\n")
    actual = read_values(path, read_options={"na_values": "-999,9"})
    np.testing.assert_array_equal(actual, [[1.5, NAN], [2.5, 3.5]])


def test_line_with_only_a_tab_is_an_empty_row():
    actual = read_values(write_file("a,b\n1.5,2\n\t\n3,4\n"))
    np.testing.assert_array_equal(actual, [[1.5, 2], [3, 4]])


@pytest.mark.parametrize("data", [b"\0\0\1\2" * 9, b"\xff\x81\0\0" * 9])
def test_binary_dat_file_is_refused_with_engine_option(data):
    with pytest.raises(streampca.InputError, match="engine=NAME"):
        read_values(write_file(data, "cube.dat"))


def test_fingerprint_covers_read_options():
    def get_fingerprint(*na_values):
        return streampca.open("x.csv", read_options={"na_values": list(na_values)}).fingerprint

    write_file("a,b\n1.5,-999\n2.5,3\n")
    assert get_fingerprint(-999, "?") == get_fingerprint("?", -999)
    assert get_fingerprint(-999) != get_fingerprint(-998)
