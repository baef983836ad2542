"""botocore's stubber checks each call against the service's own model, so nothing here reaches AWS."""

import io
import json

import boto3
import pytest
from botocore.stub import ANY, Stubber

from scripts import deploy_sagemaker as script

ARN = "arn:aws:sagemaker:us-west-2:123456789012:thing/demo"
ROLE = "arn:aws:iam::123456789012:role/serving"
UPLOADS = ["djl_neo/__init__.py", "djl_neo_cache/deployments/1/rank0.engine", "serving.properties"]


@pytest.fixture
def folder(tmp_path):
    for name in [*UPLOADS, "djl_neo/__pycache__/x.pyc"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("option.entryPoint=djl_neo\n")
    (tmp_path / "djl_neo_cache/current").symlink_to("deployments/1")
    return tmp_path


@pytest.fixture
def aws(monkeypatch):
    """The three stubbers. Every expected call must have been made by the end of the test."""
    session = boto3.Session("testing", "testing", region_name="us-west-2")
    clients = [session.client(name) for name in ("s3", "sagemaker", "sagemaker-runtime")]
    monkeypatch.setattr(script, "connect", lambda region: script.Clients(*clients))
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    stubbers = [Stubber(client) for client in clients]
    for stubber in stubbers:
        stubber.activate()
    yield script.Clients(*stubbers)
    for stubber in stubbers:
        stubber.assert_no_pending_responses()


def deploy(folder, *flags):
    required = ["--name", "demo", "--s3-uri", "s3://bucket/models/", "--image", "lmi:1", "--role", ROLE]
    return script.main(["deploy", str(folder), *required, "--instance-type", "ml.g6e.2xlarge", *flags])


def expect_upload(aws):
    aws.s3.add_response(
        "list_objects_v2", {"KeyCount": 0}, {"Bucket": "bucket", "Prefix": "models/demo/", "MaxKeys": 1}
    )
    for name in UPLOADS:
        expected = {"Bucket": "bucket", "Key": f"models/demo/{name}", "Body": ANY, "ChecksumAlgorithm": ANY}
        aws.s3.add_response("put_object", {}, expected)


def expect_creation(aws, *statuses, model=None, config=None):
    expect_upload(aws)
    aws.sagemaker.add_response("create_model", {"ModelArn": ARN}, model)
    aws.sagemaker.add_response("create_endpoint_config", {"EndpointConfigArn": ARN}, config)
    aws.sagemaker.add_response("create_endpoint", {"EndpointArn": ARN})
    endpoint = {"EndpointName": "demo", "EndpointArn": ARN, "CreationTime": 0, "LastModifiedTime": 0}
    for status in statuses:
        reason = {"FailureReason": "the ping check failed"} if status == "Failed" else {}
        aws.sagemaker.add_response("describe_endpoint", {**endpoint, "EndpointStatus": status, **reason})


def expect_request(aws):
    body = json.dumps({"inputs": "The capital of France is", "parameters": {"max_new_tokens": 64}})
    expected = {"EndpointName": "demo", "ContentType": "application/json", "Body": body}
    aws.runtime.add_response("invoke_endpoint", {"Body": io.BytesIO(b'{"generated_text": " Paris"}')}, expected)


def expect_objects_deleted(aws):
    objects = [{"Key": "models/demo/serving.properties"}]
    aws.s3.add_response("list_objects_v2", {"Contents": objects}, {"Bucket": "bucket", "Prefix": "models/demo/"})
    aws.s3.add_response("delete_objects", {}, {"Bucket": "bucket", "Delete": {"Objects": objects, "Quiet": True}})


def expect_everything_deleted(aws):
    aws.sagemaker.add_response("delete_endpoint", {}, {"EndpointName": "demo"})
    aws.sagemaker.add_response("delete_endpoint_config", {}, {"EndpointConfigName": "demo"})
    aws.sagemaker.add_response("delete_model", {}, {"ModelName": "demo"})
    expect_objects_deleted(aws)


def test_an_isolated_endpoint_is_created_asked_and_left_running(aws, folder, capsys):
    source = {"S3Uri": "s3://bucket/models/demo/", "S3DataType": "S3Prefix", "CompressionType": "None"}
    environment = {"MODEL_LOADING_TIMEOUT": "1800", "DJL_OFFLINE": "true", "HF_HUB_OFFLINE": "1", "A": "b=c"}
    container = {"Image": "lmi:1", "ModelDataSource": {"S3DataSource": source}, "Environment": environment}
    variant = {
        "VariantName": "primary",
        "ModelName": "demo",
        "InstanceType": "ml.g6e.2xlarge",
        "InitialInstanceCount": 1,
        "ModelDataDownloadTimeoutInSeconds": 3600,
        "ContainerStartupHealthCheckTimeoutInSeconds": 1800,
        "InferenceAmiVersion": "al2-ami-sagemaker-inference-gpu-3-1",
        "VolumeSizeInGB": 200,
    }
    model = {"ModelName": "demo", "ExecutionRoleArn": ROLE, "EnableNetworkIsolation": True}
    expect_creation(
        aws,
        "Creating",
        "InService",
        model={**model, "PrimaryContainer": container},
        config={"EndpointConfigName": "demo", "ProductionVariants": [variant]},
    )
    expect_request(aws)
    flags = ["--network-isolation", "--startup-timeout", "1800", "--env", "A=b=c", "--volume-gb", "200"]
    assert deploy(folder, *flags, "--ami-version", variant["InferenceAmiVersion"]) == 0
    assert json.loads(capsys.readouterr().out) == {"generated_text": " Paris"}


def test_clean_up_deletes_everything_after_the_request(aws, folder):
    expect_creation(aws, "InService")
    expect_request(aws)
    expect_everything_deleted(aws)
    assert deploy(folder, "--clean-up") == 0


def test_a_failed_start_is_explained_and_cleaned_up(aws, folder, capsys):
    expect_creation(aws, "Creating", "Failed")
    expect_everything_deleted(aws)
    assert deploy(folder) == 1
    assert "did not start: the ping check failed" in capsys.readouterr().err


def test_a_model_that_was_there_before_is_not_deleted(aws, folder, capsys):
    expect_upload(aws)
    aws.sagemaker.add_client_error("create_model", "ValidationException", "Cannot create already existing model")
    expect_objects_deleted(aws)
    assert deploy(folder) == 1
    assert "already existing" in capsys.readouterr().err


def test_an_occupied_prefix_is_left_alone(aws, folder, capsys):
    aws.s3.add_response("list_objects_v2", {"KeyCount": 1})
    assert deploy(folder) == 2
    assert "s3://bucket/models/demo/ is not empty" in capsys.readouterr().err


def test_delete_goes_on_past_what_is_already_gone(aws):
    aws.sagemaker.add_client_error("delete_endpoint", "ValidationException", 'Could not find endpoint "demo".')
    aws.sagemaker.add_response("delete_endpoint_config", {}, {"EndpointConfigName": "demo"})
    aws.sagemaker.add_response("delete_model", {}, {"ModelName": "demo"})
    expect_objects_deleted(aws)
    assert script.main(["delete", "--name", "demo", "--s3-uri", "s3://bucket/models"]) == 0


def test_a_dry_run_prints_the_calls_without_secrets_and_makes_none(aws, folder, capsys):
    assert deploy(folder, "--dry-run", "--env", "HF_TOKEN=hf_private") == 0
    calls = json.loads(capsys.readouterr().out)
    assert calls["upload"] == UPLOADS
    assert calls["create_model"]["PrimaryContainer"]["Environment"]["HF_TOKEN"] == "***"


@pytest.mark.parametrize(
    ("properties", "flags", "remedy"),
    [
        (None, [], "has no serving.properties"),
        ("option.entryPoint = djl_neo ", [], "--derived-image"),
        ("option.model_id=org/model", ["--network-isolation"], "pack --built"),
        ("", ["--s3-uri", "bucket/models"], "s3://bucket/prefix"),
    ],
)
def test_a_folder_that_could_not_start_is_refused_first(aws, tmp_path, capsys, properties, flags, remedy):
    if properties is not None:
        (tmp_path / "serving.properties").write_text(properties)
    assert deploy(tmp_path, *flags) == 2
    assert remedy in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--name", "my_model"], ["--startup-timeout", "7200"], ["--env", "A"]])
def test_values_that_sagemaker_would_reject(aws, folder, flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        deploy(folder, *flags)
    assert repr(flags[1]) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tag", "ami"),
    [
        ("0.40.0-lmi31.0.0-cu130", "al2023-ami-sagemaker-inference-gpu-4-1"),
        ("0.36.0-lmi20.0.0-cu128-v1.0", "al2-ami-sagemaker-inference-gpu-3-1"),
        ("mine", None),
    ],
)
def test_the_ami_has_a_driver_for_the_images_cuda(folder, capsys, tag, ami):
    assert deploy(folder, "--dry-run", "--image", f"registry/djl-inference:{tag}") == 0
    (variant,) = json.loads(capsys.readouterr().out)["create_endpoint_config"]["ProductionVariants"]
    assert variant.get("InferenceAmiVersion") == ami


def test_blackwell_gets_a_driver_that_knows_it_whatever_the_image(folder, capsys):
    image = "registry/djl-inference:0.36.0-lmi20.0.0-cu128-v1.0"
    assert deploy(folder, "--dry-run", "--image", image, "--instance-type", "ml.g7e.2xlarge") == 0
    assert "al2023-ami-sagemaker-inference-gpu-4-1" in capsys.readouterr().out
