"""vLLM loads one model in a process, and is slow to import. So one process imports it, and is forked for each model."""

import importlib
import multiprocessing
import os
import traceback
from unittest.mock import patch

ENGINE = "tests.runtimes.real_vllm.engine"
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "TORCH_COMPILE_DISABLE": "1",  # even in eager mode, vLLM compiles a few helpers, which takes most of a minute
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
TIMEOUT = 900


class VllmFailure(Exception):
    """Its message ends with the line that says why."""


def in_vllm(function, *arguments, **options):
    """The result of the function of this name in `engine`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([ENGINE])
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_call, args=(sender, function, arguments, options))
    with patch.dict(os.environ, ENVIRONMENT), sender:
        child.start()
    try:
        if not receiver.poll(TIMEOUT):
            raise TimeoutError(f"vLLM gave no answer in {TIMEOUT} seconds")
        result, failure = receiver.recv()
    except EOFError:
        child.join()
        result, failure = None, f"vLLM's process ended with status {child.exitcode}"
    finally:
        child.kill()
        child.join()
        receiver.close()
    if failure:
        raise VllmFailure(failure)
    return result


def _call(sender, function, arguments, options):
    try:
        sender.send((getattr(importlib.import_module(ENGINE), function)(*arguments, **options), None))
    except Exception:
        sender.send((None, traceback.format_exc().strip()))
