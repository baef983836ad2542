"""Loads the checkpoint in LMI's vLLM handler."""

import uuid
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.runtimes.runtime import Runtime, StockRuntime, shortest_limit, stock_module
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.runtimes.vllm import STOCK_HANDLER


async def load(deployment: Path, properties: dict[str, Any], options: ServingOptions) -> Runtime:
    module = stock_module(STOCK_HANDLER, "vllm")
    try:
        await module.service.initialize(properties)
    except SystemExit as error:  # the handler gives the options to argparse, and an exit would end the event loop
        raise InputError("vLLM refused one of the options passed through to it; the line above names it") from error
    engine = module.service.vllm_engine
    # Up to 0.10, an option such as an FP8 KV cache makes vLLM fall back to its first engine, which has other names.
    model = getattr(engine, "model_config", None) or await engine.get_model_config()
    return VllmRuntime(module, shortest_limit([], model.max_model_len))


class VllmRuntime(StockRuntime):
    async def next_token(self, prompt_ids: list[int]) -> int:
        from vllm import SamplingParams

        greedy = SamplingParams(max_tokens=1, temperature=0.0, ignore_eos=True)
        steps = self.service.vllm_engine.generate({"prompt_token_ids": prompt_ids}, greedy, f"probe-{uuid.uuid4()}")
        return [step async for step in steps][-1].outputs[0].token_ids[0]

    def close(self) -> None:
        engine = self.service.vllm_engine
        (getattr(engine, "shutdown", None) or engine.shutdown_background_loop)()
