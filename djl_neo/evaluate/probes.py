"""Probes: a checkpoint's predictions along a few texts of our own, to which a runtime's self-test is held.

A probe is one position of a text:

    prompt_ids           the text so far
    top_ids, top_probs   the checkpoint's likeliest next tokens, in order
    noise                the `kl` and `regret` by which that prediction moves if the layers compute in bfloat16
    original             the original's `top_ids` and `top_probs`, and the checkpoint's `kl` from them

Rounded activations and routed experts amplify a last bit's difference, and by how much depends on the model and the
format. `noise` measures that, so the self-test's limits need no table.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.errors import InputError
from djl_neo.evaluate.distance import LISTED_TOKENS, REFERENCE_TOKENS, Logprobs, Prediction, kl, regret
from djl_neo.evaluate.scores import stored_module
from djl_neo.host.compute import ComputeDevice, choose_device, release_gpu_memory, using_the_hardware
from djl_neo.model.graph import Layer
from djl_neo.model.runner import ModelRunner
from djl_neo.model.sample import Sample, text_sample
from djl_neo.quantize.fake_quant import as_served
from djl_neo.quantize.walk import Step, Stream

Probe = dict[str, Any]

# Probes travel with a deployment, so they never come from the user's text. Nor is this among the built-in calibration
# text, on which a checkpoint loses less than it will in service. It is model-written.
_TEXTS = (
    "The ferry left an hour late, and by the time it reached the island the last bus had gone. Marta asked at the "
    "harbour office whether anyone could drive her to the village. The clerk looked at the clock, then at her "
    "suitcase, and said that his brother sometimes went that way after closing the shop, though he was not a man to be "
    "hurried.",
    "Sea ice forms differently from the ice on a lake. As the water freezes, most of its salt is pushed out into "
    "narrow channels, and the heavy brine sinks toward the ocean floor. This flow helps to drive currents that carry "
    "heat around the planet, which is one reason why researchers measure the thickness of the ice every winter and not "
    "only its area.",
    'def merge_bookings(bookings, gap=0):\n    """Join the bookings of a room that overlap."""\n    merged = []\n'
    "    for start, end in sorted(bookings):\n        if merged and start <= merged[-1][1] + gap:\n"
    "            merged[-1][1] = max(merged[-1][1], end)\n        else:\n            merged.append([start, end])\n",
    "Customer: I ordered two lamps on 14 March, but only one arrived and its shade is cracked. What can you do?\n"
    "Agent: I am sorry about that. The second lamp was sent from another warehouse and should reach you by Friday. For "
    "the damaged one, we can either send a new shade or refund part of the price. Which would you prefer?",
)
_TEXT_TOKENS = 64
_SHORTEST_PROMPT = 8


def probe_prompts(tokenizer: Any) -> list[list[int]]:
    return [tokenizer.encode(text)[:_TEXT_TOKENS] for text in _TEXTS]


def probe_samples(prompts: Sequence[Sequence[int]]) -> list[Sample]:
    """Cut to the shortest prompt."""
    length = min(map(len, prompts), default=0)
    return [text_sample(prompt[:length]) for prompt in prompts if length >= _SHORTEST_PROMPT]


class Probing:
    """The texts on their way through some checkpoints and through their original, a layer at a time."""

    def __init__(
        self, runner: ModelRunner, samples: Sequence[Sample], checkpoints: Sequence[ModelRunner], compute: ComputeDevice
    ) -> None:
        """Each runner has a model's embedding and head, and the first is the original's."""
        self._original, self._has_original = Stream(runner, samples, compute), False
        self._exact = [self._original.fork() if own is runner else Stream(own, samples, compute) for own in checkpoints]
        self._noisy = [stream.fork() for stream in self._exact]

    @property
    def streams(self) -> list[Stream]:
        return [self._original, *self._exact, *self._noisy]

    def advance_original(self, step: Step) -> None:
        if self._original.samples:
            self._original.advance(step.layer, step.module())
            self._has_original = True

    def advance(self, number: int, layer: Layer, module: nn.Module) -> None:
        self._exact[number].advance(layer, module)
        with _rounding_outputs(module):
            self._noisy[number].advance(layer, module)

    def probes(self) -> list[list[Probe]]:
        """Each checkpoint's, after the last layer."""
        texts = [sample.ids.tolist() for sample in self._original.samples]
        prompts = [ids[:end] for ids in texts for end in range(_SHORTEST_PROMPT, len(ids) + 1)]
        originals = _predictions(self._original) if self._has_original else [None] * len(prompts)
        return [
            list(map(_probe, prompts, _predictions(exact), _predictions(noisy, torch.bfloat16), originals))
            for exact, noisy in zip(self._exact, self._noisy, strict=True)
        ]


def compute_probes(
    folder: Path, prompts: Sequence[Sequence[int]], trust_remote_code: bool = False, is_original: bool = False
) -> list[Probe]:
    """The probes of weights that we did not quantize. `is_original` says that the runtime is going to."""
    checkpoint, compute = Checkpoint(folder, trust_remote_code), choose_device()
    if obstacle := checkpoint.model.graph.obstacle:
        raise InputError(obstacle)
    with using_the_hardware():
        runner = checkpoint.model.runner(compute.device)
        probing = Probing(runner, probe_samples(prompts), [runner], compute)
        for layer in checkpoint.model.layers:
            probing.advance(0, layer, as_served(stored_module(checkpoint, layer, compute), checkpoint.config.dtype))
        (probes,) = probing.probes()
    release_gpu_memory()
    if is_original:  # what the runtime's quantizer makes of it is unknown, and so is the noise
        for probe in probes:
            probe["original"] = {name: probe[name] for name in ("top_ids", "top_probs")}
            del probe["noise"]
    return probes


@contextmanager
def _rounding_outputs(layer: nn.Module) -> Iterator[None]:
    """Rounds what the layer and each of its parts return to bfloat16."""

    def rounded(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(rounded, value))
        return value.bfloat16().to(value.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    with ExitStack() as stack:
        for part in layer.modules():
            stack.enter_context(part.register_forward_hook(lambda _, inputs, output: rounded(output)))
        yield


def _predictions(stream: Stream, dtype: torch.dtype = torch.float32) -> list[Prediction]:
    """At each probe's position, from logits that are rounded to `dtype`."""
    predictions = []
    for states in stream.states():
        logits = stream.runner.logits(states[_SHORTEST_PROMPT - 1 :]).to(dtype).float()
        # JSON has no NaN. A checkpoint that overflows fails the quality gate, and must get that far.
        top = logits.nan_to_num(0, 0, -1e4).log_softmax(-1).clamp(min=-50).topk(min(LISTED_TOKENS, logits.shape[1]))
        for ids, values in zip(top.indices.tolist(), top.values.tolist(), strict=True):
            predictions.append(Prediction(ids[0], dict(zip(ids, values, strict=True))))
    return predictions


def _probe(prompt_ids: list[int], exact: Prediction, noisy: Prediction, original: Prediction | None) -> Probe:
    noise = {"kl": _short(kl(exact.logprobs, noisy.logprobs)), "regret": _short(regret(exact.logprobs, noisy.token))}
    probe = {"prompt_ids": prompt_ids, **_likeliest(exact.logprobs), "noise": noise}
    if original:
        probe["original"] = _likeliest(original.logprobs) | {"kl": _short(kl(original.logprobs, exact.logprobs))}
    return probe


def _likeliest(logprobs: Logprobs) -> dict[str, list[Any]]:
    ids = list(logprobs)[:REFERENCE_TOKENS]
    return {"top_ids": ids, "top_probs": [_short(math.exp(logprobs[token])) for token in ids]}


def _short(value: float) -> float:
    return float(f"{value:.5g}")
