"""Makes the calls to AWS: creates an endpoint, rolls a new version out to one, or deletes one with all its versions."""

import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError

from djl_neo.errors import InputError, NeoError
from djl_neo.report import Report
from djl_neo.report.files import REPORT_JSON, read_report
from djl_neo.sagemaker.calls import (
    PROVISIONING_SECONDS,
    STAMP,
    Calls,
    Request,
    Running,
    alarm_names,
    resource_name,
    starting_seconds,
    upload_place,
)

logger = logging.getLogger(__name__)

POLL_SECONDS = 30
_BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack")


@dataclass(frozen=True)
class Clients:
    s3: Any
    sagemaker: Any
    runtime: Any
    cloudwatch: Any


def default_region() -> str | None:
    with explained():
        return os.environ.get("AWS_REGION") or boto3.Session().region_name


def connect(region: str | None) -> Clients:
    session = boto3.Session(region_name=region)
    return Clients(*map(session.client, ("s3", "sagemaker", "sagemaker-runtime", "cloudwatch")))


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (Boto3Error, BotoCoreError, ClientError) as error:
        raise NeoError(str(error)) from error


def files_to_upload(folder: Path) -> list[str]:
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent).relative_to(folder)
        # The cache's `current` is a link to an entry that is uploaded under its own name.
        skipped = {"__pycache__", ".git"} | ({"current"} if here.name == "djl_neo_cache" else set())
        folders[:] = [name for name in folders if name not in skipped]
        names += [(here / name).as_posix() for name in files]
    return sorted(names)


def running_version(name: str, clients: Clients) -> Running | None:
    """None if there is no such endpoint. One that a rollout cannot safely replace is refused."""
    try:
        endpoint = clients.sagemaker.describe_endpoint(EndpointName=name)
    except ClientError as error:
        if _is_missing(error):
            return None
        raise
    if (status := endpoint["EndpointStatus"]) != "InService":
        remedy = "wait until it is in service" if status in _BUSY else "run `djl-neo delete`, or choose another --name"
        raise InputError(f"Endpoint {name} is {status}, and cannot be updated; {remedy}")
    config = clients.sagemaker.describe_endpoint_config(EndpointConfigName=endpoint["EndpointConfigName"])
    variant, *others = config["ProductionVariants"]
    is_plain = variant.get("ModelName") and variant.get("InstanceType")
    if others or not is_plain or config.get("ShadowProductionVariants") or config.get("AsyncInferenceConfig"):
        raise InputError(
            f"Endpoint {name} is not a real-time endpoint with one model on its own instances, and a rollout would "
            "drop the rest; choose another --name"
        )
    count = endpoint["ProductionVariants"][0].get("DesiredInstanceCount") or variant["InitialInstanceCount"]
    return Running(count, config, variant, clients.sagemaker.describe_model(ModelName=variant["ModelName"]))


def running_report(running: Running, clients: Clients) -> Report | None:
    """The report among its files. A folder that quantizes as it starts has none."""
    source = running.model.get("PrimaryContainer", {}).get("ModelDataSource", {}).get("S3DataSource", {})
    bucket, _, prefix = source.get("S3Uri", "").removeprefix("s3://").partition("/")
    if not bucket:
        return None
    try:
        content = clients.s3.get_object(Bucket=bucket, Key=prefix + REPORT_JSON)["Body"].read()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, REPORT_JSON).write_bytes(content)
            return read_report(Path(folder))
    except (ClientError, InputError) as error:
        if not isinstance(error, clients.s3.exceptions.NoSuchKey):
            logger.warning("The running version's report cannot be read: %s", error)
        return None


def create(request: Request, calls: Calls, clients: Clients) -> str:
    """Returns the endpoint's answer. After a failure, whatever this call created is deleted, and nothing else."""
    with ExitStack() as clean_up:
        _stage(request, calls, clients, clean_up)
        clients.sagemaker.create_endpoint(**calls["create_endpoint"])
        clean_up.callback(_delete_new_endpoint, clients.sagemaker, request.name)
        endpoint = _settled(clients.sagemaker, request.name, starting_seconds(request))
        if endpoint["EndpointStatus"] != "InService":
            raise NeoError(f"Endpoint {request.name} did not start: {_reason(endpoint)}")
        answer = _ask(calls, clients)
        if not request.clean_up:
            clean_up.pop_all()
            logger.info("%s is in service, and is billed until you run `djl-neo delete`", request.name)
    return answer


def roll_out(request: Request, calls: Calls, running: Running, clients: Clients) -> str:
    """Returns the new version's answer. The new one is deleted only where the endpoint is known not to use it."""
    name, update = request.name, calls["update_endpoint"]
    old, new = running.config["EndpointConfigName"], update["EndpointConfigName"]
    seconds = update["DeploymentConfig"]["BlueGreenUpdatePolicy"]["MaximumExecutionTimeoutInSeconds"]
    with ExitStack() as clean_up:
        _stage(request, calls, clients, clean_up)
        for alarm in calls["put_metric_alarm"]:
            clients.cloudwatch.put_metric_alarm(**alarm)
            clean_up.callback(clients.cloudwatch.delete_alarms, AlarmNames=[alarm["AlarmName"]])
        undo = clean_up.pop_all()  # from here on, an interruption must leave SageMaker what it is deploying
    try:
        clients.sagemaker.update_endpoint(**update)
    except ClientError:
        # A retry may be refused because the first attempt went through.
        if _serves(clients.sagemaker.describe_endpoint(EndpointName=name), old):
            undo.close()
        raise
    logger.info("SageMaker is rolling %s out, and goes on if this command is stopped", new)
    endpoint = _settled(clients.sagemaker, name, seconds + PROVISIONING_SECONDS)
    if _serves(endpoint, old):
        undo.close()
        raise NeoError(f"SageMaker rolled {name} back, and {old} still serves: {_reason(endpoint)}")
    if not _serves(endpoint, new):
        raise NeoError(f"The rollout of {new} has not succeeded, and nothing was deleted: {_reason(endpoint)}")
    if calls["put_metric_alarm"]:
        clients.cloudwatch.delete_alarms(AlarmNames=alarm_names(new))
    region = clients.sagemaker.meta.region_name
    back = f"aws sagemaker update-endpoint --region {region} --endpoint-name {name} --endpoint-config-name {old}"
    logger.info("%s now serves %s. To go back: %s", name, new, back)
    return _ask(calls, clients)


def delete(name: str, s3_uri: str | None, clients: Clients) -> list[str]:
    """Returns what was deleted. The endpoint goes first: if SageMaker refuses that, what it uses stays."""
    sagemaker, deleted = clients.sagemaker, []
    place = upload_place(s3_uri, name) if s3_uri else None
    stem = resource_name(name, "0").removesuffix("0")  # of every later version's name

    def remove(kind: str, parameter: str, resource: str) -> None:
        try:
            getattr(sagemaker, f"delete_{kind}")(**{parameter: resource})
            deleted.append(f"{kind} {resource}")
        except ClientError as error:
            if not _is_missing(error):
                raise
            logger.warning("%s", error.response["Error"]["Message"])

    remove("endpoint", "EndpointName", name)
    for kind, key in (("endpoint_config", "EndpointConfig"), ("model", "Model")):
        remove(kind, f"{key}Name", name)
        pages = sagemaker.get_paginator(f"list_{kind}s").paginate(NameContains=stem)
        for resource in [item[f"{key}Name"] for page in pages for item in page[f"{key}s"]]:
            if re.fullmatch(stem + STAMP, resource):
                if kind == "endpoint_config":  # an interrupted rollout leaves its alarms
                    _delete_alarms(clients.cloudwatch, resource)
                remove(kind, f"{key}Name", resource)
    if place:
        bucket, start = place[0], place[1].removesuffix("/")
        pages = clients.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=start, Delimiter="/")
        for prefix in [item["Prefix"] for page in pages for item in page.get("CommonPrefixes", [])]:
            if re.fullmatch(rf"{re.escape(start)}(\.{STAMP})?/", prefix):
                _delete_objects(clients.s3, bucket, prefix)
                deleted.append(f"s3://{bucket}/{prefix}")
    return deleted


def _stage(request: Request, calls: Calls, clients: Clients, clean_up: ExitStack) -> None:
    """Uploads a version's files, and creates its model and its endpoint configuration."""
    uri = calls["create_model"]["PrimaryContainer"]["ModelDataSource"]["S3DataSource"]["S3Uri"]
    bucket, _, prefix = uri.removeprefix("s3://").partition("/")
    resource = calls["create_model"]["ModelName"]
    if clients.s3.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)["KeyCount"]:
        raise InputError(
            f"{uri} is not empty, and SageMaker would mount all of it; choose another --name, or run "
            "`djl-neo delete` with --s3-uri"
        )
    clean_up.callback(_delete_objects, clients.s3, bucket, prefix)
    logger.info("Uploading %s to %s", request.folder, uri)
    for name in files_to_upload(request.folder):
        clients.s3.upload_file(str(request.folder / name), bucket, prefix + name)
    clients.sagemaker.create_model(**calls["create_model"])
    clean_up.callback(clients.sagemaker.delete_model, ModelName=resource)
    clients.sagemaker.create_endpoint_config(**calls["create_endpoint_config"])
    clean_up.callback(clients.sagemaker.delete_endpoint_config, EndpointConfigName=resource)


def _settled(sagemaker: Any, name: str, seconds: int) -> dict[str, Any]:
    """The endpoint's description, once it is no longer changing or the time is up."""
    logger.info("Waiting up to %d minutes for %s; its log is in CloudWatch, %s", seconds // 60, name, _log_group(name))
    for _ in range(seconds // POLL_SECONDS):
        time.sleep(POLL_SECONDS)  # first, since a description straight after a call may be from before it
        endpoint = sagemaker.describe_endpoint(EndpointName=name)
        if endpoint["EndpointStatus"] not in _BUSY:
            break
    return endpoint


def _serves(endpoint: dict[str, Any], config: str) -> bool:
    return (endpoint["EndpointStatus"], endpoint["EndpointConfigName"]) == ("InService", config)


def _reason(endpoint: dict[str, Any]) -> str:
    reason = endpoint.get("FailureReason") or f"its status is {endpoint['EndpointStatus']}"
    return f"{reason} (its log is in CloudWatch, {_log_group(endpoint['EndpointName'])})"


def _log_group(name: str) -> str:
    return f"/aws/sagemaker/Endpoints/{name}"


def _ask(calls: Calls, clients: Clients) -> str:
    return clients.runtime.invoke_endpoint(**calls["invoke_endpoint"])["Body"].read().decode()


def _is_missing(error: ClientError) -> bool:
    """SageMaker has no error code of its own for a missing resource."""
    return "Could not find" in error.response["Error"]["Message"]


def _delete_new_endpoint(sagemaker: Any, name: str) -> None:
    try:
        sagemaker.delete_endpoint(EndpointName=name)
    except ClientError as error:
        # SageMaker does not delete an endpoint that is still being created.
        raise NeoError(
            f"Endpoint {name} still exists and may be billed; run `djl-neo delete` later: {error}"
        ) from error


def _delete_alarms(cloudwatch: Any, resource: str) -> None:
    found = cloudwatch.describe_alarms(AlarmNames=alarm_names(resource))["MetricAlarms"]
    if found:
        cloudwatch.delete_alarms(AlarmNames=[alarm["AlarmName"] for alarm in found])


def _delete_objects(s3: Any, bucket: str, prefix: str) -> None:
    for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        if objects := [{"Key": item["Key"]} for item in page.get("Contents", [])]:
            reply = s3.delete_objects(Bucket=bucket, Delete={"Objects": objects, "Quiet": True})
            if refused := reply.get("Errors"):
                raise NeoError(f"Cannot delete s3://{bucket}/{refused[0]['Key']}: {refused[0]['Message']}")
