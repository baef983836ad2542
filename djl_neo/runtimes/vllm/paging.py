"""Computes how much of vLLM's paged KV cache one request takes, as its `kv_cache_planning` lays the pages out.

Layers of one kind (full, sliding, recurrent) are put in groups of equal size, the last one padded, and all groups draw
pages of one size from one pool. A recurrent state fills a page, so it sets the number of tokens in a block.
"""

from collections import Counter
from dataclasses import replace

from djl_neo.runtimes.kv_cache import LayerCache, layer_caches
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.vllm import options

BLOCK_TOKENS = 16
DELTA_NET_CHUNK = 64  # a gated delta net can save its state only after a whole chunk
STEP_TOKENS = 2048  # vLLM's default under LMI's handler
# Later versions reserve for two steps in flight, and cache the prefixes of recurrent states by default.
LAST_WITH_ONE_STEP = (0, 23)


def request_bytes(plan: Plan, degree: int, tokens: int) -> int:
    layers = list(layer_caches(plan, degree))
    if options.keeps_every_token(plan):
        layers = [replace(layer, window=None) for layer in layers]
    if not any(layer.window or layer.state_bytes for layer in layers):
        return _rounded_up(tokens, BLOCK_TOKENS) * sum(layer.token_bytes for layer in layers)

    state = max(layer.state_bytes for layer in layers)
    widest = max(layer.token_bytes for layer in layers)
    by_chunks = _caches_states(plan) and "linear_num_value_heads" in plan.config.text
    page = _rounded_up(max(state, 1), (DELTA_NET_CHUNK if by_chunks else BLOCK_TOKENS) * widest) if widest else state
    kinds = Counter(layers)
    fewest, most = min(kinds.values()), max(kinds.values())
    group = most if most < 1.5 * fewest else fewest
    return page * sum(_rounded_up(count, group) * _pages(plan, kind, page, tokens) for kind, count in kinds.items())


def _pages(plan: Plan, layer: LayerCache, page: int, tokens: int) -> int:
    """Of one layer, with pages of `page` bytes."""
    if layer.state_bytes:  # prefix caching keeps two more: the state at the last block's end, and a checkpoint
        return 3 if _caches_states(plan) else 1
    block = page // layer.token_bytes
    if not layer.window:
        return -(-tokens // block)
    steps = 2 if plan.runtime_version > LAST_WITH_ONE_STEP else 1
    in_flight = steps * (plan.serving.max_num_tokens or STEP_TOKENS)
    return -(-min(tokens, layer.window - 1 + in_flight) // block) + 1  # a window need not start where a block does


def _caches_states(plan: Plan) -> bool:
    given = options.given(plan, "enable_prefix_caching").lower()
    return given == "true" if given else plan.runtime_version > LAST_WITH_ONE_STEP


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step
