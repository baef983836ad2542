"""`option.build_cache_dir=s3://...`, against moto's server."""

import shutil
import socket

import pytest
from botocore.client import BaseClient

from djl_neo import pipeline
from djl_neo.pipeline import checkpoint, known_faults
from djl_neo.settings.sources import load_settings
from tests.command_line import configure
from tests.s3_server import BUCKET, object_keys, point_boto3_at, running_s3
from tests.standins import spoiled_scale, trtllm_build

pytestmark = pytest.mark.oracle
URL = f"s3://{BUCKET}/cache"


@pytest.fixture
def s3(monkeypatch, model):
    configure(model, build_cache_dir=URL)
    with running_s3(monkeypatch) as client:
        yield client


def lose_the_disk(model):
    shutil.rmtree(model / "djl_neo_cache")


def test_an_empty_bucket_does_not_have_the_weights_hashed_first(run, model, s3, monkeypatch):
    unhashed, real = [], checkpoint._quantize

    def recorded(plans, source, *arguments):
        unhashed.append(source.unhashed)
        return real(plans, source, *arguments)

    monkeypatch.setattr(checkpoint, "_quantize", recorded)
    for seed in (1, 2):
        run("build", model, random_seed=seed)
        lose_the_disk(model)
    assert unhashed == [["model.safetensors"], []]


def test_check_asks_the_bucket_whether_require_cached_would_refuse(run, model, s3):
    def warnings():
        return " ".join(run("check", model, require_cached="true").json["warnings"])

    assert "would refuse a start" in warnings()
    run("build", model)
    lose_the_disk(model)
    assert "require_cached" not in warnings()


def test_a_second_host_with_a_read_only_model_builds_nothing(run, model, s3, calibrations, monkeypatch, tmp_path):
    trtllm_build.activate(monkeypatch, tmp_path / "tensorrt")
    configure(model, build_cache_dir=URL, runtime="trtllm")
    engine = (run("build", model).deployment / "rank0.engine").read_bytes()
    lose_the_disk(model)
    model.chmod(0o555)

    second = run("build", model, require_cached="true")
    assert second.json["cached"] == {"checkpoint": True, "deployment": True}
    assert (second.deployment / "rank0.engine").read_bytes() == engine
    assert len(calibrations) == len(trtllm_build.calls(tmp_path / "tensorrt")) == 1

    pipeline.discard(second.deployment, load_settings(str(model)))
    assert object_keys(s3, "cache/checkpoints") and not object_keys(s3, "cache/deployments")


def test_a_second_host_skips_the_methods_that_failed_on_the_first(run, model, s3, calibrations, monkeypatch):
    spoiled_scale.install(monkeypatch.setattr, layer=0, methods=["fp8"])
    run("build", model, quantize="auto")
    lose_the_disk(model)

    assert run("build", model, quantize="auto").json["report"]["method"] == "fp8_dynamic"
    assert len(calibrations) == 2
    assert len(object_keys(s3, "cache/rejections")) == 3  # its manifest and two reports
    assert not object_keys(s3, "cache/deployments")  # they would hold the same weights again
    lose_the_disk(model)
    assert (
        "differs in windows.calib_size"
        in run("build", model, status=2, require_cached="true", fp8_scheme="FP8_DYNAMIC", calib_size=5).log
    )


def test_a_corrupted_object_is_rebuilt_and_replaced(run, model, s3, calibrations):
    run("build", model)
    lose_the_disk(model)
    s3.put_object(Bucket=BUCKET, Key=next(key for key in object_keys(s3) if "/files/" in key), Body=b"rot")

    assert "does not match" in run("build", model, status=1, require_cached="true").last_line
    assert "warning: Cannot download" in run("build", model).log
    lose_the_disk(model)
    assert run("build", model).json["cached"]["checkpoint"] and len(calibrations) == 2


def test_an_unreachable_bucket_costs_one_warning_and_is_filled_later(run, model, s3, monkeypatch):
    with monkeypatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        point_boto3_at(patch, f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "the bucket failed" in run("build", model, status=1, require_cached="true").last_line
        assert run("build", model).log.count("warning: Cannot") == 1

    assert "Uploading" in run("build", model).log
    monkeypatch.setattr("botocore.session.Session", None)  # a warm start does not ask the bucket
    assert run("build", model).json["cached"]["deployment"]


def test_prebuild_succeeds_only_if_the_bucket_has_the_result(run, model, s3, calibrations, tmp_path):
    (matrix := tmp_path / "matrix.json").write_text('{"model": [{}]}')
    assert "absent" in run("prebuild", matrix, status=1, build_cache_dir="s3://absent/cache").last_line
    assert not calibrations
    run("prebuild", matrix)
    filled = object_keys(s3)
    for key in filled:
        s3.delete_object(Bucket=BUCKET, Key=key)
    run("prebuild", matrix)
    assert object_keys(s3) == filled and len(calibrations) == 1

    lose_the_disk(model)
    run("build", model, eval_size=3, require_cached="true")


def test_a_miss_downloads_no_other_entrys_manifest(run, model, s3, monkeypatch):
    strangers = [f"{number:032x}" for number in range(10)]
    for kind in ("checkpoints", "deployments", "rejections"):
        for key in strangers:
            s3.put_object(Bucket=BUCKET, Key=f"cache/{kind}/{key}/entry.json", Body=b"{}")
    asked, real = [], BaseClient._make_api_call

    def recorded(client, operation, parameters):
        asked.extend([parameters["Key"].split("/")[2]] if operation == "GetObject" else [])
        return real(client, operation, parameters)

    monkeypatch.setattr(BaseClient, "_make_api_call", recorded)
    run("build", model)
    shutil.rmtree(model / "djl_neo_cache" / "shared")
    run("build", model)
    assert asked and not set(asked) & set(strangers)


def test_an_entry_with_a_known_fault_is_replaced_in_the_bucket_too(run, model, s3, calibrations, monkeypatch):
    with monkeypatch.context() as then:
        then.setattr("djl_neo.store.cache.__version__", "0.1.0")
        run("build", model)
    monkeypatch.setattr(known_faults, "KNOWN_FAULTS", [known_faults.Fault(("0.1.0",), "erred", lambda *_: True)])
    stale = shutil.move(model / "djl_neo_cache", model.parent / "stale")
    assert "which erred" in run("build", model).log
    lose_the_disk(model)
    shutil.move(stale, model / "djl_neo_cache")
    run("build", model, require_cached="true")
    assert len(calibrations) == 2


def test_list_and_prune_cover_the_bucket(run, model, s3):
    old, new = run("build", model).checkpoint.name, run("build", model, calib_size=4).checkpoint.name
    s3.put_object(Bucket=BUCKET, Key="cache/checkpoints/notes.txt", Body=b"not ours")

    def in_bucket():
        entries = run("cache", "list", URL).json["entries"]
        assert all(entry["where"] == "bucket" for entry in entries)
        return {entry["key"] for entry in entries}

    assert {entry["where"] for entry in run("cache", "prune", model).json["removed"]} == {"local"}
    assert in_bucket() == {old, new}
    run("cache", "prune", model, "--older-than", 0)
    assert in_bucket() == {new}
    run("cache", "prune", URL, "--all")
    assert object_keys(s3) == ["cache/checkpoints/notes.txt"]
    assert run("build", model, calib_size=4).json["cached"]["checkpoint"]
