"""Loads the checkpoint in LMI's vLLM handler."""

import uuid
from collections.abc import Sequence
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
        # The first engine has no vllm_config, and is asked a prompt at a time.
        cache = getattr(getattr(self.service.vllm_engine, "vllm_config", None), "cache_config", None)
        self.scores_prompts = bool(self.listed and cache) and not getattr(cache, "kv_sharing_fast_prefill", False)

    async def decode(self, prompt_ids: list[int], count: int) -> list[Prediction]:
        output = (await self._generate(prompt_ids, max_tokens=count)).outputs[0]
        return predictions(output.token_ids, output.logprobs)

    async def prefill(self, ids: list[int], ends: Sequence[int]) -> list[Prediction]:
        if not self.scores_prompts:
            return await super().prefill(ids, ends)
        result = await self._generate(ids, max_tokens=1, prompt_logprobs=self.listed)
        listed = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]  # nothing predicts the first token
        steps = [listed[end - 1] for end in ends]
        return predictions([max(step, key=lambda token: step[token].logprob) for step in steps], steps)

    async def _generate(self, prompt_ids: list[int], **fields: Any) -> Any:
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0.0, ignore_eos=True, logprobs=self.listed, detokenize=False, **fields)
        steps = self.service.vllm_engine.generate({"prompt_token_ids": prompt_ids}, greedy, f"probe-{uuid.uuid4()}")
        return [step async for step in steps][-1]

    def close(self) -> None:
        engine = self.service.vllm_engine
        (getattr(engine, "shutdown", None) or engine.shutdown_background_loop)()
