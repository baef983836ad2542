"""Quantize a language model when DJL Serving starts, then serve it: `option.entryPoint=djl_neo`.

The server gives a worker two fixed minutes to import its entry point, so everything here is imported on first use.
"""

from __future__ import annotations

from typing import Any

from djl_neo.version import __version__ as __version__


def handle(inputs: Any) -> Any:
    """Load the model on the server's first call, and answer a request on every later one."""
    from djl_neo.handler import HANDLER

    return HANDLER.handle(inputs)


def register_adapter(inputs: Any) -> Any:
    from djl_neo.handler import HANDLER

    return HANDLER.adapter_call("register_adapter", inputs)


def update_adapter(inputs: Any) -> Any:
    from djl_neo.handler import HANDLER

    return HANDLER.adapter_call("update_adapter", inputs)


def unregister_adapter(inputs: Any) -> Any:
    from djl_neo.handler import HANDLER

    return HANDLER.adapter_call("unregister_adapter", inputs)


def partition(inputs: Any) -> Any:
    """Build ahead of time, for the images' `partition` command."""
    from djl_neo import neo
    from djl_neo.errors import NeoError
    from djl_neo.handler import HANDLER

    # The server calls whichever function a request's `handler` header names, with its headers as the properties.
    if HANDLER.started:
        raise NeoError("partition is a build job, which a serving worker does not run")
    return neo.partition(inputs)
