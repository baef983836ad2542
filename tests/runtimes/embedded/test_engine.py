"""Generation with the bucketed cache, against transformers' `generate`."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from djl_neo.errors import InputError, NeoError
from djl_neo.runtimes.embedded import engine as engine_module
from djl_neo.runtimes.embedded.engine import Engine
from djl_neo.runtimes.embedded.generate import generate_text
from djl_neo.runtimes.requests.job import Job, Sampling
from djl_neo.runtimes.serving import ServingOptions
from tests.tiny_models import FAMILIES, make_model, random_sequences

BUCKETS = [
    {"bucket_size": 8},
    {"bucket_size": 8, "bucket_internal": False},
    {"bucket_size": 0},
    {"bucket_size": -1, "bucket_internal": False},
]
LONG_ROPE = {
    "original_max_position_embeddings": 20,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [4.0] * 32},
}
MODELS = {family: (family, {}) for family in FAMILIES} | {
    "one KV head": ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "no grouping": ("llama", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}),
    "sliding": ("mistral", {"sliding_window": 6}),
    "sliding, capped": ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 1.0, "tie_word_embeddings": False}),
    "long rope": ("phi3", LONG_ROPE),
}


def greedy(engine, prompt, count):
    return [token.id for token in engine.generate(Job(prompt, count))]


def reference_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").float()


def reference(model, prompt, count, **settings):
    # Without transformers' cache, which in 4.51 loses a token at the edge of Gemma 2's window.
    output = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=-1,
        use_cache=False,
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).log_softmax(-1)


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_equal_transformers_whatever_the_buckets(name, tmp_path, monkeypatch):
    monkeypatch.setattr(engine_module, "PREFILL_TOKENS", 16)
    family, config = MODELS[name]
    folder = make_model(tmp_path, family, "float32", **config)
    model = reference_model(folder)
    # Longest first, so that later requests find used slots. The first ends in a last bucket that is not whole.
    requests = [
        (random_sequences(1, length, length)[0].tolist(), count) for length, count in ((35, 10), (8, 18), (1, 9))
    ]
    expected = [reference(model, prompt, count) for prompt, count in requests]
    for buckets in BUCKETS:
        engine = Engine(folder, ServingOptions(max_seq_len=45, **buckets))
        for (prompt, count), (ids, logprobs) in zip(requests, expected, strict=True):
            tokens = list(engine.generate(Job(prompt, count, alternatives=0)))
            assert [token.id for token in tokens] == ids, buckets
            assert [token.score.logprob for token in tokens] == pytest.approx(logprobs.amax(1).tolist(), abs=2e-4)


def test_a_real_model_equals_transformers_with_its_cache(smollm):
    engine = Engine(smollm, ServingOptions(dtype="fp32", max_seq_len=32, bucket_size=8))
    prompt = engine.tokenizer.encode("The three largest cities of Europe are")
    expected = reference_model(smollm).generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    assert prompt + greedy(engine, prompt, 12) == expected[0].tolist()


@pytest.mark.parametrize(
    ("buckets", "spans", "slots"),
    [
        (BUCKETS[0], [8, 8, *[16] * 8, 20, 20], [20] * 12),
        (BUCKETS[1], [8, 8, *[16] * 8, 20, 20], [8, 8, *[16] * 8, 20, 20]),
        (BUCKETS[2], [20] * 12, [20] * 12),
        (BUCKETS[3], [20] * 12, [20] * 12),
    ],
)
@pytest.mark.transformers5
def test_steps_attend_over_whole_buckets(float_model, monkeypatch, buckets, spans, slots):
    engine, seen = Engine(float_model, ServingOptions(max_seq_len=20, **buckets)), []
    greedy(engine, [5] * 17, 2)
    attention = torch.nn.functional.scaled_dot_product_attention

    def record(query, key, *arguments, **keywords):
        seen.append((key.shape[2], engine.sequence.kv.layers[0][0].shape[2]))
        return attention(query, key, *arguments, **keywords)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
    greedy(engine, [5] * 6, 13)
    assert seen[-24::2] == list(zip(spans, slots, strict=True))  # after the prompt, the first of two layers


def test_the_cache_takes_the_memory_that_the_log_states(float_model, caplog):
    with caplog.at_level("INFO"):
        cache = Engine(float_model, ServingOptions(max_seq_len=1024)).sequence.kv
    assert sum(tensor.nbytes for held in cache.layers.values() for tensor in held) == 2 * 2**20
    assert "1024 tokens in 2.0 MiB" in caplog.text


def test_repetition_penalty_equals_transformers(float_model):
    engine, prompt = Engine(float_model, ServingOptions()), random_sequences(1, 200)[0].tolist()
    ids = [token.id for token in engine.generate(Job(prompt, 12, Sampling(repetition_penalty=1.5)))]
    assert ids == reference(reference_model(float_model), prompt, 12, repetition_penalty=1.5)[0]
    assert ids != greedy(engine, prompt, 12)


def test_prompt_scores_equal_transformers_across_pieces(float_model, monkeypatch):
    monkeypatch.setattr(engine_module, "PREFILL_TOKENS", 4)
    ids = random_sequences(1, 9)
    job = Job(ids[0].tolist(), 2, alternatives=2, score_prompt=True)
    first, second = Engine(float_model, ServingOptions()).generate(job)
    logprobs = reference_model(float_model)(ids).logits[0, :-1].log_softmax(-1)
    expected = logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()
    assert [score.logprob for score in first.prompt_scores] == pytest.approx(expected, abs=1e-4)
    assert [[other.id for other in score.alternatives] for score in first.prompt_scores] == logprobs.topk(2)[1].tolist()
    assert not second.prompt_scores


def test_an_overflow_fails_its_own_request_only(tiny_model):
    tensors = load_file(tiny_model / "model.safetensors")
    tensors["model.embed_tokens.weight"][7] = torch.inf
    save_file(tensors, tiny_model / "model.safetensors")
    engine = Engine(tiny_model, ServingOptions())
    expected = greedy(engine, [5], 4)
    with pytest.raises(NeoError, match="not finite"):
        greedy(engine, [5] * 9 + [7], 1)
    assert greedy(engine, [5], 4) == expected


def test_every_listed_eos_stops_generation(tiny_model):
    free = generate_text(tiny_model, "Hello", 8, ServingOptions())["token_ids"]
    assert len(free) == 8
    for position in (1, 4):
        (tiny_model / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, free[position], 319]}))
        stopped = generate_text(tiny_model, "Hello", 8, ServingOptions())["token_ids"]
        assert stopped == free[: free.index(free[position]) + 1]


@pytest.mark.parametrize(
    ("prompt", "count", "message"),
    [
        ("Hello", 0, "--max-new-tokens"),
        ("a" * 99, 1, "max_input_len"),
        ("a", 99, "max_seq_len"),
        ("\udcff", 1, "UTF-8"),
    ],
)
def test_generate_explains_what_it_cannot_do(float_model, prompt, count, message):
    with pytest.raises(InputError, match=message):
        generate_text(float_model, prompt, count, ServingOptions(max_seq_len=32))


@pytest.mark.parametrize("content", [{"top_p": 0}, {"temperature": "warm"}, {"eos_token_id": ["</s>"]}])
def test_unusable_generation_defaults_are_named(tiny_model, content):
    (tiny_model / "generation_config.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"generation_config.json gives {next(iter(content))} as"):
        Engine(tiny_model, ServingOptions())


def test_the_config_stands_in_for_a_missing_generation_config(tmp_path):
    (make_model(tmp_path, eos_token_id=[7, 9]) / "generation_config.json").unlink()
    assert Engine(tmp_path, ServingOptions()).eos_ids == {2, 7, 9}


def test_weights_that_contradict_the_config_are_named(tiny_model):
    config = tiny_model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 512}))
    with pytest.raises(InputError, match=r"gate_proj.weight .* \[768, 256\].* \[512, 256\]"):
        Engine(tiny_model, ServingOptions())
