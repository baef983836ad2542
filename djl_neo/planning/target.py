"""The GPU that will serve, which need not be this host's."""

from djl_neo.host.gpus import GB, Gpu
from djl_neo.settings.options import Options


def serving_gpu(options: Options, local: Gpu | None) -> Gpu | None:
    """The local GPU, but for what the target options say."""
    capability, memory_gb = options.target_compute_capability, options.target_gpu_memory_gb
    if capability is None and memory_gb is None:
        return local
    # The local GPU's memory says nothing about a GPU of another kind.
    if local and capability not in (None, local.compute_capability):
        local = None
    return Gpu(
        "the target GPU",
        capability or (local.compute_capability if local else None),
        round(memory_gb * GB) if memory_gb else local.memory_bytes if local else None,
    )
