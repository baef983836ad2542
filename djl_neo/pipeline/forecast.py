"""Warns, after the first layer, when a build will outlast the server's patience."""

import logging
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

SAGEMAKER_LIMIT = 3600  # the most that ContainerStartupHealthCheckTimeoutInSeconds can be


def forecaster(timeout: int, started: float, builds_engine: bool) -> Callable[[int, int, float], None]:
    """An `on_layer` callback. `started` is the monotonic time at which the start began to wait for this build."""

    def on_layer(done: int, total: int, seconds: float) -> None:
        if done != 1:
            return
        projected = time.monotonic() - started + seconds * (total - 1)
        then = ", and then the engine is built" if builds_engine else ""
        if projected <= timeout:
            logger.info("The checkpoint should take about %.0f s in all%s", projected, then)
            return
        logger.warning(
            "The checkpoint will take about %.0f s%s, which passes option.model_loading_timeout (%d s): a server that "
            "builds at startup gives up first. Raise it, and on SageMaker ContainerStartupHealthCheckTimeoutInSeconds "
            "too, whose limit is %d s; or build ahead of time with djl-neo pack --built",
            projected,
            then,
            timeout,
            SAGEMAKER_LIMIT,
        )

    return on_layer
