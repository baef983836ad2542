"""Extends a sequence token by token, with the fastest kind of cache that the model runs correctly."""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from djl_neo.model.attention import BANDED, KVHook, set_kv_hook
from djl_neo.model.dummy import DummyModel
from djl_neo.model.sample import fitted
from djl_neo.model.skeleton import quietly
from djl_neo.model.tower import forget_positions
from djl_neo.runtimes.embedded.cache import CacheView, KVCache

logger = logging.getLogger(__name__)

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")


class Sequence:
    """Remembers nothing but the tokens, and so computes everything again at each step. Any model can be run so."""

    takes_pieces = False  # of a prompt, and not only single tokens after it

    def __init__(self, model: Any) -> None:
        self.model = model
        self._parameters = inspect.signature(model.forward).parameters
        self._ids: list[Tensor] = []
        self._images: Mapping[str, Any] = {}

    def begin(self, images: Mapping[str, Any]) -> None:
        """Starts afresh. `images` are the processor's arguments for the prompt, which must then come in one piece."""
        self.clear()
        if self._images:
            forget_positions(self.model)
        self._images = images

    def clear(self) -> None:
        self._ids = []

    def extend(self, ids: Tensor, keep: int) -> Tensor:
        """The logits [B, keep, V] after the last `keep` of the further tokens [B, T]."""
        self._ids.append(ids)
        return self._forward(torch.cat(self._ids, 1), keep, use_cache=False).logits[:, -keep:]

    def _forward(self, ids: Tensor, keep: int, **arguments: Any) -> Any:
        if "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = keep
        if self._images and ids.shape[1] >= self._images["input_ids"].shape[1]:  # a pass from the first token
            arguments |= {name: value for name, value in fitted(self._images, ids[0]).items() if name != "input_ids"}
        with quietly():
            return self.model(input_ids=ids, **arguments)


class CachedSequence(Sequence):
    """With whatever cache the model makes for itself."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._argument = next((name for name in _CACHE_ARGUMENTS if name in self._parameters), "past_key_values")
        self._cache: Any = None

    def clear(self) -> None:
        self._cache = None

    def extend(self, ids: Tensor, keep: int) -> Tensor:
        output = self._forward(ids, keep, use_cache=True, **{self._argument: self._cache})
        self._cache = next(output[name] for name in _CACHE_ARGUMENTS if name in output)
        return output.logits[:, -keep:]


class BucketedSequence(CachedSequence):
    takes_pieces = True

    def __init__(self, model: Any, kv: KVCache) -> None:
        super().__init__(model)
        self.kv = kv
        self.clear()

    def clear(self) -> None:
        self.kv.clear()
        self._cache = CacheView(self.kv, self.model.config)

    def extend(self, ids: Tensor, keep: int) -> Tensor:
        try:
            return self._forward(ids, keep, use_cache=True, **{self._argument: self._cache}).logits[:, -keep:]
        finally:  # after a failure too, so that `clear` knows what was written
            self.kv.length += ids.shape[1]


def new_sequence(
    model: Any,
    dummy: DummyModel,
    kv: KVCache,
    like: Tensor,
    rounding: Mapping[int, KVHook],
    attentions: Mapping[int, Any],
) -> Sequence:
    """The quickest kind with which the dummy model gives the logits that it gives without a cache.

    `like` has the cache's type and device. `rounding` and `attentions`, by layer, are for a quantized cache.
    """

    def works(new: Callable[[], Sequence], *pieces: int) -> bool:
        def logits() -> Tensor:
            sequence = new()
            return torch.cat([sequence.extend(ids, ids.shape[1]) for ids in dummy.ids.split(pieces, 1)], 1)

        return dummy.reproduces(logits, "this cache")

    trial = KVCache(capacity=8, bucket_size=8, bucket_internal=True)
    bucketed = dummy.attention == BANDED and works(lambda: BucketedSequence(dummy.model, trial), 3, 3, 1)
    if bucketed and rounding.keys() <= trial.layers.keys():
        for layer, held in trial.layers.items():
            kv.allocate(layer, [like.new_empty(1, states.shape[1], 0, states.shape[3]) for states in held])
        return BucketedSequence(model, kv)
    for layer, hook in rounding.items():
        set_kv_hook(attentions[layer], hook)
    if works(lambda: CachedSequence(dummy.model), 5, 1, 1):
        return CachedSequence(model)
    logger.warning("%s cannot be run with a cache here, so each token takes a whole pass.", type(model).__name__)
    return Sequence(model)
