"""Has vLLM build one rank of a model without weights, which is where it picks its kernels and refuses what has none.

This imports vLLM and changes its global state, so `preflight` runs it as a process of its own.
"""

import json
import re
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype

# No tokenizer, tower or compiler is needed. With a named executor, vLLM does not count this host's GPUs.
_FIXED = {
    "skip_tokenizer_init": "true",
    "language_model_only": "true",
    "enforce_eager": "true",
    "distributed_executor_backend": "mp",
}
_OF_QUANTIZATION = ("kv_cache_dtype", "moe_backend", "linear_backend")
_NO_SUCH_ARCHITECTURE = re.compile("are not supported for now|is not supported anymore|is not supported in-tree")


@dataclass(frozen=True)
class _FirstRank:
    """What a layer's constructor asks of a process group."""

    world_size: int
    rank = rank_in_group = local_rank = 0
    is_first_rank = is_last_rank = True
    device_communicator = None

    @property
    def device_group(self) -> Any:
        return SimpleNamespace(size=lambda: self.world_size, rank=lambda: 0)


@cache
def _parser() -> Any:
    return EngineArgs.add_cli_args(FlexibleArgumentParser())


def engine_arguments(folder: Path, options: Mapping[str, str]) -> Any:
    """Parses options as LMI's handler does: those that vLLM has become its flags, and the others are passed over."""
    actions, flags = {action.dest: action for action in _parser()._actions}, []
    for name, value in {**_FIXED, **options, "model": str(folder)}.items():
        if name in actions and actions[name].nargs != 0:
            flags.append(f"{actions[name].option_strings[0]}={value}")
        elif name in actions and value.lower() == "true":
            flags.append(actions[name].option_strings[0])
        elif name in actions:
            flags += [flag for flag in actions[name].option_strings[1:] if flag.startswith(("--no-", "--disable-"))]
    return EngineArgs.from_cli_args(_parser().parse_args(flags))


def empty_model(config: Any, device: str = "meta", model_config: Any = None) -> torch.nn.Module:
    """`config` is a VllmConfig. With the `model_config` of its draft model, that one is built."""
    model_config = model_config or config.model_config
    for group in ("_WORLD", "_TP", "_EP", "_ETP"):
        setattr(parallel_state, group, _FirstRank(config.parallel_config.tensor_parallel_size))
    for group in ("_PP", "_DP", "_DCP", "_PCP"):
        setattr(parallel_state, group, _FirstRank(1))
    with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype), torch.device(device):
        return initialize_model(config, model_config=model_config)


def _failure(folder: str, options: Mapping[str, str], kernels: bool) -> Exception | None:
    try:
        arguments = engine_arguments(Path(folder), options)
        if kernels:
            empty_model(arguments.create_engine_config())
        else:
            arguments.create_model_config()
    except Exception as error:
        return error
    return None


def answer(planned: str, original: str, options: Mapping[str, str], kernels: bool) -> dict[str, str]:
    """A failure counts as a refusal if the unquantized model has none, or if vLLM says that it lacks the architecture.

    Any other may be due to this way of asking.
    """
    load_general_plugins()
    if not (error := _failure(planned, options, kernels)):
        return {}
    plain = {name: value for name, value in options.items() if name not in _OF_QUANTIZATION}
    certain = _NO_SUCH_ARCHITECTURE.search(str(error)) or (
        isinstance(error, ValueError | NotImplementedError | AssertionError) and not _failure(original, plain, kernels)
    )
    reason = " ".join(str(error).partition(" Supported architectures")[0].split())
    return {"refused" if certain else "unknown": reason or "".join(traceback.format_exception(error)[-2:]).strip()}


if __name__ == "__main__":
    question = json.load(sys.stdin)
    Path(question.pop("answer")).write_text(json.dumps(answer(**question)))
