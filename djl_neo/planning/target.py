"""Determines the GPU and the runtime version that will serve, which need not be this host's."""

from dataclasses import replace

from djl_neo.errors import InputError
from djl_neo.host.gpus import GB, GPUS, INSTANCES, Gpu
from djl_neo.host.packages import Version
from djl_neo.runtimes.backend import Backend
from djl_neo.settings.sources import Settings

HARDWARE = ("target_compute_capability", "target_gpu", "target_instance_type", "target_gpu_memory_gb")


def serving_gpu(settings: Settings, local: Gpu | None) -> Gpu | None:
    """The named GPU, or else the local one. A stated capability or memory size overrides either's."""
    options, named = settings.options, _named_gpu(settings)
    capability, memory_gb = options.target_compute_capability, options.target_gpu_memory_gb
    if named:
        return replace(named, memory_bytes=round(memory_gb * GB)) if memory_gb else named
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


def _named_gpu(settings: Settings) -> Gpu | None:
    options = settings.options
    of_instance, by_name = INSTANCES.get(options.target_instance_type or ""), GPUS.get(options.target_gpu or "")
    named, field = (of_instance, "target_instance_type") if of_instance else (by_name, "target_gpu")
    if named is None:
        return None
    for other, differs in (
        ("target_gpu", by_name and not f"{named.name}-".startswith(f"{by_name.name}-")),  # an A100-80GB is an A100
        ("target_compute_capability", options.target_compute_capability not in (None, named.compute_capability)),
    ):
        if differs:
            raise InputError(
                f"{settings.spell(field)} has {named}, unlike {settings.spell(other)}; remove one of them."
            )
    return named


def spell_target(settings: Settings) -> str | None:
    """The option that says which hardware will serve, if one does."""
    return next((settings.spell(field) for field in HARDWARE if field in settings.written), None)


def stated_version(settings: Settings, backend: Backend) -> Version | None:
    """Under the server the installed version wins, since a packed folder's option may be meant for another image."""
    stated, installed = settings.options.target_runtime_version, backend.installed_version()
    return (installed or stated) if settings.under_server else (stated or installed)
