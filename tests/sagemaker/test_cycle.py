"""An endpoint's life against moto, in this process. Every call is also held to botocore's service model."""

import itertools
import json
from types import SimpleNamespace

import pytest

from djl_neo.sagemaker import endpoint
from tests.standins.sagemaker import SageMaker

pytestmark = pytest.mark.oracle

SECOND = "demo--20300101000000"
REPORT = {"format_version": 1, "model": {}, "settings": {}, "quality_limits": {"max_kl": 0.1}, "size_bytes": 5e9}
REPORT |= dict.fromkeys(("calibration", "quality", "seconds", "peak_memory_bytes"))
REPORT["quality_limits"]["max_perplexity_increase"] = None


@pytest.fixture(scope="module")
def account():
    from moto import mock_aws

    with mock_aws():
        aws = SageMaker()
        aws.clients = endpoint.Clients(*map(aws.session.client, ("s3", "sagemaker", "sagemaker-runtime", "cloudwatch")))
        yield aws


@pytest.fixture
def aws(account, monkeypatch):
    from moto.backends import get_backend

    stamps = map(str, itertools.count(int(SECOND[-14:])))
    monkeypatch.setattr("djl_neo.deploy._stamp", lambda: next(stamps))
    monkeypatch.setattr(endpoint, "time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr(endpoint, "connect", lambda region: account.clients)
    # moto's list of instance types ends before today's GPUs. botocore's is checked in its place.
    monkeypatch.setattr("moto.sagemaker.models.FakeEndpointConfig.validate_instance_type", lambda *_: None)
    for service in ("s3", "sagemaker", "cloudwatch"):
        for backends in get_backend(service).values():
            backends.reset()
    account.clients.s3.create_bucket(Bucket="bucket", CreateBucketConfiguration={"LocationConstraint": "us-west-2"})
    account.calls, account.outcome = [], "succeeds"
    return account


def inventory(aws):
    """Everything in the account. Each endpoint is given with the configuration that it serves."""
    sagemaker, objects = aws.clients.sagemaker, aws.clients.s3.list_objects_v2(Bucket="bucket").get("Contents", [])
    names = [each["EndpointName"] for each in sagemaker.list_endpoints()["Endpoints"]]
    return {
        "endpoints": {name: aws.endpoint(name).endpoint_config_name for name in names},
        "configs": {each["EndpointConfigName"] for each in sagemaker.list_endpoint_configs()["EndpointConfigs"]},
        "models": {each["ModelName"] for each in sagemaker.list_models()["Models"]},
        "files": {each["Key"]: each["ETag"] for each in objects},
        "alarms": {each["AlarmName"] for each in aws.clients.cloudwatch.describe_alarms()["MetricAlarms"]},
    }


def with_report(folder, method):
    (folder / "report.json").write_text(json.dumps(REPORT | {"method": method}))
    return folder


def test_a_second_version_replaces_the_first_and_delete_spares_the_neighbours(aws, packed, deploy, run):
    deploy(packed(), "--name", "demo-2")
    neighbour = inventory(aws)
    assert deploy(with_report(packed(), "awq_w4a16"), "--instance-count", "4").json["version"] == "demo"
    first = inventory(aws)

    aws.calls.clear()
    outcome = deploy(with_report(packed("quantize=gptq"), "gptq_w4a16"))
    second = inventory(aws)
    assert outcome.json["version"] == second["endpoints"]["demo"] == SECOND and outcome.json["answer"]
    assert outcome.log.index("awq_w4a16  gptq_w4a16") < outcome.log.index("Uploading")
    assert first["files"].items() < second["files"].items() and first["models"] < second["models"]
    # The running model mounts all of its prefix, whenever an instance is added.
    assert not [key for key in second["files"].keys() - first["files"].keys() if key.startswith("models/demo/")]
    assert [name for name, _ in aws.calls if name.startswith("Delete")] == ["DeleteAlarms"] and not second["alarms"]
    assert aws.made("CreateEndpointConfig")[0]["ProductionVariants"][0]["InitialInstanceCount"] == 4
    assert "CANARY" in json.dumps(aws.made("UpdateEndpoint"))

    run("delete", "--name", "demo", "--s3-uri", "s3://bucket/models")
    assert inventory(aws) == neighbour
    assert run("delete", "--name", "demo").json["deleted"] == []


@pytest.mark.parametrize(("outcome", "reason"), [("rolls back", "an alarm went off"), ("is refused", "No quota")])
def test_a_failed_rollout_leaves_the_account_as_it_was(aws, packed, deploy, outcome, reason):
    deploy(packed())
    before, aws.outcome = inventory(aws), outcome
    assert reason in deploy(packed("quantize=gptq"), status=1).json["error"]
    assert inventory(aws) == before


@pytest.mark.parametrize("outcome", ["is interrupted", "fails to roll back", "never ends"])
def test_nothing_is_deleted_while_sagemaker_may_use_it(aws, packed, deploy, run, outcome):
    deploy(packed())
    aws.outcome = outcome
    deploy(packed(), "--startup-timeout", "60", "--download-timeout", "60", "--bake-seconds", "0", status=1)
    assert not [name for name, _ in aws.calls if name.startswith("Delete")] and inventory(aws)["alarms"]
    assert "cannot be updated" in deploy(packed(), status=2).json["error"]
    run("delete", "--name", "demo", "--s3-uri", "s3://bucket/models")
    assert not any(inventory(aws).values())


def test_a_rollout_keeps_what_the_endpoint_was_given_by_other_means(aws, packed, deploy):
    sagemaker, network = aws.clients.sagemaker, {"SecurityGroupIds": ["sg-1"], "Subnets": ["subnet-1"]}
    container = {"Image": "lmi:1", "Environment": {"HF_TOKEN": "hf_private"}}
    sagemaker.create_model(ModelName="own", PrimaryContainer=container, VpcConfig=network)
    variant = {"VariantName": "AllTraffic", "ModelName": "own", "InstanceType": "ml.g5.xlarge"}
    variants = [variant | {"InitialInstanceCount": 2}]
    sagemaker.create_endpoint_config(EndpointConfigName="own", ProductionVariants=variants, KmsKeyId="key")
    sagemaker.create_endpoint(EndpointName="demo", EndpointConfigName="own")
    sagemaker.describe_endpoint(EndpointName="demo")

    before = inventory(aws)
    assert "update_endpoint" in deploy(packed(), "--dry-run", "--running").json and inventory(aws) == before
    log = deploy(packed(), "--alarm", "latency").log
    assert "lacks: HF_TOKEN" in log and "hf_private" not in log
    config = aws.made("CreateEndpointConfig")[-1]
    assert (config["KmsKeyId"], config["ProductionVariants"][0]["VariantName"]) == ("key", "AllTraffic")
    assert aws.made("CreateModel")[-1]["VpcConfig"] == network
    (update,) = aws.made("UpdateEndpoint")
    assert update["DeploymentConfig"]["AutoRollbackConfiguration"]["Alarms"] == [{"AlarmName": "latency"}]
    assert not aws.made("PutMetricAlarm") and not aws.made("DeleteAlarms")


def test_clean_up_deletes_a_new_endpoint_and_never_a_running_one(aws, packed, deploy):
    assert deploy(packed(), "--clean-up").json["answer"] and not any(inventory(aws).values())
    deploy(packed())
    before = inventory(aws)
    assert "would delete demo" in deploy(packed(), "--clean-up", status=2).json["error"] and inventory(aws) == before


def test_a_failed_first_start_deletes_what_it_made_and_nothing_else(aws, packed, deploy):
    aws.outcome = "fails"
    assert "did not start: the ping check failed" in deploy(packed(), status=1).json["error"]
    assert not any(inventory(aws).values())

    aws.clients.s3.put_object(Bucket="bucket", Key="models/demo/theirs", Body=b"")
    before = inventory(aws)
    assert "is not empty" in deploy(packed(), status=2).json["error"] and inventory(aws) == before
