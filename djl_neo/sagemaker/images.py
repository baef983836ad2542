"""Gives the address of a published LMI image in a region, and the AMI whose driver suits an image."""

import re

from djl_neo.errors import InputError
from djl_neo.host.gpus import INSTANCES

_USUAL_REGIONS = (
    *("us-east-1", "us-east-2", "us-west-1", "us-west-2", "ca-central-1", "sa-east-1"),
    *("eu-central-1", "eu-north-1", "eu-west-1", "eu-west-2", "eu-west-3"),
    *("ap-northeast-1", "ap-northeast-2", "ap-south-1", "ap-southeast-1", "ap-southeast-2"),
)
# The accounts that publish AWS's Deep Learning Containers, as SageMaker's Python SDK lists them.
_ACCOUNTS = dict.fromkeys(_USUAL_REGIONS, "763104351884") | {
    "af-south-1": "626614931356",
    "ap-east-1": "871362719292",
    "ap-northeast-3": "364406365360",
    "ap-south-2": "772153158452",
    "ap-southeast-3": "907027046896",
    "ap-southeast-4": "457447274322",
    "ap-southeast-5": "550225433462",
    "ap-southeast-7": "590183813437",
    "ca-west-1": "204538143572",
    "cn-north-1": "727897471807",
    "cn-northwest-1": "727897471807",
    "eu-central-2": "380420809688",
    "eu-south-1": "692866216735",
    "eu-south-2": "503227376785",
    "il-central-1": "780543022126",
    "me-central-1": "914824155844",
    "me-south-1": "217643126080",
    "mx-central-1": "637423239942",
    "us-gov-east-1": "446045086412",
    "us-gov-west-1": "442386744353",
}
_AMIS = {130: "al2023-ami-sagemaker-inference-gpu-4-1", 124: "al2-ami-sagemaker-inference-gpu-3-1"}  # by the least CUDA


def published_image(tag: str, region: str | None) -> str:
    if not region:
        raise InputError("The image's address depends on the region, and your AWS profile has none; pass --region")
    if region not in _ACCOUNTS:
        raise InputError(f"The registry of LMI's images in {region} is not known; check --region, or pass --image")
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    return f"{_ACCOUNTS[region]}.dkr.ecr.{region}.{domain}/djl-inference:{tag}"


def tag_of(image: str) -> str:
    return image.rpartition(":")[2]


def has_gpu(instance_type: str) -> bool:
    return instance_type.startswith(("ml.g", "ml.p"))


def ami_for(image: str, instance_type: str) -> str | None:
    """An instance type's default AMI may have a driver that is too old for the CUDA which the image's tag names."""
    gpu = INSTANCES.get(instance_type)
    if gpu and gpu.compute_capability and gpu.compute_capability >= (10, 0):  # only the newest has Blackwell's driver
        return _AMIS[max(_AMIS)]
    cuda = re.search(r"-cu(\d{3})\b", tag_of(image)) if has_gpu(instance_type) else None
    return next((name for least, name in _AMIS.items() if cuda and int(cuda[1]) >= least), None)
