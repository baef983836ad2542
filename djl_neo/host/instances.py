"""GPUs by name, and SageMaker's instance types."""

from dataclasses import replace

from djl_neo.host.gpus import GB, KNOWN_GPUS, Gpu

_FURTHER_GPUS = (Gpu("A100-80GB", (8, 0), 80 * GB), Gpu("RTX-PRO-6000", (12, 0), 96 * GB))
GPUS = {gpu.name.lower(): gpu for gpu in (*KNOWN_GPUS, *_FURTHER_GPUS)}

_SINGLE = dict.fromkeys(("xlarge", "2xlarge", "4xlarge", "8xlarge", "16xlarge"), 1)
_G_SIZES = _SINGLE | {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}
# By family: the GPU, and how many each size has.
_FAMILIES = {
    "g4dn": ("t4", _SINGLE | {"12xlarge": 4}),
    "g5": ("a10g", _G_SIZES),
    "g6": ("l4", _G_SIZES),
    "g6e": ("l40s", _G_SIZES),
    "g7e": ("rtx-pro-6000", {"2xlarge": 1, "4xlarge": 1, "8xlarge": 1, "12xlarge": 2, "24xlarge": 4, "48xlarge": 8}),
    "p4d": ("a100", {"24xlarge": 8}),
    "p4de": ("a100-80gb", {"24xlarge": 8}),
    "p5": ("h100", {"4xlarge": 1, "48xlarge": 8}),
    "p5e": ("h200", {"48xlarge": 8}),
    "p5en": ("h200", {"48xlarge": 8}),
    "p6-b200": ("b200", {"48xlarge": 8}),
}
FAMILIES = tuple(_FAMILIES)
INSTANCES = {
    f"ml.{family}.{size}": replace(GPUS[gpu], count=count)
    for family, (gpu, sizes) in _FAMILIES.items()
    for size, count in sizes.items()
}
