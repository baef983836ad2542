"""Several hosts around one bucket, on moto's S3 server. A host is a read-only model folder and an empty disk."""

import json
import logging
import shutil

import pytest

from djl_neo import cli, pipeline
from djl_neo.errors import NeoError
from djl_neo.settings.sources import load_settings
from djl_neo.store import transfer
from tests.s3_server import BUCKET, object_keys, running_s3
from tests.standins import trtllm_build

pytestmark = pytest.mark.oracle

CACHE = f"s3://{BUCKET}/cache"
PROPERTIES = f"""
option.quantize=fp8
option.calib_size=4
option.calib_max_seq_length=64
option.eval_size=0
option.build_cache_dir={CACHE}
"""


@pytest.fixture(autouse=True)
def s3(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "djl_neo")
    with running_s3(monkeypatch) as client:
        yield client


@pytest.fixture
def new_host(tiny_model, tmp_path, monkeypatch):
    """Starts the model on a host that has never seen it."""
    (tiny_model / "serving.properties").write_text(PROPERTIES)
    mounts = []

    def start(**overrides):
        disk = tmp_path / f"host-{len(mounts)}"
        mounts.append(shutil.copytree(tiny_model, disk / "model"))
        mounts[-1].chmod(0o555)
        monkeypatch.setattr("tempfile.tempdir", str(disk))
        build = pipeline.build(load_settings(mounts[-1], overrides))
        assert build.deployment.is_relative_to(disk)
        assert not build.deployment.is_relative_to(mounts[-1])
        return build

    yield start
    for mount in mounts:
        mount.chmod(0o755)


def largest_object(s3):
    return max(s3.list_objects_v2(Bucket=BUCKET)["Contents"], key=lambda item: item["Size"])


def listed(capsys):
    capsys.readouterr()
    assert cli.main(["cache", "list", CACHE, "--json"]) == 0
    return json.loads(capsys.readouterr().out)["entries"]


def test_a_second_host_neither_calibrates_nor_builds_an_engine(new_host, monkeypatch, tmp_path, caplog):
    builder = trtllm_build.activate(monkeypatch, tmp_path / "trtllm")
    first = new_host(runtime="trtllm")
    second = new_host(runtime="trtllm", require_cached="true")
    assert first.cached == {"checkpoint": False, "deployment": False}
    assert second.cached == {"checkpoint": True, "deployment": True}
    assert (caplog.text.count("Quantizing to"), len(trtllm_build.calls(builder))) == (1, 1)
    assert (second.deployment / "rank0.engine").read_bytes() == (first.deployment / "rank0.engine").read_bytes()

    with pytest.raises(NeoError, match=r"differs in windows.calib_size \(4 -> 5\)"):
        new_host(calib_size="5", require_cached="true")


def test_a_corrupted_object_is_never_served_and_is_replaced(new_host, s3, caplog):
    new_host()
    weights = largest_object(s3)
    content = bytearray(s3.get_object(Bucket=BUCKET, Key=weights["Key"])["Body"].read())
    content[len(content) // 2] ^= 1
    s3.put_object(Bucket=BUCKET, Key=weights["Key"], Body=bytes(content))

    with pytest.raises(NeoError, match="does not match its digest"):
        new_host(require_cached="true")
    caplog.clear()
    assert not new_host().cached["checkpoint"]
    assert "does not match its digest" in caplog.text
    assert new_host(require_cached="true").cached["checkpoint"]


def test_a_cut_upload_costs_a_warning_and_is_a_miss_that_can_be_pruned(new_host, s3, monkeypatch, caplog, capsys):
    send = transfer.upload

    def cut_the_weights(client, bucket, key, path):
        if path.stat().st_size > 100_000:
            raise ConnectionResetError("connection reset")
        send(client, bucket, key, path)

    with monkeypatch.context() as patch:
        patch.setattr(transfer, "upload", cut_the_weights)
        assert new_host().deployment.is_dir()
    assert "connection reset" in caplog.text

    with pytest.raises(NeoError, match="the cache has no fp8 checkpoint"):
        new_host(require_cached="true")
    assert [entry["complete"] for entry in listed(capsys)] == [False]
    assert cli.main(["cache", "prune", CACHE, "--all"]) == 0
    assert object_keys(s3) == []


def test_a_read_only_bucket_costs_a_warning(new_host, s3, caplog):
    rules = [("Allow", "s3:*"), ("Deny", "s3:PutObject")]
    statements = [
        {"Effect": effect, "Principal": "*", "Action": action, "Resource": f"arn:aws:s3:::{BUCKET}/*"}
        for effect, action in rules
    ]
    s3.put_bucket_policy(Bucket=BUCKET, Policy=json.dumps({"Version": "2012-10-17", "Statement": statements}))
    assert new_host().deployment.is_dir()
    assert "Cannot upload" in caplog.text
    assert object_keys(s3) == []


def test_a_neo_job_fills_the_bucket_and_ships_only_its_engine(tiny_model, s3, monkeypatch, tmp_path):
    trtllm_build.activate(monkeypatch, tmp_path / "trtllm")
    (tiny_model / "serving.properties").write_text(
        PROPERTIES + "option.runtime=trtllm\noption.tensor_parallel_degree=1"
    )
    monkeypatch.setenv("SM_NEO_INPUT_MODEL_DIR", str(tiny_model))
    monkeypatch.setenv("SM_NEO_COMPILED_MODEL_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("SM_NEO_COMPILATION_ERROR_FILE", str(tmp_path / "errors.json"))
    assert cli.main(["neo"]) == 0
    assert {key.split("/")[1] for key in object_keys(s3)} == {"checkpoints", "deployments", "weights"}
    assert [path.name for path in (tmp_path / "compiled/djl_neo_cache").iterdir()] == ["deployments"]
    assert load_settings(tmp_path / "compiled").options.build_cache_dir == CACHE
