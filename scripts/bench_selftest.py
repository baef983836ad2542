"""What the self-test makes of a runtime that only rounds differently, and of one that lays weights out wrongly."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers

from djl_neo.evaluate.probes import compute_probes, probe_prompts
from djl_neo.formats.grids import GRIDS, quantize_activations
from djl_neo.model.source import ModelSource
from djl_neo.server.selftest import REQUIRED_SHARE, is_decisive, is_plausible
from djl_neo.settings.methods import METHODS


def linears(layer: Any) -> list[torch.nn.Linear]:
    return [module for module in layer.modules() if isinstance(module, torch.nn.Linear)]


def round_activations(layer: Any) -> None:
    scheme = METHODS["fp8_dynamic"].scheme
    for linear in linears(layer):
        linear.register_forward_pre_hook(lambda _, inputs: quantize_activations(inputs[0], scheme, None))


def round_weights(layer: Any) -> None:
    for linear in linears(layer):
        groups = linear.weight.view(-1, 64)
        groups.copy_(GRIDS["int4"].fake_quantize(groups, groups.abs().amax(1, keepdim=True) / 7))


def swap_gate_and_up(layer: Any) -> None:
    layer.mlp.gate_proj, layer.mlp.up_proj = layer.mlp.up_proj, layer.mlp.gate_proj


def interleave_rope(layer: Any) -> None:
    for linear in (layer.self_attn.q_proj, layer.self_attn.k_proj):
        halves = linear.weight.unflatten(0, (-1, 2, layer.self_attn.head_dim // 2))
        linear.weight.copy_(halves.transpose(1, 2).flatten(0, 2))


def rotate_value_heads(layer: Any) -> None:
    weight = layer.self_attn.v_proj.weight
    weight.copy_(weight.roll(layer.self_attn.head_dim, 0))


def every_layer(change: Callable[[Any], object]) -> Callable[[Any], object]:
    return lambda model: [change(layer) for layer in model.model.layers]


CHANGES: dict[str, Callable[[Any], object]] = {
    "bfloat16": lambda model: model.bfloat16(),
    "FP8 activations, per token": every_layer(round_activations),
    "INT4 weights, nearest, groups of 64": every_layer(round_weights),
    "Gate and up swapped in the middle layer": lambda model: swap_gate_and_up(
        model.model.layers[len(model.model.layers) // 2]
    ),
    "Every down projection's scale doubled": every_layer(lambda layer: layer.mlp.down_proj.weight.mul_(2)),
    "The other RoPE layout": every_layer(interleave_rope),
    "Gate and up swapped in every layer": every_layer(swap_gate_and_up),
    "V heads out of order": every_layer(rotate_value_heads),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="laid out as Llama is")
    source = ModelSource(parser.parse_args().model)
    prompts = probe_prompts(source.tokenizer())
    probes = list(filter(is_decisive, compute_probes(source.folder(), prompts)))
    original = transformers.AutoModelForCausalLM.from_pretrained(source.folder()).float()
    print(f"| Change | Agree, of {len(probes)} | Same first choice | Verdict |\n|---|---|---|---|")
    for name, change in CHANGES.items():
        change(model := copy.deepcopy(original))
        answers = {
            tuple(ids[:end]): token
            for ids in prompts
            for end, token in enumerate(model(torch.tensor([ids])).logits[0].argmax(1).tolist(), 1)
        }
        pairs = [(probe, answers[tuple(probe["prompt_ids"])]) for probe in probes]
        agreed, same = sum(is_plausible(*pair) for pair in pairs), sum(p["top_ids"][0] == token for p, token in pairs)
        verdict = "passes" if agreed >= round(REQUIRED_SHARE * len(probes)) else "fails"
        print(f"| {name} | {agreed} | {same} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
