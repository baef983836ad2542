"""Loads the checkpoint in LMI's vLLM handler."""

import uuid
from pathlib import Path
from types import ModuleType
from typing import Any

from djl_neo.errors import InputError
from djl_neo.evaluate.distance import LISTED_TOKENS, Prediction
from djl_neo.model.config import ModelConfig, read_config
from djl_neo.runtimes.limits import unsimulated_rope
from djl_neo.runtimes.runtime import Runtime, StockRuntime, predictions, shortest_limit, stock_module
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.runtimes.vllm import STOCK_HANDLER

_CHANGING_THE_MODEL = ("hf_overrides", "hf_config_path", "rope_scaling", "rope_theta", "override_attention_dtype")


async def load(deployment: Path, properties: dict[str, Any], options: ServingOptions) -> Runtime:
    module = stock_module(STOCK_HANDLER, "vllm")
    try:
        await module.service.initialize(properties)
    except SystemExit as error:  # the handler gives the options to argparse, and an exit would end the event loop
        raise InputError("vLLM refused one of the options passed through to it; the line above names it") from error
    engine = module.service.vllm_engine
    # Up to 0.10, an option such as an FP8 KV cache makes vLLM fall back to its first engine, which has other names.
    model = getattr(engine, "model_config", None) or await engine.get_model_config()
    runtime = VllmRuntime(module, model)
    runtime.unsimulated = _unsimulated(read_config(deployment, options.trust_remote_code), properties)
    return runtime


def _unsimulated(config: ModelConfig, properties: dict[str, Any]) -> str | None:
    given = [name for name in _CHANGING_THE_MODEL if str(properties.get(name, "")).strip() not in ("", "{}")]
    rounds_cache = str(properties.get("kv_cache_dtype", "auto")).lower() not in ("auto", "float16", "bfloat16")
    if rounds_cache and not (config.quantization or {}).get("kv_cache_scheme"):
        given.append("kv_cache_dtype")
    return f"option.{given[0]}" if given else unsimulated_rope(config)


class VllmRuntime(StockRuntime):
    def __init__(self, module: ModuleType, model_config: Any) -> None:
        super().__init__(module, shortest_limit([], model_config.max_model_len))
        most = getattr(model_config, "max_logprobs", 0)  # -1 for no limit
        mode = getattr(model_config, "logprobs_mode", "raw_logprobs")
        is_raw = getattr(mode, "value", mode) == "raw_logprobs"  # an enum in some versions
        self.listed = LISTED_TOKENS if is_raw and not 0 <= most < LISTED_TOKENS else None

    async def decode(self, prompt_ids: list[int], count: int) -> list[Prediction]:
        """The prefill is asked this way too. Scoring a whole prompt is quicker, but ends an engine that takes LoRA."""
        from vllm import SamplingParams

        greedy = SamplingParams(
            max_tokens=count, temperature=0.0, ignore_eos=True, logprobs=self.listed, detokenize=False
        )
        steps = self.service.vllm_engine.generate({"prompt_token_ids": prompt_ids}, greedy, f"probe-{uuid.uuid4()}")
        output = [step async for step in steps][-1].outputs[0]
        return predictions(output.token_ids, output.logprobs)

    def close(self) -> None:
        engine = self.service.vllm_engine
        (getattr(engine, "shutdown", None) or engine.shutdown_background_loop)()
