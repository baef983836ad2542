"""Ranks serving speed by a roofline: a step takes as long as its arithmetic or its memory traffic, whichever is longer.

It ignores kernels' efficiency and the traffic between GPUs, so only the ratio of two results means anything.
"""

from djl_neo.planning.build_cost import active_parameters, gpu_peaks
from djl_neo.planning.estimates import experts_per_token
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS


def requests_per_second(plan: Plan, weight_bytes: int) -> float:
    """Of one replica, with a full batch of requests of the greatest length. The last quarter of each is its answer."""
    assert plan.gpu
    shape, batch, length = plan.config.shape, plan.limits.max_batch_size, plan.limits.max_seq_len
    answer = plan.serving.max_output_len or max(length // 4, 1)
    flops, bandwidth = gpu_peaks(plan.gpu)
    inputs = plan.scheme.input_format if plan.scheme and not plan.emulated_on(plan.capability) else None
    flops *= plan.tensor_parallel * (16 / inputs.bits if inputs else 1)

    chosen = experts_per_token(plan)
    token_seconds = 2 * active_parameters(shape, chosen) / flops
    # A decoding step reads each expert that any token of the batch chose, and every request's KV cache.
    experts = plan.config.experts
    touched = experts * (1 - (1 - min(chosen / experts, 1)) ** batch) if experts else 0
    share = active_parameters(shape, touched) / active_parameters(shape, experts)
    cache = batch * BACKENDS[plan.runtime].request_bytes(plan, plan.tensor_parallel, length - answer // 2)
    step_seconds = (
        max(share * weight_bytes / plan.tensor_parallel / bandwidth, batch * token_seconds) + cache / bandwidth
    )
    return batch / (batch * (length - answer) * token_seconds + answer * step_seconds)
