"""Finding the data, and its digest."""

import hashlib
import shutil
import subprocess
import sys

import pytest

from djl_neo.calibration.source import find_data
from djl_neo.errors import InputError


def row(text):
    return f'{{"text": "{text}"}}\n'


def test_packed_data_is_found_at_home_then_with_the_weights_then_built_in(tmp_path, save):
    def found():
        return find_data(None, tmp_path / "home", tmp_path / "weights")

    save("home/calibration.md", "Notes on the data.")
    assert found().kind == "builtin" and "built-in text" in found().warnings[0]
    save("weights/calibration/a.txt", "weights")
    assert (found().label, list(found().rows())) == ("calibration", ["weights"])
    save("home/Calibration.CSV", "text\nhome\n")
    assert (found().label, list(found().rows()), found().warnings) == ("Calibration.CSV", ["home"], [])
    save("home/calibration.jsonl", row("other"))
    with pytest.raises(InputError, match=r"Calibration\.CSV, calibration\.jsonl could each be the data"):
        found()


def test_a_data_file_that_lies_unused_is_named_and_model_files_are_not(tmp_path, save):
    for name in ("config.json", "tokenizer.json", "merges.txt", "model.safetensors.index.json", "README.md"):
        save(name, "{}")
    for name in ("requirements.txt", "special_tokens_map.json", "all_results.json", "LICENSE.txt", "vocab.json"):
        save(name, "{}")
    assert len(find_data(None, tmp_path, tmp_path).warnings) == 1
    save("prompts.jsonl", row("a"))
    save("calibration_set.npy", "")
    assert "calibration: calibration_set.npy, prompts.jsonl;" in find_data(None, tmp_path, tmp_path).warnings[1]


@pytest.mark.parametrize(("name", "content"), [("calibration.xlsx", b"PK\x03\x04"), ("calibration.jsonl", b"")])
def test_packed_data_that_cannot_be_read_never_gives_way_to_the_built_in_text(tmp_path, save, name, content):
    save(name, content)
    with pytest.raises(InputError, match=f"calib_dataset: {name}"):
        find_data(None, tmp_path, None)


def test_a_broken_link_is_named(tmp_path):
    (tmp_path / "calibration.jsonl").symlink_to("gone")
    with pytest.raises(InputError, match="broken link"):
        find_data(None, tmp_path, None)


@pytest.mark.parametrize("name", ["b.jsonl", "data/b", "./b", "calibration", "a/b/c", "/no/where", "b.xlsx"])
def test_a_missing_path_is_not_taken_for_a_hub_id(save, refusal, name):
    save("data/a.jsonl", row("a"))
    assert "does not exist" in refusal(name)


def test_a_missing_file_lists_its_neighbours(save, refusal):
    save("prompts.jsonl", row("a"))
    assert "(that folder has prompts.jsonl)" in refusal("promts.jsonl")


def test_remote_data_is_recognised_without_a_request(tmp_path, refusal):
    assert find_data("owner/set@v1.0", tmp_path, None).kind == "hub"
    assert find_data("s3://bucket/a.jsonl", tmp_path, None).kind == "s3"
    assert "names no bucket" in refusal("s3://")
    assert "https:// addresses are not read" in refusal("https://localhost/a.jsonl?token=SECRET")


def test_options_that_cannot_apply_are_refused(tmp_path, refusal):
    assert "remove calib_split" in refusal("a.jsonl", row("a"), split="test")
    assert "remove calib_config" in refusal("a.jsonl", config="en")
    with pytest.raises(InputError, match="calib_column is set, but no calibration data is packed"):
        find_data(None, tmp_path, None, column="text")


def test_eval_data_is_not_sent_to_options_that_it_ignores(tmp_path, save):
    save("a.jsonl", '{"foo": "a", "bar": "b"}')
    with pytest.raises(InputError, match=r"^eval_dataset: .*do not reach eval_dataset"):
        find_data("a.jsonl", tmp_path, None, "eval_dataset")


def test_a_folder_is_read_in_name_order_without_its_notes(tmp_path, save, read, warnings):
    for name in ("README.md", "readme.txt", "LICENSE", ".hidden.txt", ".git/a.txt", "__MACOSX/a.txt", "logo.png"):
        save(f"d/{name}", "not data")
    save("d/sub/c.md", "three")
    save("d/license_terms.csv", "text\ntwo\n")
    save("d/a.jsonl", row("one"))
    (tmp_path / "d/sub/loop").symlink_to(tmp_path / "d")
    assert read("d") == ["one", "two", "three"]
    assert warnings == ["calib_dataset: d: not read, since the format is unknown: logo.png"]


def test_a_fault_names_the_file_in_the_folder(save, refusal):
    save("d/a.jsonl", row("a"))
    save("d/sub/b.jsonl", row("a") + "{SECRET")
    assert "d/sub/b.jsonl, line 2" in refusal("d")


def test_a_folder_without_data_is_refused(save, refusal):
    save("d/README.md", "notes")
    assert "holds no .jsonl" in refusal("d")
    save("serving.properties", "")
    assert "a model's folder" in refusal(".")


def test_a_folder_laid_out_as_on_the_hub_has_splits_and_configs(save, read, refusal, warnings):
    for name in ("en/train-00000-of-00001", "en/valid", "en/test", "fr/train"):
        save(f"d/{name}.jsonl", row(name[:7]))
    assert read("d") == ["en/trai", "fr/trai"]
    assert warnings == ["calib_dataset: d: not read, since calib_split is train: en/test.jsonl, en/valid.jsonl"]
    assert read("d", config="fr") == ["fr/trai"]
    assert read("d", split="validation") == ["en/vali"]
    assert "no file is named after the split extra" in refusal("d", split="extra")
    assert "no subfolder de" in refusal("d", config="de")


@pytest.mark.oracle
def test_what_datasets_saves_to_disk(tmp_path, read):
    from datasets import Dataset, DatasetDict

    texts = [f"row {number}" for number in range(300)]
    train, other = Dataset.from_dict({"text": texts}), Dataset.from_dict({"text": ["other"]})
    train.save_to_disk(tmp_path / "one", num_shards=3)
    Dataset.load_from_disk(tmp_path / "one").map(lambda _: {"text": "left in a cache file"})
    DatasetDict(train=train, extra=other).save_to_disk(tmp_path / "two")
    assert read("one") == read("two") == texts
    assert read("two", split="extra") == ["other"]


def test_the_key_follows_content_and_not_place(tmp_path, save):
    def key(name, **options):
        return find_data(str(tmp_path / name), None, None, **options).key()

    file = save("d/a.csv", "text,b\none,two\n")
    save("d/b.csv", "text,b\nthree,four\n")
    shutil.copytree(tmp_path / "d", tmp_path / "moved")
    save("moved/README.md", "notes")
    assert key("d/a.csv")["sha256"] == hashlib.sha256(file.read_bytes()).hexdigest()
    assert key("d") == key("moved") != key("d", column="b")
    assert key("d/a.csv") != key(save("a.txt", file.read_bytes()))
    save("moved/b.csv", "text,b\nthree,fouR\n")
    assert key("d") != key("moved")
    assert find_data(str(file), None, None).label == "a.csv"


def test_finding_data_imports_nothing_heavy(save):
    code = (
        "import sys; from djl_neo.calibration.source import find_data; find_data(sys.argv[1], None, None).digest();"
        "print({'torch', 'transformers', 'datasets', 'pyarrow', 'boto3', 'huggingface_hub'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code, save("a.jsonl", row("a"))], text=True) == "set()\n"
