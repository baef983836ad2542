"""Hub ids, through the real `datasets` and `huggingface_hub`, against a stand-in for the Hub."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.standins import hub
from tests.vision_models import picture

pytestmark = pytest.mark.oracle

CONFIGS = b"""---
configs:
- {config_name: en, data_files: en.jsonl}
- {config_name: fr, data_files: fr.jsonl}
---
"""


def shard(number):
    out = io.BytesIO()
    texts = [f"shard {number} row {row:03} ........" for row in range(100)]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts, "embedding": [[0.5]] * 100}), out)
    return out.getvalue()


def with_images():
    import datasets

    cells = [{"bytes": picture(), "path": None}, {"bytes": None, "path": "https://images.invalid/one.png"}]
    features = datasets.Features({"scans": [datasets.Image()], "question": datasets.Value("string")})
    table = pyarrow.table({"scans": [[cell] for cell in cells], "question": ["Why?"] * 2}, features.arrow_schema)
    pyarrow.parquet.write_table(table, out := io.BytesIO())
    return out.getvalue()


REPOSITORIES = {
    "acme/small": {"train.jsonl": b'{"text": "one"}\n{"text": "two"}\n', "test.jsonl": b'{"text": "three"}\n'},
    "acme/large": {f"train-{number:05}-of-00004.parquet": shard(number) for number in range(4)},
    "acme/languages": {"README.md": CONFIGS, "en.jsonl": b'{"text": "yes"}', "fr.jsonl": b'{"text": "oui"}'},
    "acme/unclear": {"train.csv": b"foo,bar\nSECRET,SECRET\n"},
    "acme/scripted": {"scripted.py": b"raise SystemExit(9)"},
}
PINNED = f"acme/small@{hub.commit_of(REPOSITORIES['acme/small'])}"


def ask(address, home, **questions):
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TRANSFORMERS_"))},
        "HF_ENDPOINT": address,
        "HF_HOME": str(home),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "USE_TORCH": "0",
    }
    command = [sys.executable, "-m", "tests.standins.hub", json.dumps(questions)]
    return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], timeout=300))


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    home = tmp_path_factory.mktemp("hub")
    with hub.serve(REPOSITORIES | {"acme/scans": {"train.parquet": with_images()}}) as address:
        online = ask(
            address,
            home,
            small={"name": "acme/small"},
            test={"name": "acme/small", "split": "test"},
            large={"name": "acme/large"},
            french={"name": "acme/languages", "config": "fr"},
            scans={"name": "acme/scans", "images": True},
            no_config={"name": "acme/languages"},
            no_split={"name": "acme/small", "split": "dev"},
            no_dataset={"name": "acme/absent"},
            no_revision={"name": "acme/small@v9"},
            unclear={"name": "acme/unclear"},
            scripted={"name": "acme/scripted"},
        )
    remembered, pinned = ({"name": name, "read": False} for name in ("acme/small", PINNED))
    return online | ask(address, home, remembered=remembered, pinned=pinned, offline={"name": "acme/other"})


def test_splits_and_configs_are_read_and_have_digests_of_their_own(answers):
    found = [answers[key] for key in ("small", "test", "french")]
    assert [answer["rows"] for answer in found] == [["one", "two"], ["three"], ["oui"]]
    assert len({answer["digest"] for answer in found}) == 3
    assert not any(answer["warnings"] for answer in found)


def test_images_are_read_from_their_bytes_and_never_from_an_address(answers):
    assert answers["scans"]["rows"] == [[len(picture())], []]
    assert "images at an address, which is never fetched (1)" in answers["scans"]["warnings"][0]


def test_a_large_dataset_is_read_from_spaced_shards_and_says_so(answers):
    assert [row[:7] for row in answers["large"]["rows"]] == ["shard 0"] * 3 + ["shard 2"] * 3
    assert "beginnings of 2 of its 4 shards" in answers["large"]["warnings"][0]


def test_a_warm_start_needs_neither_datasets_nor_the_hub(answers):
    assert answers["small"]["digest"] == answers["remembered"]["digest"] == answers["pinned"]["digest"]
    assert not answers["small"]["imported_datasets"]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("no_config", "set calib_config to one of en, fr"),
        ("no_split", "set calib_split to one of test, train"),
        ("no_dataset", "no such dataset or revision"),
        ("no_revision", "no such dataset or revision"),
        ("unclear", "row 1: cannot tell which column holds the text (found foo, bar)"),
        ("scripted", "a script, which we do not run"),
        ("offline", "the Hub cannot be reached"),
    ],
)
def test_a_fault_names_the_option_and_the_remedy(answers, question, expected):
    message = answers[question]["error"]
    assert message.startswith("calib_dataset: acme/") and expected in message and "SECRET" not in message
