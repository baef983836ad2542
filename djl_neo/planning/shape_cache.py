"""Keeps model shapes in the build cache, since inspecting a model imports torch, which a warm start must not."""

from contextlib import suppress
from dataclasses import replace
from importlib import metadata

from pydantic import TypeAdapter, ValidationError

from djl_neo.model.config import ModelConfig
from djl_neo.model.shape import ModelShape
from djl_neo.settings.sources import Settings
from djl_neo.store.entry import digest_of
from djl_neo.store.local import LocalCache
from djl_neo.store.location import locate
from djl_neo.version import __version__

_FOLDER = "outlines"


def with_cached_shape(config: ModelConfig, settings: Settings) -> ModelConfig:
    if _is_worth_keeping(config):
        for folder in LocalCache(locate(settings.options.build_cache_dir, settings.home)).searched:
            with suppress(OSError, ValidationError):  # a missing or damaged one only costs an inspection
                stored = (folder / _FOLDER / _file_name(config)).read_bytes()
                return replace(config, known_shape=TypeAdapter(ModelShape).validate_json(stored))
    return config


def cache_shape(config: ModelConfig, cache: LocalCache) -> None:
    if not config.known_shape and _is_worth_keeping(config):
        cache.keep(_FOLDER, _file_name(config), TypeAdapter(ModelShape).dump_json(config.shape))


def _is_worth_keeping(config: ModelConfig) -> bool:
    """A known family's shape needs no inspection, and a model's own code is no part of the file's key."""
    return config.family is None and not (config.trust_remote_code and "auto_map" in config.raw)


def _file_name(config: ModelConfig) -> str:
    return f"{digest_of([__version__, metadata.version('transformers'), config.raw])}.json"
