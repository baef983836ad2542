"""Every vision-language model on a request with images, held to what transformers computes from the same folder."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import transformers

from djl_neo.errors import InputError
from djl_neo.host.compute import ComputeDevice
from djl_neo.model.features import with_image_features
from djl_neo.model.image import Image
from djl_neo.model.lazy import LazyModel
from djl_neo.model.processor import Processor
from djl_neo.model.sample import ImageInputs, Sample, text_sample
from djl_neo.quantize.walk import Stream, walk
from djl_neo.runtimes.embedded.engine import Engine
from djl_neo.runtimes.requests.job import Job
from djl_neo.runtimes.serving import ServingOptions
from tests.standins.cuda import GPU, pretend_cuda
from tests.vision_models import END, IMAGE, START, VISION_MODELS, picture, save_vision_model

COMPUTE = ComputeDevice(torch.device("cpu"), torch.float32, fast_int8=False)
TEXT = list(range(40, 70))  # longer than the sliding windows


@dataclass
class Subject:
    folder: Path
    sample: Sample
    model: torch.nn.Module

    def expected(self, ids):
        """Log-probabilities [T, V] for the sample's tokens and any that follow them."""
        inputs, more = dict(self.sample.images.process()), len(ids) - len(self.sample)
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, more))
        inputs["pixel_values"] = inputs["pixel_values"].float()
        return self.model(**inputs | {"input_ids": torch.tensor([ids])}, use_cache=False).logits[0].log_softmax(-1)


def made_up_sample(name):
    """For the processors that need torchvision: two images of noise, laid out as they would."""
    draw = torch.Generator().manual_seed(0)
    if name == "llama-4":
        sizes, inputs = (4, 4), {"pixel_values": torch.randn(2, 3, 56, 56, generator=draw)}
    elif name == "mistral-small-3.2":
        pixels, shapes = torch.randn(2, 3, 56, 56, generator=draw), torch.tensor([[56, 56], [28, 56]])
        sizes, inputs = (4, 2), {"pixel_values": pixels, "image_sizes": shapes}
    else:
        patch, grids = 14 if name == "qwen2.5-vl" else 16, torch.tensor([[1, 4, 6], [1, 8, 4]])
        sizes, inputs = (6, 8), {"pixel_values": torch.randn(56, 6 * patch**2, generator=draw), "image_grid_thw": grids}
    ids = torch.tensor([[1, START, *[IMAGE] * sizes[0], END, *TEXT, START, *[IMAGE] * sizes[1], END, *TEXT]])
    inputs |= {"input_ids": ids} | ({"mm_token_type_ids": (ids == IMAGE).long()} if "qwen" in name else {})
    return Sample(inputs, images=ImageInputs(2, (IMAGE,), lambda: inputs))


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name == "smolvlm" else pytest.mark.transformers5) for name in VISION_MODELS],
)
def subject(request, tmp_path_factory):
    folder = save_vision_model(tmp_path_factory.mktemp("vision"), request.param)
    if any(folder.glob("*processor_config.json")):
        mark, images = VISION_MODELS[request.param][1], [Image.of_bytes(picture(seed, (84, 56))) for seed in (0, 1)]
        sample = Processor(folder).sample(f"<s>{mark} and the words that stand between them {mark} Which?", images)
    else:
        sample = made_up_sample(request.param)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, torch_dtype=torch.float32, attn_implementation="eager"
    )
    return Subject(folder, sample, model.requires_grad_(False))


@torch.no_grad()
def through_the_layers(model, samples, compute=COMPUTE):
    stream = Stream(model.runner(compute.device), samples, compute, padded=True)
    for step in walk(model, compute):
        stream.advance(step.layer, step.module())
    return [stream.runner.logits(states).log_softmax(-1) for states in stream.states()]


def test_a_layer_at_a_time_without_the_tower_is_the_whole_model(subject):
    """The samples are pickled, as for another rank, and text goes beside them, which their positions must not move."""
    model = LazyModel(subject.folder)
    with torch.no_grad():
        samples = with_image_features(model, [subject.sample, text_sample(TEXT)], COMPUTE)
    found, text = through_the_layers(model, pickle.loads(pickle.dumps(samples)))
    torch.testing.assert_close(text, subject.model(torch.tensor([TEXT])).logits[0].log_softmax(-1), atol=5e-4, rtol=0)
    torch.testing.assert_close(found, subject.expected(subject.sample.ids.tolist()), atol=5e-4, rtol=0)


def test_the_embedded_runtime_decodes_as_the_whole_model_and_then_forgets_the_image(subject):
    engine = Engine(subject.folder, ServingOptions(dtype="fp32", max_seq_len=256, bucket_size=8))
    before = list(engine.generate(Job(TEXT, 3, alternatives=0)))
    prompt = subject.sample.ids.tolist()
    tokens = list(engine.generate(Job(prompt, 4, alternatives=5, images=subject.sample.images.process)))
    expected = subject.expected(prompt + [token.id for token in tokens])[len(prompt) - 1 : -1]
    assert [token.id for token in tokens] == expected.argmax(-1).tolist()
    found = torch.tensor([list(token.score.logprobs.values()) for token in tokens])
    torch.testing.assert_close(found, expected.topk(5).values, atol=5e-4, rtol=0)
    assert list(engine.generate(Job(TEXT, 3, alternatives=0))) == before


def test_a_cpu_runs_the_tower_in_float32_beside_a_decoder_in_float16(subject):
    engine, prompt = Engine(subject.folder, ServingOptions(dtype="fp16", max_seq_len=256)), subject.sample.ids.tolist()
    (token,) = engine.generate(Job(prompt, 1, alternatives=5, images=subject.sample.images.process))
    found = torch.tensor(list(token.score.logprobs.values()))
    torch.testing.assert_close(found, subject.expected(prompt)[-1].topk(5).values, atol=0.05, rtol=0)
    tower = map(engine.model.native.get_submodule, engine.model.graph.tower)
    assert {each.dtype for module in tower for each in module.parameters()} == {torch.float32}


@pytest.mark.parametrize("subject", ["gemma-3", "qwen3-vl"], indirect=True)
@pytest.mark.transformers5
def test_features_and_masks_reach_a_gpu(subject):
    model, compute = LazyModel(subject.folder), replace(COMPUTE, device=GPU)
    with pretend_cuda(), torch.no_grad():
        (found,) = through_the_layers(model, with_image_features(model, [subject.sample], compute), compute)
        found = found.cpu()
    torch.testing.assert_close(found, subject.expected(subject.sample.ids.tolist()), atol=5e-4, rtol=0)


@pytest.mark.transformers5
def test_a_model_that_does_more_between_layers_than_add_is_refused(tmp_path, monkeypatch):
    def replacing(_, hidden, places, features):
        return hidden.masked_scatter(places[..., None], features)

    monkeypatch.setattr(transformers.Qwen3VLTextModel, "_deepstack_process", replacing)
    model = LazyModel(save_vision_model(tmp_path, "qwen3-vl"))
    with torch.no_grad(), pytest.raises(InputError, match="changes an image's tokens between layers"):
        through_the_layers(model, with_image_features(model, [made_up_sample("qwen3-vl")], COMPUTE))


@pytest.mark.transformers5  # 4.51 has no get_image_features for it, so the states are kept
def test_a_sample_keeps_neither_pixels_nor_the_towers_own_states(tmp_path):
    folder = save_vision_model(tmp_path)
    sample = Processor(folder).sample("<image>", [Image.of_bytes(picture())])
    with torch.no_grad():
        (sample,) = with_image_features(LazyModel(folder), [sample], COMPUTE)
    features, states = 4 * 256 * 4, 16 * 64 * 4  # in bytes: of 4 tokens, and of the 16 patches behind them
    assert features < len(pickle.dumps(sample)) < features + states
