"""Files as people save them give the rows of a clean file, or a message that names the place."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import tracemalloc
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from djl_neo.calibration import decoding
from djl_neo.calibration.csv_records import read_csv
from djl_neo.calibration.input_limits import MAX_DEPTH, MAX_ROW_CHARACTERS
from djl_neo.calibration.json_records import read_json

TEXTS = ['She said "non", then left; café €5', "two\nlines, with a\ttab", "naïve — “quoted” | barred", "007"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def delimited(header=("id", "text"), **dialect):
    return table([header, *enumerate(TEXTS)], **dialect)


def parquet(records=RECORDS):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out, row_group_size=3)
    return out.getvalue()


def arrow(new):
    out, data = io.BytesIO(), pyarrow.Table.from_pylist(RECORDS)
    with new(out, data.schema) as writer:
        writer.write_table(data)
    return out.getvalue()


TEXT_FILES = {"a.jsonl": JSONL, "a.csv": delimited(), "a.txt": "\n\n".join(TEXTS) + "\n"}
SAVES = {
    "utf-8": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be with mark": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last line feed": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: ("\n \n" + text + "\n\n").encode(),
    "a stray zero": lambda text: text.encode() + b"\0",
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}
LAYOUTS = {
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "lines.csv": JSONL,
    "no_suffix": JSONL,
    "UPPER.JSONL.GZ": gzip.compress(JSONL.encode()),
    "pretty.jsonl": "".join(json.dumps(record, indent=2) for record in RECORDS),
    "commas.jsonl": JSONL.replace("}\n", "},\n"),
    "concatenated.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS}),
    "columns.json": json.dumps({"text": TEXTS}),
    "pandas.json": json.dumps({"id": dict(enumerate(range(4))), "text": dict(enumerate(TEXTS))}),
    "pandas_split.json": json.dumps({"columns": ["id", "text"], "data": list(enumerate(TEXTS))}),
    "semicolons.csv": delimited(delimiter=";"),
    "tabs.csv": delimited(delimiter="\t"),
    "bars.csv": delimited(delimiter="|"),
    "commas.tsv": delimited(),
    "excel.txt": delimited(delimiter="\t").encode("utf-16"),
    "quoted.csv": delimited(quoting=csv.QUOTE_ALL),
    "sep.csv": "sep=;\n" + delimited(delimiter=";"),
    "case.csv": delimited((" ID", "Text ")),
    "index.csv": delimited(("", "text")),
    "one_column.csv": table([["text"], *([text] for text in TEXTS)]),
    "title.csv": "Support tickets, March 2024\n\n" + delimited(),
    "padded_title.csv": "Support tickets;\n;\n" + delimited(delimiter=";"),
    "title_like_a_column.csv": "Prompts\n" + delimited(),
    "empty_rows.csv": delimited() + ",\n\n9,\n",
    "repeated_header.csv": delimited() + "id,text\n",
    "a.parquet": parquet(),
    "parquet.jsonl": parquet(),
    "images.parquet": parquet([{**record, "image": b"\xff\xd8"} for record in RECORDS]),
    "stream.arrow": arrow(pyarrow.ipc.new_stream),
    "file.arrow": arrow(pyarrow.ipc.new_file),
}


@pytest.mark.parametrize("name", TEXT_FILES)
@pytest.mark.parametrize("how", SAVES)
def test_every_encoding_gives_the_same_rows(read, warnings, name, how):
    assert read(name, SAVES[how](TEXT_FILES[name])) == TEXTS
    assert bool(warnings) == (how == "windows-1252")


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_rows(read, name):
    assert read(name, LAYOUTS[name]) == TEXTS


@pytest.mark.parametrize("name", TEXT_FILES)
@pytest.mark.parametrize("block", [24, 25, 31, 64])
def test_blocks_may_end_anywhere(read, monkeypatch, name, block):
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", block)
    assert read(name, TEXT_FILES[name].replace("\n", "\r\n")) == TEXTS


def test_whatever_is_skipped_is_counted(read, warnings):
    assert read("a.jsonl", '{"text": null}\n{"text": " ", "id": 1}\n{}\nnull\n{"text": NaN}\n{"text": "x"}') == ["x"]
    assert read("a.csv", "Export\nof Monday\nid,text\n1,x\n2,\n") == ["x"]
    assert warnings == [
        "calib_dataset: a.jsonl: 5 of 6 rows have no text and were skipped",
        "calib_dataset: a.csv: the header is on line 3; 2 above it were skipped as a title",
        "calib_dataset: a.csv: 1 of 2 rows have no text and were skipped",
    ]


def test_tables_that_need_no_quotes_keep_their_commas_and_quotes(read):
    texts = ["One, two; three", '"Stop," she said', "last"]
    assert read("a.csv", "text\n" + "\n".join(texts)) == texts
    assert read("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts


def test_text_that_begins_with_json_is_text(read):
    assert read("a.txt", '{"port": 80}\n\nis the default.') == ['{"port": 80}', "is the default."]


def zipped():
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a.jsonl", JSONL)
    return out.getvalue()


PRIVATE = "my SECRET is safe here"
REFUSALS = {
    "empty.jsonl": ("", "empty.jsonl: it is empty"),
    "empty.csv": ("\n\n", "it is empty"),
    "empty.parquet": ("", "it is empty"),
    "header.csv": ("id,text\n", "it is empty"),
    "nulls.jsonl": ('{"text": null}\n' * 3, "none of its 3 rows has text"),
    "cut.jsonl": (JSONL + '{"text": "SECRET\n' + JSONL, "cut.jsonl, line 5: the row that starts here is not valid"),
    "python.jsonl": ("\n{'text': 'SECRET'}", "line 2: the row that starts here is not valid JSON"),
    "cut.json": ('[\n{"text": "SECRET"},\n', "line 1: the JSON array is never closed"),
    "digits.jsonl": ('{"text": ' + "9" * 5000 + "}", "thousands of digits"),
    "unknown.csv": (
        f"Title\nfoo;bar\n1;{PRIVATE}\n",
        "line 2: cannot tell which column holds the text (found foo, bar)",
    ),
    "data_like_a_header.csv": ("kind,words\nquestion,SECRET\n", "line 1: cannot tell which column"),
    "headerless.csv": (f"SECRET,{PRIVATE}\n" * 3, "does not look like a header"),
    "twice.csv": ("text,Text\nSECRET,b\n", "two columns are called text"),
    "wide.csv": ('id,text\n1,"a\nb"\n2,SECRET, unquoted\n', "line 4: the row has 3 cells and the header 2"),
    "open.csv": ('id,text\n1,a\n2,"SECRET\n3,b\n', "line 3: a quoted cell is not closed"),
    "unknown.parquet": (parquet([{"foo": PRIVATE, "bar": 1}]), "row 1: cannot tell which column holds the text (found"),
    "cut.parquet": (parquet()[:-20], "not a whole Parquet or Arrow file"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "damaged or cut short"),
    "cyrillic.txt": ("Это довольно длинное предложение".encode("cp1251"), "save it as UTF-8"),
    "japanese.txt": ("これは少し長い日本語の文章です。漢字も含まれています。".encode("shift_jis"), "save it as UTF-8"),
    "cut16.txt": ("SECRET".encode("utf-16")[:-1], "starts as UTF-16"),
    "binary.txt": (bytes(range(256)) * 4 + bytes(100), "binary data"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "sheet.xlsx": (zipped(), "Office file"),
    "rows.pkl": (pickle.dumps(RECORDS), "pickle"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_bad_file_is_named_with_its_cause(refusal, name):
    content, expected = REFUSALS[name]
    assert expected in refusal(name, content)


def nested(depth):
    return '{"text": "x", "extra": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def test_nesting_is_limited(read, refusal):
    assert read("a.jsonl", nested(MAX_DEPTH)) == ["x"]
    assert read("a.jsonl", json.dumps({"text": "[{" * 1000})) == ["[{" * 1000]
    for depth in (MAX_DEPTH + 1, 1_000_000):
        assert "line 1: the row is nested more than 64 levels" in refusal("a.jsonl", nested(depth))


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl.gz", '\n{"text": "', "a"), ("line.csv.gz", "text\n", "a"), ("cell.csv.gz", 'text\n"', "a" * 999 + "\n")],
    ids=["json", "csv line", "csv cell"],
)
def test_an_endless_row_is_refused_in_bounded_memory(refusal, name, start, filler):
    megabyte = gzip.compress((filler * (1_000_000 // len(filler))).encode())
    tracemalloc.start()
    try:
        message = refusal(name, gzip.compress(start.encode()) + megabyte * 1000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "line 2: the row is longer than 32,000,000 characters" in message
    assert peak < 8 * MAX_ROW_CHARACTERS


def test_a_text_file_has_no_row_limit_and_loses_nothing(read):
    text = "word " * 1_000_000
    rows = read("a.txt", text)
    assert max(map(len, rows)) < 3_000_000
    assert " ".join(rows) == text.strip()


def blocks(text, size):
    return (text[start : start + size] for start in range(0, len(text), size))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(st.fixed_dictionaries({"text": VALUES}), max_size=5), st.integers(1, 30), st.booleans())
def test_streamed_json_equals_parsed_json(records, size, ascii_only):
    lines = "\n".join(json.dumps(record, ensure_ascii=ascii_only) for record in records)
    array = json.dumps(records, indent=1, ensure_ascii=ascii_only)
    assert list(read_json(blocks(lines, size))) == list(enumerate(records, 1))
    assert [record for _, record in read_json(blocks(array, size))] == records


@given(st.lists(st.text('ab ,;\t|"\né\u2028', max_size=12), max_size=6), st.sampled_from(",;\t|"), st.integers(1, 30))
def test_whatever_the_csv_module_writes_is_read_back(texts, delimiter, size):
    text = table([("id", "text"), *enumerate(texts)], delimiter=delimiter)
    records = read_csv(decoding.split_lines(blocks(text, size)), (), ",", pytest.fail)
    assert [record["text"] for _, record in records] == texts
