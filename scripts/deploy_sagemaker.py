"""Deploys a folder made by `djl-neo pack` to a SageMaker endpoint and sends it one request, or deletes the endpoint."""

from __future__ import annotations

import argparse
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError, WaiterError

from djl_neo.errors import InputError, NeoError
from djl_neo.host.gpus import INSTANCES
from djl_neo.settings.properties import read_properties

logger = logging.getLogger("deploy_sagemaker")

POLL_SECONDS = 30
AMIS = {130: "al2023-ami-sagemaker-inference-gpu-4-1", 124: "al2-ami-sagemaker-inference-gpu-3-1"}  # by the least CUDA
PROVISIONING_SECONDS = 1800  # finding an instance and pulling the image, which neither timeout covers


@dataclass(frozen=True)
class Clients:
    s3: Any
    sagemaker: Any
    runtime: Any


def connect(region: str | None) -> Clients:
    session = boto3.Session(region_name=region)
    return Clients(session.client("s3"), session.client("sagemaker"), session.client("sagemaker-runtime"))


def upload_place(s3_uri: str, name: str) -> tuple[str, str]:
    """The bucket, and a prefix that holds this endpoint's files alone."""
    address = re.fullmatch(r"s3://([^/]+)/?(.*?)/*", s3_uri)
    if not address:
        raise InputError(f"--s3-uri {s3_uri} is not an S3 address; write it as s3://bucket/prefix")
    return address[1], f"{address[2]}/{name}/".lstrip("/")


def files_to_upload(folder: Path) -> list[str]:
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent).relative_to(folder)
        # The cache's `current` is a link to an entry that is uploaded under its own name.
        skipped = {"__pycache__", ".git"} | ({"current"} if here.name == "djl_neo_cache" else set())
        folders[:] = [name for name in folders if name not in skipped]
        names += [(here / name).as_posix() for name in files]
    return sorted(names)


def check_folder(args: argparse.Namespace) -> None:
    """Refuses now what would otherwise fail a quarter of an hour later, on a paid instance."""
    folder: Path = args.folder
    if not (folder / "serving.properties").is_file():
        raise InputError(f"{folder} has no serving.properties; make the folder with `djl-neo pack`")
    properties = {key: value.strip() for key, value in read_properties(folder / "serving.properties").items()}
    if properties.get("option.entryPoint") == "djl_neo" and not (args.derived_image or (folder / "djl_neo").is_dir()):
        raise InputError(
            f"{folder} has no copy of djl_neo, which LMI images lack; run `djl-neo pack`, or pass --derived-image"
        )
    model_id = properties.get("option.model_id", "")
    if args.network_isolation and model_id and not model_id.startswith("/"):
        raise InputError(
            f"option.model_id={model_id} cannot be downloaded under --network-isolation; run `djl-neo pack --built`"
        )


def ami_for(image: str, instance_type: str) -> str | None:
    """An instance type's default AMI may have a driver that is too old for the CUDA which the image's tag names."""
    gpu = INSTANCES.get(instance_type)
    if gpu and gpu.compute_capability and gpu.compute_capability >= (10, 0):  # only the newest has Blackwell's driver
        return AMIS[max(AMIS)]
    cuda = re.search(r"-cu(\d{3})\b", image.rpartition(":")[2])
    return next((name for least, name in AMIS.items() if cuda and int(cuda[1]) >= least), None)


def requests_for(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """The parameters of each API call, by operation."""
    bucket, prefix = upload_place(args.s3_uri, args.name)
    environment = {"MODEL_LOADING_TIMEOUT": str(args.startup_timeout)}
    if args.network_isolation:
        environment |= {"DJL_OFFLINE": "true", "HF_HUB_OFFLINE": "1"}
    source = {"S3Uri": f"s3://{bucket}/{prefix}", "S3DataType": "S3Prefix", "CompressionType": "None"}
    variant = {
        "VariantName": "primary",
        "ModelName": args.name,
        "InstanceType": args.instance_type,
        "InitialInstanceCount": args.instance_count,
        "ModelDataDownloadTimeoutInSeconds": args.download_timeout,
        "ContainerStartupHealthCheckTimeoutInSeconds": args.startup_timeout,
    }
    if ami_version := args.ami_version or ami_for(args.image, args.instance_type):
        variant["InferenceAmiVersion"] = ami_version
    if args.volume_gb:
        variant["VolumeSizeInGB"] = args.volume_gb
    return {
        "create_model": {
            "ModelName": args.name,
            "ExecutionRoleArn": args.role,
            "EnableNetworkIsolation": args.network_isolation,
            "PrimaryContainer": {
                "Image": args.image,
                "ModelDataSource": {"S3DataSource": source},
                "Environment": environment | dict(args.env),
            },
        },
        "create_endpoint_config": {"EndpointConfigName": args.name, "ProductionVariants": [variant]},
        "create_endpoint": {"EndpointName": args.name, "EndpointConfigName": args.name},
        "invoke_endpoint": {
            "EndpointName": args.name,
            "ContentType": "application/json",
            "Body": json.dumps({"inputs": args.prompt, "parameters": {"max_new_tokens": 64}}),
        },
    }


def deploy(args: argparse.Namespace, clients: Clients) -> str:
    """Returns the endpoint's answer. After a failure, whatever this call created is deleted, and nothing else."""
    requests = requests_for(args)
    bucket, prefix = upload_place(args.s3_uri, args.name)
    if clients.s3.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)["KeyCount"]:
        raise InputError(
            f"s3://{bucket}/{prefix} is not empty, and SageMaker would mount all of it; "
            "choose another --name, or run this script's `delete` with --s3-uri"
        )
    sagemaker = clients.sagemaker
    with ExitStack() as clean_up:
        clean_up.callback(delete_objects, clients.s3, bucket, prefix)
        logger.info("Uploading %s to s3://%s/%s", args.folder, bucket, prefix)
        for name in files_to_upload(args.folder):
            clients.s3.upload_file(str(args.folder / name), bucket, prefix + name)
        sagemaker.create_model(**requests["create_model"])
        clean_up.callback(sagemaker.delete_model, ModelName=args.name)
        sagemaker.create_endpoint_config(**requests["create_endpoint_config"])
        clean_up.callback(sagemaker.delete_endpoint_config, EndpointConfigName=args.name)
        sagemaker.create_endpoint(**requests["create_endpoint"])
        clean_up.callback(delete_endpoint, sagemaker, args.name)
        wait_for_service(sagemaker, args.name, PROVISIONING_SECONDS + args.download_timeout + args.startup_timeout)
        answer = clients.runtime.invoke_endpoint(**requests["invoke_endpoint"])["Body"].read().decode()
        if not args.clean_up:
            clean_up.pop_all()
            logger.info("%s is in service, and is billed until you run this script's `delete`", args.name)
    return answer


def wait_for_service(sagemaker: Any, name: str, seconds: int) -> None:
    log_group = f"/aws/sagemaker/Endpoints/{name}"
    logger.info("Waiting up to %d minutes for %s; its log is in CloudWatch, %s", seconds // 60, name, log_group)
    patience = {"Delay": POLL_SECONDS, "MaxAttempts": seconds // POLL_SECONDS}
    try:
        sagemaker.get_waiter("endpoint_in_service").wait(EndpointName=name, WaiterConfig=patience)
    except WaiterError as error:
        reason = error.last_response.get("FailureReason", error)
        raise NeoError(f"Endpoint {name} did not start: {reason} (its log is in CloudWatch, {log_group})") from error


def delete_endpoint(sagemaker: Any, name: str) -> None:
    try:
        sagemaker.delete_endpoint(EndpointName=name)
    except ClientError as error:
        # SageMaker does not delete an endpoint that is still being created.
        raise NeoError(f"Endpoint {name} still exists and may be billed; run `delete` again later: {error}") from error


def delete_objects(s3: Any, bucket: str, prefix: str) -> None:
    for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        if objects := [{"Key": item["Key"]} for item in page.get("Contents", [])]:
            reply = s3.delete_objects(Bucket=bucket, Delete={"Objects": objects, "Quiet": True})
            if refused := reply.get("Errors"):
                raise NeoError(f"Cannot delete s3://{bucket}/{refused[0]['Key']}: {refused[0]['Message']}")


def delete(args: argparse.Namespace, clients: Clients) -> None:
    place = upload_place(args.s3_uri, args.name) if args.s3_uri else None
    for remove, parameter in (
        (clients.sagemaker.delete_endpoint, "EndpointName"),
        (clients.sagemaker.delete_endpoint_config, "EndpointConfigName"),
        (clients.sagemaker.delete_model, "ModelName"),
    ):
        try:
            remove(**{parameter: args.name})
        except ClientError as error:
            # SageMaker has no error code of its own for a missing resource.
            if "Could not find" not in error.response["Error"]["Message"]:
                raise
            logger.warning("%s", error.response["Error"]["Message"])
    if place:
        delete_objects(clients.s3, *place)


def resource_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", text):
        raise argparse.ArgumentTypeError(f"{text!r}: SageMaker takes up to 63 letters, digits and inner hyphens")
    return text


def timeout(text: str) -> int:
    if not text.isdecimal() or not 60 <= int(text) <= 3600:
        raise argparse.ArgumentTypeError(f"{text!r}: SageMaker takes 60 to 3600 seconds")
    return int(text)


def variable(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not (name and separator):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    up = commands.add_parser("deploy", help="upload a folder, create the endpoint, wait, and send one request")
    down = commands.add_parser("delete", help="delete the endpoint, its configuration and its model")
    for command in (up, down):
        command.add_argument("--name", required=True, type=resource_name, help="of endpoint, configuration and model")
        command.add_argument("--region", help="default: that of your AWS profile")
    down.add_argument("--s3-uri", help="as given to deploy; deletes the uploaded files too")
    up.add_argument("folder", type=Path)
    up.add_argument("--s3-uri", required=True, help="the files go to <this>/<name>/, uncompressed")
    up.add_argument("--image", required=True, help="the LMI image's address in ECR, in the endpoint's region")
    up.add_argument("--derived-image", action="store_true", help="the image has djl_neo installed")
    up.add_argument("--role", required=True, help="ARN of the execution role")
    up.add_argument("--instance-type", required=True, help="such as ml.g6e.2xlarge")
    up.add_argument("--instance-count", type=int, default=1)
    up.add_argument("--ami-version", help="SageMaker's InferenceAmiVersion; default: one for the image's CUDA")
    up.add_argument("--volume-gb", type=int, help="disk size, for instance types without local storage")
    up.add_argument("--network-isolation", action="store_true", help="the container gets no network")
    up.add_argument("--startup-timeout", type=timeout, default=3600, help="seconds to build and load (default 3600)")
    up.add_argument("--download-timeout", type=timeout, default=3600, help="seconds to fetch the files (default 3600)")
    up.add_argument("--env", type=variable, action="append", default=[], metavar="NAME=VALUE", help="repeatable")
    up.add_argument("--prompt", default="The capital of France is")
    up.add_argument("--clean-up", action="store_true", help="delete everything again after the request")
    up.add_argument("--dry-run", action="store_true", help="print the uploads and API calls, and contact nobody")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    try:
        if args.command == "delete":
            delete(args, connect(args.region))
            return 0
        check_folder(args)
        if args.dry_run:
            args.env = [(name, "***" if re.search("TOKEN$|SECRET|PASSWORD|KEY$", name) else v) for name, v in args.env]
            print(json.dumps({"upload": files_to_upload(args.folder), **requests_for(args)}, indent=2))
        else:
            print(deploy(args, connect(args.region)))
    except (NeoError, Boto3Error, BotoCoreError, ClientError) as error:
        print(error, file=sys.stderr)
        return error.exit_status if isinstance(error, NeoError) else 1
    return 0


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    sys.exit(main())
