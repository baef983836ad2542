import base64
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from djl_neo.errors import InputError
from djl_neo.settings.properties import (
    MAX_FILE_BYTES,
    format_properties,
    parse_entries,
    read_file,
    read_properties,
    write_properties,
)

SYNTAX = [*"\\\\\\\n\r \t\f=:#!untrf0a", "\r\n", "\\\n", "\\u00e9", "\\ud83d\\ude00", "\x0b", "\x85", "\xa0", "é"]
AWKWARD_TEXT = st.lists(st.sampled_from(SYNTAX), max_size=30).map("".join)


@pytest.fixture(scope="module")
def java_reads():
    """What the real java.util.Properties makes of some bytes, or None if it rejects them. One JVM serves all."""
    command = ["java", "-XX:TieredStopAtLevel=1", str(Path(__file__).with_name("PropertiesOracle.java"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as java:

        def read(content):
            print(base64.b64encode(content).decode(), file=java.stdin)
            reply = java.stdout.readline()
            assert reply, "Java has exited"
            if reply.strip() == "malformed":
                return None
            pairs = (pair.split("=") for pair in reply.split())
            return dict([bytes.fromhex(half).decode("utf-16-be", "surrogatepass") for half in pair] for pair in pairs)

        yield read


@settings(max_examples=200)
@given(properties=st.dictionaries(AWKWARD_TEXT | st.text(), AWKWARD_TEXT | st.text(), max_size=4))
@example(properties={"option.chat_template": "a\nengine=MPI\\", "#key": "  s3://b/模型/😀 ", "": ""})
def test_java_reads_back_what_we_write(java_reads, properties):
    text = format_properties(properties)
    assert java_reads(text.encode("ascii")) == properties
    assert {entry.key: entry.value for entry in parse_entries(text)} == properties


@settings(max_examples=600)
@given(text=AWKWARD_TEXT)
@example(text="a=b\\\n\n#c\\\nd")
@example(text="\\\n#a=b")
@example(text="a\\\n#b")
def test_we_read_any_text_as_java_does(java_reads, text):
    try:
        ours = {entry.key: entry.value for entry in parse_entries(text)}
    except InputError:
        ours = None
    theirs = java_reads(text.encode("latin-1"))
    for properties in filter(None, (ours, theirs)):
        properties.pop("", None)  # A lone backslash at the very end gives Java an empty key, which is no option.
    assert ours == theirs


def test_entries_know_the_line_where_they_begin():
    text = "# note\r\n\r\na : 1\r\nb = x,\\\r\n    y\r\nc 3  "
    assert list(parse_entries(text)) == [("a", "1", 3), ("b", "x,y", 4), ("c", "3  ", 6)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_files_are_read_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "serving.properties"
    path.write_bytes("option.calib_dataset=données.jsonl\r\n".encode(encoding))
    assert read_file(path) == ([("option.calib_dataset", "données.jsonl", 1)], encoding)


def test_the_last_duplicate_wins(tmp_path):
    path = tmp_path / "serving.properties"
    path.write_text("a=1\na=2\n")
    assert read_properties(path) == {"a": "2"}


def test_written_files_are_ascii(tmp_path):
    path = tmp_path / "serving.properties"
    write_properties(path, {"option.model_id": "/é", "option.build_cache_dir": "s3://b/p"})
    assert path.read_bytes() == b"option.model_id=/\\u00e9\noption.build_cache_dir=s3://b/p\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a=1\nb=C:\\users\\me", r"line 2 has \\u without four"),
        (b"a\0=\0b\0", "save it as UTF-8"),
        (b"#" * (MAX_FILE_BYTES + 1), "larger than 1 MiB"),
    ],
    ids=["escape", "binary", "huge"],
)
def test_unreadable_content_is_named(tmp_path, content, message):
    path = tmp_path / "serving.properties"
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_properties(path)


@pytest.mark.parametrize("piece", ["k", "\\\\", "k\\\n", " "])
def test_a_file_at_the_limit_is_read(tmp_path, piece):
    path = tmp_path / "serving.properties"
    path.write_text("k" + piece * ((MAX_FILE_BYTES - 3) // len(piece)) + "=1")
    assert list(read_properties(path).values()) == ["1"]


def test_a_folder_in_the_files_place_is_named(tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        read_properties(tmp_path)
