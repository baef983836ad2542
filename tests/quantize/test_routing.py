"""What each expert is solved from, against the stored weights and the routing that transformers computes."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from djl_neo.host.compute import ComputeDevice
from djl_neo.quantize.layer import LayerQuantizer
from djl_neo.quantize.moe import FEWEST_TOKENS, batch_experts
from djl_neo.quantize.walk import layer_module
from tests.from_ids import build_checkpoints
from tests.tiny_models import RECIPES, make_model, random_sequences

EXPERTS = 5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_local_experts": EXPERTS}
    return make_model(tmp_path_factory.mktemp("mixtral"), "mixtral", "float32", **sizes)


@pytest.fixture(params=["run alone", "run in batches"])
def summaries(model, tmp_path, monkeypatch, request):
    """For some sequences: by expert, the maxima and the mean squares of its down projection's input."""
    found, round_experts = {}, LayerQuantizer.round_experts

    def record(quantizer, batch, inner):
        (summary,) = inner.values()
        stacks = (tensor.view(len(batch), -1) for tensor in (summary.maximum, summary.hessian_diag))
        found.update(zip(batch, zip(*stacks, strict=True), strict=True))
        return round_experts(quantizer, batch, inner)

    def summaries(sequences):
        build_checkpoints(model, [(RECIPES["fp8"], tmp_path)], sequences, random_sequences(0), batch_size=3)
        assert sorted(found) == list(range(EXPERTS))
        return found

    compute = ComputeDevice(torch.device("cpu"), torch.float32, fast_int8=False)
    monkeypatch.setattr("djl_neo.pipeline.quantize.choose_device", lambda: compute)
    monkeypatch.setattr(LayerQuantizer, "round_experts", record)
    if request.param == "run in batches":  # as on a GPU

        def batched(*arguments):
            batch_experts(module := layer_module(*arguments))
            return module

        monkeypatch.setattr("djl_neo.quantize.walk.layer_module", batched)
    return summaries


def inner_activations(model, sequences):
    """For each expert: its down projection's input for every token [T, I], and which tokens it is sent [T]."""
    reference, normed = transformers.AutoModelForCausalLM.from_pretrained(model).requires_grad_(False), []
    reference.model.layers[0].post_attention_layernorm.register_forward_hook(lambda *call: normed.append(call[-1]))
    (router_logits,) = reference(sequences, output_router_logits=True).router_logits
    rows, chosen = normed[0].flatten(0, 1), router_logits.topk(2).indices
    stored = load_file(model / "model.safetensors")
    for number in range(EXPERTS):
        gate, up = (stored[f"model.layers.0.block_sparse_moe.experts.{number}.{name}.weight"] for name in ("w1", "w3"))
        yield F.silu(rows @ gate.T) * (rows @ up.T), (chosen == number).any(1)


def assert_sums_up(summary, rows):
    """Within the rounding of the kept inputs to bfloat16."""
    squares = rows.square().mean(0)
    torch.testing.assert_close(summary[0], rows.abs().amax(0), rtol=0.01, atol=0)
    torch.testing.assert_close(summary[1], squares + squares.median() / 100, rtol=0.01, atol=0)


def test_an_expert_is_summed_up_from_the_tokens_that_it_is_sent(model, summaries):
    sequences = random_sequences(20)
    found = summaries(sequences)
    for number, (inner, sent) in enumerate(inner_activations(model, sequences)):
        assert FEWEST_TOKENS <= sent.sum() < len(sent)
        assert_sums_up(found[number], inner[sent])


def test_an_expert_that_is_sent_too_few_is_also_shown_the_layers_tokens(model, summaries):
    sequences = random_sequences(4, FEWEST_TOKENS // 4)
    found = summaries(sequences)
    for number, (inner, sent) in enumerate(inner_activations(model, sequences)):
        assert_sums_up(found[number], torch.cat([inner[sent], inner]))


def test_maxima_are_of_every_token_even_where_only_some_are_looked_at_again(model, summaries, monkeypatch):
    monkeypatch.setattr("djl_neo.quantize.moe.enough_rows", lambda *_: FEWEST_TOKENS)
    sequences = random_sequences(20)
    found = summaries(sequences)
    for number, (inner, sent) in enumerate(inner_activations(model, sequences)):
        torch.testing.assert_close(found[number][0], inner[sent].abs().amax(0), rtol=0.01, atol=0)
