"""Every architecture from `check` to an answer, held to what transformers computes from the same folders."""

import json
import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest
import torch

from djl_neo import cli
from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.host.compute import ComputeDevice
from djl_neo.host.offload import DiskOffload
from djl_neo.model.lazy import LazyModel
from djl_neo.quantize.gradients import backward_pass
from djl_neo.quantize.second_stream import LayerRefitter
from djl_neo.runtimes.embedded.engine import Engine
from djl_neo.runtimes.embedded.model import load_model
from djl_neo.runtimes.requests.job import Job
from djl_neo.runtimes.serving import ServingOptions
from tests.architectures import ARCHITECTURES, CURRENT, auto_class, save_architecture
from tests.from_ids import build_checkpoints, replay, samples
from tests.standins import unrounded
from tests.tiny_models import RECIPES, random_sequences, thorough, without_bfloat16

METHODS = {"fp8": RECIPES["fp8"], "smoothquant": RECIPES["smoothquant_int8"], "awq": RECIPES["awq_w4a16"]}
ON_THE_FLOOR = ("gemma-3-text", "olmo-2", "granite", "qwen3-moe")
STORED_APART = ("gpt-oss", "llama-4", "stacked-on-disk")  # experts that their source keeps stacked
# Once these are quantized, transformers looks for the stacks in vain, and a Conv1D is no linear to it.
UNREADABLE = ("gpt-oss", "stacked-on-disk", "conv1d")
HELD_OUT = random_sequences(4, 48, seed=1)  # longer than the sliding windows


@dataclass
class Subject:
    name: str
    folder: Path
    logits: torch.Tensor  # transformers', on the held-out sequences
    parameters: int


def load(name, folder):
    model, report = auto_class(ARCHITECTURES[name][1]).from_pretrained(
        folder, torch_dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.requires_grad_(False)


def logits_of(model):
    return model(input_ids=HELD_OUT, use_cache=False).logits


def kl(original, other):
    original, other = original.log_softmax(-1), other.cpu().log_softmax(-1)
    return float((original.exp() * (original - other)).sum(-1).mean())


def assert_same_logits(found, expected):
    torch.testing.assert_close(found.cpu().log_softmax(-1), expected.log_softmax(-1), atol=5e-4, rtol=0)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name in ON_THE_FLOOR else pytest.mark.transformers5) for name in ARCHITECTURES
    ],
)
def subject(request, tmp_path_factory):
    folder = save_architecture(tmp_path_factory.mktemp("source"), request.param)
    model = load(request.param, folder)
    return Subject(request.param, folder, logits_of(model), model.num_parameters())


@pytest.fixture(scope="module")
def built(subject, tmp_path_factory):
    """By method: the checkpoint, and the KL that its build reported. The unusual architectures get one method less."""
    methods = list(METHODS) if subject.name in CURRENT else ["fp8", "awq"]
    targets = [(METHODS[method], tmp_path_factory.mktemp(method)) for method in methods]
    with pytest.MonkeyPatch.context() as monkeypatch:
        if any(layer.experts for layer in Checkpoint(subject.folder).config.shape.layers):
            without_bfloat16(monkeypatch)  # one token that its noise sends to another expert can triple a KL
        results = build_checkpoints(subject.folder, targets, random_sequences(16), HELD_OUT)
    return {
        method: (folder, result["quality"]["kl"])
        for method, (_, folder), result in zip(methods, targets, results, strict=True)
    }


def test_check_passes_and_counts_what_transformers_counts(subject, capsys):
    capsys.readouterr()
    assert cli.main(["check", str(subject.folder), "-o", "quantize=awq", "-o", "runtime=embedded", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["method"] == "awq_w4a16"
    assert plan["estimates"]["parameters"] == pytest.approx(subject.parameters, rel=1e-3)


def test_a_layer_at_a_time_is_the_whole_model(subject, monkeypatch):
    compute = ComputeDevice(torch.device("cpu"), torch.float32, fast_int8=False)
    monkeypatch.setattr("djl_neo.evaluate.scores.choose_device", lambda: compute)
    assert_same_logits(replay(subject.folder, HELD_OUT), subject.logits.flatten(0, 1))


def test_decoding_with_a_cache_is_the_whole_model(subject, monkeypatch, caplog):
    monkeypatch.setattr("djl_neo.runtimes.embedded.engine.PREFILL_TOKENS", 16)
    engine, ids = (
        Engine(subject.folder, ServingOptions(dtype="fp32", max_seq_len=48, bucket_size=8)),
        HELD_OUT[0].tolist(),
    )
    with torch.inference_mode():
        engine.prefill(HELD_OUT[1].tolist(), None)  # an earlier request must leave no trace
        steps = [engine.prefill(ids[:21], None)[0], *map(engine.decode, ids[21:28])]
    assert_same_logits(torch.stack(steps), subject.logits[0, 20:28])
    assert "whole pass" not in caplog.text


def test_smoothing_alone_leaves_the_logits_unchanged(subject, tmp_path, monkeypatch):
    unrounded.install(monkeypatch)
    by_size = replace(METHODS["smoothquant"], dtype="float32", rounding="nearest", smoothing=0.8)
    with_signs = replace(METHODS["awq"], dtype="float32", rounding="nearest")
    targets = [(by_size, tmp_path / "sizes"), (with_signs, tmp_path / "signs")]
    for _, folder in targets:
        folder.mkdir()
    build_checkpoints(subject.folder, targets, random_sequences(2), random_sequences(0))
    for _, folder in targets:
        unrounded.drop_quantization_config(folder)
        if subject.name in STORED_APART:
            assert_same_logits(load_model(folder).logits(HELD_OUT), subject.logits)
        else:
            assert_same_logits(logits_of(load(subject.name, folder)), subject.logits)
        before, after = Checkpoint(subject.folder).weights, Checkpoint(folder).weights
        assert any(not torch.equal(before.read(name).float(), after.read(name)) for name in before if name in after)


def test_each_method_answers_with_the_loss_that_was_reported(subject, built):
    for method, (folder, reported) in built.items():
        engine = Engine(folder, ServingOptions(max_seq_len=48))
        tokens = list(engine.generate(Job(HELD_OUT[0, :8].tolist(), 3, alternatives=0)))
        assert len(tokens) == 3 and all(math.isfinite(token.score.logprob) for token in tokens)
        assert 0 < reported < (0.3 if method == "awq" else 0.1), method
        served = kl(subject.logits, load_model(folder, torch.float32).logits(HELD_OUT))
        # Rounded activations turn a last bit's difference into one token more or less that goes to another expert.
        one_token = 1e-3 if any(layer.experts for layer in engine.model.config.shape.layers) else 1e-7
        assert served == pytest.approx(reported, rel=0.25, abs=one_token), method


def test_the_backward_pass_gives_the_gradients_of_the_whole_model(subject, monkeypatch):
    """But for what layers hand each other beside the hidden state, of which the last layer has nothing to hand on."""
    compute, ids = ComputeDevice(torch.device("cpu"), torch.float32, fast_int8=False), HELD_OUT[:1]
    monkeypatch.setattr(
        "djl_neo.quantize.gradients._signs", lambda shape, _: (-1) ** torch.arange(shape[1]).expand(shape)
    )
    model, expected = load(subject.name, subject.folder).requires_grad_(), {}

    def watch(name, module, inputs, output):
        output.register_hook(lambda gradient: expected.__setitem__(name, gradient.clone()))

    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear:  # a router may be one too, with other outputs
            module.register_forward_hook(partial(watch, name))
    logits = model(input_ids=ids, use_cache=False).logits
    pull = logits.detach().softmax(-1).sqrt() * (-1) ** torch.arange(logits.shape[2])
    logits.backward(pull - logits.detach().softmax(-1) * pull.sum(-1, keepdim=True))

    lazy, swept = LazyModel(subject.folder), {}
    with torch.no_grad(), DiskOffload(None, compute.device) as offload:
        talks = lazy.runner(compute.device).start({"input_ids": ids}, torch.float32).carries_state
        for step, gradients in backward_pass(lazy, samples(ids), compute, offload):
            for products in gradients:
                if not talks or step.layer is lazy.layers[-1]:
                    swept |= {step.layer.template.path + name: calls[0][1] for name, calls in products.items()}
    assert swept
    for name in (name for name in swept if name in expected and "experts." not in name):
        assert (swept[name].flatten() - expected[name].flatten()).norm() <= 2e-3 * expected[name].norm() + 1e-6, name


def test_thorough_rounding_works_whatever_the_architecture(subject, built, tmp_path, monkeypatch):
    """Random weights have little for it to find. Its second stream, which is run in parts, must be the model's."""
    finish = LayerRefitter.finish

    def compared(refitter, experts):
        stream, step = refitter._stream, refitter._step
        whole = stream.fork()
        finish(refitter, experts)
        assert step.graph.branches
        if not step.is_last:
            whole.advance(step.layer, refitter._module(whole=True))
            found, expected = (torch.cat(each.states()).float() for each in (stream, whole))
            assert (found - expected).norm() < 0.01 * expected.norm()

    monkeypatch.setattr(LayerRefitter, "finish", compared)
    (result,) = build_checkpoints(
        subject.folder, [(thorough(METHODS["awq"]), tmp_path)], random_sequences(16), HELD_OUT
    )
    assert 0 < result["quality"]["kl"] < 1.2 * built["awq"][1]
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(path.name for path in built["awq"][0].iterdir())


@pytest.mark.oracle
def test_transformers_finds_the_reported_loss(subject, built):
    experts = Checkpoint(subject.folder).config.experts
    for method, (folder, reported) in built.items():
        if experts and method == "smoothquant":  # it cannot load INT8 experts
            continue
        # Mamba's code initializes a weight that a packed linear does not have.
        if subject.name in UNREADABLE or (subject.name, method) == ("no-attention", "awq"):
            with pytest.raises((AssertionError, AttributeError, RuntimeError)):  # as the manual says
                assert kl(subject.logits, logits_of(load(subject.name, folder))) < 2 * reported
            continue
        model = load(subject.name, folder)
        found = kl(subject.logits, logits_of(model))
        if experts and method == "fp8":  # it leaves their inputs unrounded, so only the weights can be compared
            for module in model.modules():
                module.quantization_enabled = False
            assert_same_logits(
                load_model(folder, torch.float32, quantize_activations=False).logits(HELD_OUT), logits_of(model)
            )
        else:
            assert found == pytest.approx(reported, rel=0.2, abs=1e-7), method  # float32's own noise
