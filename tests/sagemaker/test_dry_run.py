"""What `deploy` refuses before it contacts anybody, and the calls that it would make."""

import functools
import re
from pathlib import Path

import botocore.session
import pytest

from djl_neo.host.gpus import INSTANCES
from djl_neo.runtimes.registry import BACKENDS
from tests.command_line import configure
from tests.standins import trtllm_build
from tests.standins.sagemaker import check_call

LMI = "763104351884.dkr.ecr.us-west-2.amazonaws.com/djl-inference"
OPERATIONS = {
    "create_model": ("sagemaker", "CreateModel"),
    "create_endpoint_config": ("sagemaker", "CreateEndpointConfig"),
    "create_endpoint": ("sagemaker", "CreateEndpoint"),
    "update_endpoint": ("sagemaker", "UpdateEndpoint"),
    "put_metric_alarm": ("cloudwatch", "PutMetricAlarm"),
    "invoke_endpoint": ("sagemaker-runtime", "InvokeEndpoint"),
}
service_model = functools.cache(botocore.session.get_session().get_service_model)


@pytest.fixture
def dry_run(deploy, monkeypatch):
    monkeypatch.setattr("djl_neo.sagemaker.endpoint.connect", lambda region: pytest.fail("AWS was contacted"))

    def dry_run(folder, *flags, status=0):
        outcome = deploy(folder, "--dry-run", *flags, status=status)
        for key in outcome.json.keys() & OPERATIONS.keys():
            (service, operation), calls = OPERATIONS[key], outcome.json[key]
            for call in calls if isinstance(calls, list) else [calls]:
                check_call(call, service_model(service).operation_model(operation).input_shape)
        return outcome

    return dry_run


def container(outcome):
    return outcome.json["create_model"]["PrimaryContainer"]


def test_a_first_deployment_lists_its_files_and_calls_without_secrets(packed, dry_run):
    folder = packed()
    (folder / "djl_neo_cache/deployments/1").mkdir(parents=True)
    (folder / "djl_neo_cache/deployments/1/rank0.engine").touch()
    (folder / "djl_neo_cache/current").symlink_to("deployments/1")
    flags = ["--network-isolation", "--startup-timeout", "1800", "--env", "A=b=c", "--env", "HF_TOKEN=hf_private"]
    outcome = dry_run(folder, *flags, "--volume-gb", "200")
    assert outcome.json["upload"] == [
        *("calibration.jsonl", "config.json", "djl_neo/__init__.py"),
        *("djl_neo_cache/deployments/1/rank0.engine", "serving.properties"),
    ]
    assert container(outcome)["ModelDataSource"]["S3DataSource"]["S3Uri"] == "s3://bucket/models/demo/"
    offline = {"MODEL_LOADING_TIMEOUT": "1800", "DJL_OFFLINE": "true", "HF_HUB_OFFLINE": "1"}
    assert container(outcome)["Environment"] == offline | {"A": "b=c", "HF_TOKEN": "***"}
    assert outcome.json["create_endpoint"] == {"EndpointName": "demo", "EndpointConfigName": "demo"}
    assert outcome.json["estimates"]["concurrent_requests"] > 20 and "update_endpoint" not in outcome.json


@pytest.mark.parametrize(
    ("count", "routing", "canary"), [(1, "ALL_AT_ONCE", None), (2, "CANARY", 1), (3, "CANARY", 1), (9, "CANARY", 2)]
)
def test_a_rollout_has_a_canary_of_at_most_half_the_instances(packed, dry_run, count, routing, canary):
    name = "n" * 63
    longest = ["--bake-seconds", "3600", "--name", name]
    calls = dry_run(packed(), "--running", packed(), "--instance-count", count, *longest).json
    deployment = calls["update_endpoint"]["DeploymentConfig"]
    traffic = deployment["BlueGreenUpdatePolicy"]["TrafficRoutingConfiguration"]
    assert (traffic["Type"], traffic.get("CanarySize", {}).get("Value")) == (routing, canary)
    watched = [alarm["AlarmName"] for alarm in deployment["AutoRollbackConfiguration"]["Alarms"]]
    assert watched == [alarm["AlarmName"] for alarm in calls["put_metric_alarm"]] and "create_endpoint" not in calls
    assert calls["update_endpoint"]["EndpointName"] == name != calls["create_model"]["ModelName"]


@pytest.mark.parametrize(
    ("options", "flags", "remedy"),
    [
        ("", ["--instance-type", "ml.g4dn.xlarge"], "cannot run on T4"),
        ("", ["--instance-type", "ml.t2.medium"], "has no GPU"),
        ("", ["--instance-type", "ml.g6e.3xlarge"], "no known size"),
        ("runtime=embedded", ["--instance-type", "ml.t2.medium"], "take a c, m or r type"),
        ("runtime=embedded", ["--instance-type", "ml.m5.large"], "8.6 GB of memory"),
        ("quantize=none max_seq_len=", [], "no room for one request of 131,072"),
        ("quantize=none max_seq_len=100000", [], "too large"),
        ("tensor_parallel_degree=2", [], "has 1"),
        ("", ["--env", "OPTION_TENSOR_PARALLEL_DEGREE=2"], "has 1"),
        ("runtime=trtllm", ["--image", f"{LMI}:0.40.0-lmi31.0.0-cu130"], "--image has vLLM"),
        ("runtime=trtllm_pytorch", [], "No published LMI image"),
        ("target_runtime_version=0.23", [], "pass --image"),
        ("", ["--derived-image"], "pass --image"),
        ("", ["--region", "us-west-9"], "check --region"),
        ("model_id=org/model", ["--network-isolation"], "pack --built"),
        ("model_id=/tmp", [], "the endpoint will lack"),
        ("", ["--s3-uri", "bucket/models"], "s3://bucket/prefix"),
        ("", ["--name", "my_model"], "'my_model'"),
        ("", ["--startup-timeout", "7200"], "'7200'"),
        ("", ["--env", "A"], "'A'"),
        ("", ["--running", "nowhere"], "deployed before"),
    ],
)
def test_what_could_not_start_is_refused(packed, dry_run, options, flags, remedy):
    assert remedy in dry_run(packed(options), *flags, status=2).json["error"]


def test_a_folder_must_be_packed(host, dry_run):
    assert "has no serving.properties" in dry_run(host.folder, status=2).json["error"]
    assert "--derived-image" in dry_run(host.properties("option.entryPoint = djl_neo ").folder, status=2).json["error"]


def test_this_shells_options_and_the_folders_target_are_not_the_endpoints(host, packed, dry_run):
    host.environment(OPTION_TENSOR_PARALLEL_DEGREE="2")
    assert "on ml.g5.2xlarge, with vllm at TP 1" in dry_run(packed("target_gpu=H100")).log


def test_a_slow_start_and_an_unplanned_model_are_warned_of(packed, dry_run):
    warnings = dry_run(packed("model_loading_timeout=3600"), "--startup-timeout", "60").json["warnings"]
    assert "SageMaker's startup timeout ends it after 60" in warnings[-1]
    assert "was not planned" in dry_run(packed("model_id=s3://bucket/weights")).json["warnings"][0]


def test_a_finished_deployment_is_planned_for_its_own_runtime(tiny_model, run, dry_run, tmp_path):
    run("build", configure(tiny_model, runtime="vllm"), "--output", tmp_path / "built")
    assert "-lmi" in container(dry_run(tmp_path / "built"))["Image"]
    assert "T4" in dry_run(tmp_path / "built", "--instance-type", "ml.g4dn.xlarge", status=2).json["error"]
    log = dry_run(tmp_path / "built", "--running", tmp_path / "built").log
    assert re.search(r"verdict +passed +passed", log) and re.search(r"KL +0\.\d+ \+/- \S+ +0\.\d+", log)


def test_an_engine_is_deployed_only_to_the_gpus_that_it_was_built_for(tiny_model, run, dry_run, monkeypatch, tmp_path):
    trtllm_build.activate(monkeypatch, tmp_path / "tensorrt")
    monkeypatch.setattr("djl_neo.runtimes.trtllm.deploy.local_gpu", lambda: INSTANCES["ml.g6.12xlarge"])
    run("build", configure(tiny_model, runtime="trtllm", tensor_parallel_degree=2), "--output", tmp_path / "built")

    def on(kind, status):
        return dry_run(tmp_path / "built", "--instance-type", kind, status=status)

    assert "tensorrtllm" in container(on("ml.g6.12xlarge", 0))["Image"]
    assert "is for compute capability 8.9" in on("ml.g5.12xlarge", 2).json["error"]
    assert "takes 2 x" in on("ml.g6.xlarge", 2).json["error"]


@pytest.mark.parametrize(
    ("options", "flags", "image", "ami"),
    [
        ("", [], f"{LMI}:0.40.0-lmi31.0.0-cu130", "al2023-ami-sagemaker-inference-gpu-4-1"),
        ("runtime=trtllm", [], f"{LMI}:0.33.0-tensorrtllm0.21.0-cu128", "al2-ami-sagemaker-inference-gpu-3-1"),
        (
            "runtime=embedded",
            ["--region", "cn-north-1", "--instance-type", "ml.r5.2xlarge"],
            "727897471807.dkr.ecr.cn-north-1.amazonaws.com.cn/djl-inference:0.40.0-lmi31.0.0-cu130",
            None,
        ),
        ("", ["--image", "mine:1"], "mine:1", None),
        (
            "",
            ["--image", "mine:1", "--instance-type", "ml.g7e.2xlarge"],
            "mine:1",
            "al2023-ami-sagemaker-inference-gpu-4-1",
        ),
    ],
)
def test_the_image_suits_the_runtime_and_region_and_the_ami_its_cuda(packed, dry_run, options, flags, image, ami):
    outcome = dry_run(packed(options), *flags)
    (variant,) = outcome.json["create_endpoint_config"]["ProductionVariants"]
    assert (container(outcome)["Image"], variant.get("InferenceAmiVersion")) == (image, ami)


def test_docker_runs_the_images_that_are_deployed():
    script = (Path(__file__).parents[2] / "scripts/docker_run.sh").read_text()
    assert set(re.findall(r"registry:(\S+)", script)) == {each.image_tag for each in BACKENDS.values()} - {None}


def test_sagemaker_knows_every_instance_type_that_is_planned_for():
    assert set(INSTANCES) <= set(service_model("sagemaker").shape_for("ProductionVariantInstanceType").enum)
