"""A report warns against loading its checkpoint with transformers exactly where that library gets it wrong."""

from dataclasses import replace

import pytest
import torch

from tests.architectures import ARCHITECTURES, auto_class, save_architecture
from tests.from_ids import build_checkpoints
from tests.tiny_models import EVERY_RECIPE, random_sequences

IDS = random_sequences(2, 32, seed=1)
RECIPES = EVERY_RECIPE | {
    "first layer left out": replace(EVERY_RECIPE["awq_w4a16"], overrides=(("layers.0", None),)),
    "wider attention": replace(EVERY_RECIPE["awq_w4a16"], overrides=(("self_attn", EVERY_RECIPE["int8"].scheme),)),
}
SAME_TENSORS_AS_ANOTHER = ("smoothquant_fp8", "smoothquant_int8", "gptq")
CASES = {
    "qwen3-moe": [name for name in RECIPES if not name.startswith(SAME_TENSORS_AS_ANOTHER)],
    "mixtral": ["gptq", "nvfp4a16"],
    "llama-4": ["int8", "nvfp4a16", "first layer left out"],
    "stacked-on-disk": ["fp8"],
    "conv1d": ["fp8"],
    "no-attention": ["fp8", "gptq"],
}


@pytest.mark.oracle
@pytest.mark.transformers5
@pytest.mark.parametrize("name", CASES)
def test_the_note_stands_where_transformers_is_wrong_and_nowhere_else(name, tmp_path):
    @torch.no_grad()
    def load(folder):
        model = auto_class(ARCHITECTURES[name][1]).from_pretrained(folder)
        return model(input_ids=IDS, use_cache=False).logits.float().log_softmax(-1)

    original = load(source := save_architecture(tmp_path / "source", name))
    targets = [(replace(RECIPES[method], rounding="nearest"), tmp_path / method) for method in CASES[name]]
    for _, folder in targets:
        folder.mkdir()
    noted, wrong = [], []
    for (_, folder), result in zip(targets, build_checkpoints(source, targets, random_sequences(4), IDS), strict=True):
        noted += [folder.name] * any("Do not load" in note for note in result.get("notes", ()))
        try:
            kl = float((original.exp() * (original - load(folder))).sum(-1).mean())
        except (AttributeError, KeyError, RuntimeError):
            kl = torch.inf
        wrong += [folder.name] * (not kl < 2 * result["quality"]["kl"] + 0.005)
    assert noted == wrong
