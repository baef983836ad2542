"""Loads the engine in LMI's TensorRT-LLM handler."""

from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.evaluate.distance import LISTED_TOKENS, Prediction
from djl_neo.runtimes.runtime import Runtime, StockRuntime, predictions, shortest_limit, stock_module
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.runtimes.trtllm import STOCK_HANDLER


async def load(deployment: Path, properties: dict[str, Any], options: ServingOptions) -> Runtime:
    """Do the work of the service's `initialize`, which on LMI 0.36 passes four keywords twice and so cannot run."""
    module = stock_module(STOCK_HANDLER, "trtllm")
    # `backend=pytorch` got us past the server's own build. Here it would select a runtime that loads no engines.
    configs = module.TensorRtLlmProperties(**properties | {"backend": None})
    # Keywords left unset are TensorRT-LLM's own defaults, and later versions refuse some of them even so.
    keywords = {
        name: value for name, value in configs.get_llm_kwargs().items() if value is not None and value is not False
    }
    if policy := properties.get("batch_scheduler_policy"):
        keywords["scheduler_config"] = _scheduler(policy)
    llm = module.LLM(configs.model_id_or_path, **keywords)

    service = module.service
    service.trt_configs, service.model_name = configs, configs.model_id_or_path
    service.llm, service.tokenizer = llm, llm.tokenizer
    service.postproc_worker_enabled = llm.args.num_postprocess_workers > 0
    service.initialized = True
    return TrtllmRuntime(module, shortest_limit([configs.max_input_len, configs.max_num_tokens], configs.max_seq_len))


def _scheduler(policy: str) -> Any:
    from tensorrt_llm.llmapi import CapacitySchedulerPolicy, SchedulerConfig

    policies = {known.name.lower(): known for known in CapacitySchedulerPolicy}
    if policy.strip().lower() not in policies:
        raise InputError(f"option.batch_scheduler_policy={policy} is unknown; use one of {', '.join(policies)}")
    return SchedulerConfig(capacity_scheduler_policy=policies[policy.strip().lower()])


class TrtllmRuntime(StockRuntime):
    async def decode(self, prompt_ids: list[int], count: int) -> list[Prediction]:
        from tensorrt_llm import SamplingParams

        llm = self.service.llm
        # An engine refuses to give log-probabilities unless it gathers the logits of every request.
        scored = {"logprobs": LISTED_TOKENS} if getattr(llm.args, "gather_generation_logits", False) else {}
        result = llm.generate_async(prompt_ids, SamplingParams(max_tokens=count, top_k=1, ignore_eos=True, **scored))
        await result.aresult()
        output = result.outputs[0]
        return predictions(output.token_ids, output.logprobs if scored else None)

    def close(self) -> None:
        self.service.llm.shutdown()
