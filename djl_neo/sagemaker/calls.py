"""Names an endpoint's versions, and makes the parameters of the API calls that deploy one. It contacts nobody."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.sagemaker.images import ami_for

PROVISIONING_SECONDS = 1800  # finding an instance and pulling the image, which neither timeout covers
STAMP = r"\d{14}"  # of a later version: the time of its deployment
CANARY_PERCENT = 25
# The share of a new version's requests that may fail in a minute. LMI answers 424 both to a bad request and to a
# failure of the model, so that limit leaves room for the clients' own mistakes.
ERROR_LIMITS = {"Invocation5XXErrors": 0.01, "Invocation4XXErrors": 0.1}
# What a running version may have been given by other means than our flags, and the next one must not lose.
_KEPT = {
    "model": ("VpcConfig",),
    "config": ("DataCaptureConfig", "KmsKeyId"),
    "variant": ("VariantName", "RoutingConfig", "ManagedInstanceScaling", "CapacityReservationConfig"),
}

Calls = dict[str, Any]  # the parameters by operation


@dataclass(frozen=True, kw_only=True)
class Request:
    """The flags of `djl-neo deploy`."""

    folder: Path
    name: str
    region: str | None
    s3_uri: str
    image: str | None
    derived_image: bool
    role: str
    instance_type: str
    instance_count: int | None
    ami_version: str | None
    volume_gb: int | None
    network_isolation: bool
    startup_timeout: int
    download_timeout: int
    env: Sequence[tuple[str, str]]
    prompt: str
    clean_up: bool
    bake_seconds: int
    alarms: Sequence[str]


@dataclass(frozen=True)
class Running:
    """The version in service. The mappings are SageMaker's descriptions of it."""

    instance_count: int
    config: Mapping[str, Any] = field(default_factory=dict)
    variant: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)

    def kept(self, part: str) -> dict[str, Any]:
        return {name: value for name, value in getattr(self, part).items() if name in _KEPT[part] and value}


def resource_name(name: str, stamp: str | None) -> str:
    """Of a version's model and endpoint configuration. The first has the endpoint's own name, and no stamp."""
    if not stamp:
        return name
    if len(name) > 47:  # a name has 63 characters at most
        name = name[:39] + hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{name}--{stamp}"


def upload_place(s3_uri: str, name: str, stamp: str | None = None) -> tuple[str, str]:
    """The bucket, and a prefix that holds this version's files alone. No endpoint's name has a dot."""
    address = re.fullmatch(r"s3://([^/]+)/?(.*?)/*", s3_uri)
    if not address:
        raise InputError(f"--s3-uri {s3_uri} is not an S3 address; write it as s3://bucket/prefix")
    return address[1], f"{address[2]}/{name}{f'.{stamp}' if stamp else ''}/".lstrip("/")


def alarm_names(resource: str) -> list[str]:
    return [f"{resource}-{metric}" for metric in ERROR_LIMITS]


def starting_seconds(request: Request) -> int:
    return PROVISIONING_SECONDS + request.download_timeout + request.startup_timeout


def calls_for(request: Request, running: Running | None = None, stamp: str | None = None) -> Calls:
    """Those of a first deployment or, with the `running` version and a `stamp`, of a rollout. In their order."""
    assert request.image
    resource = resource_name(request.name, stamp)
    bucket, prefix = upload_place(request.s3_uri, request.name, stamp)
    before = running or Running(instance_count=1)
    environment = {"MODEL_LOADING_TIMEOUT": str(request.startup_timeout)}
    if request.network_isolation:
        environment |= {"DJL_OFFLINE": "true", "HF_HUB_OFFLINE": "1"}
    source = {"S3Uri": f"s3://{bucket}/{prefix}", "S3DataType": "S3Prefix", "CompressionType": "None"}
    variant = {
        "VariantName": "primary",
        "ModelName": resource,
        "InstanceType": request.instance_type,
        "InitialInstanceCount": request.instance_count or before.instance_count,
        "ModelDataDownloadTimeoutInSeconds": request.download_timeout,
        "ContainerStartupHealthCheckTimeoutInSeconds": request.startup_timeout,
        **before.kept("variant"),
    }
    if ami_version := request.ami_version or ami_for(request.image, request.instance_type):
        variant["InferenceAmiVersion"] = ami_version
    if request.volume_gb:
        variant["VolumeSizeInGB"] = request.volume_gb
    endpoint = {"EndpointName": request.name, "EndpointConfigName": resource}
    return {
        "create_model": {
            "ModelName": resource,
            "ExecutionRoleArn": request.role,
            "EnableNetworkIsolation": request.network_isolation,
            "PrimaryContainer": {
                "Image": request.image,
                "ModelDataSource": {"S3DataSource": source},
                "Environment": environment | dict(request.env),
            },
            **before.kept("model"),
        },
        "create_endpoint_config": {
            "EndpointConfigName": resource,
            "ProductionVariants": [variant],
            **before.kept("config"),
        },
        **(_rollout(request, endpoint, variant) if running else {"create_endpoint": endpoint}),
        "invoke_endpoint": {
            "EndpointName": request.name,
            "ContentType": "application/json",
            "Body": json.dumps({"inputs": request.prompt, "parameters": {"max_new_tokens": 64}}),
        },
    }


def _rollout(request: Request, endpoint: dict[str, str], variant: dict[str, Any]) -> Calls:
    """Blue/green: the old instances stay until the new ones have served for the baking time without an alarm."""
    dimensions = endpoint | {"VariantName": variant["VariantName"]}  # the configuration's name selects the new fleet
    alarms = [
        {
            "AlarmName": name,
            "AlarmDescription": "Rolls back a deployment by djl-neo, and is deleted after it.",
            "Namespace": "AWS/SageMaker",
            "MetricName": metric,
            "Dimensions": [{"Name": key, "Value": value} for key, value in dimensions.items()],
            "Statistic": "Average",
            "Period": 60,
            "EvaluationPeriods": 1,
            "ComparisonOperator": "GreaterThanThreshold",
            "Threshold": limit,
            "TreatMissingData": "notBreaching",
        }
        for name, (metric, limit) in zip(alarm_names(endpoint["EndpointConfigName"]), ERROR_LIMITS.items(), strict=True)
        if not request.alarms
    ]
    routing: dict[str, Any] = {"Type": "ALL_AT_ONCE", "WaitIntervalInSeconds": request.bake_seconds}
    if (count := variant["InitialInstanceCount"]) > 1:  # a canary is at most half of the instances
        size = {"Type": "INSTANCE_COUNT", "Value": max(count * CANARY_PERCENT // 100, 1)}
        routing |= {"Type": "CANARY", "CanarySize": size}
    policy = {
        "TrafficRoutingConfiguration": routing,
        "TerminationWaitInSeconds": request.bake_seconds,
        "MaximumExecutionTimeoutInSeconds": starting_seconds(request) + 2 * request.bake_seconds,
    }
    watched = [{"AlarmName": name} for name in request.alarms or alarm_names(endpoint["EndpointConfigName"])]
    deployment = {"BlueGreenUpdatePolicy": policy, "AutoRollbackConfiguration": {"Alarms": watched}}
    return {"put_metric_alarm": alarms, "update_endpoint": endpoint | {"DeploymentConfig": deployment}}
