"""Real vLLM serves our checkpoints. `scripts/setup_vllm_env.sh` makes the environment.

With DJL_NEO_TEST_WHOLE_MATRIX=1, every architecture of ours gets every method, and every other that both vLLM and
transformers have is decoded in INT8, with the head and the embedding quantized where the planner allows it.
"""

import os
from functools import cache
from itertools import cycle

import pytest

from djl_neo.errors import InputError
from djl_neo.server.selftest import judge
from tests.architectures import CURRENT, save_architecture
from tests.runtimes.real_vllm.agreement import (
    NO_FINDINGS,
    PROMPTS,
    TOLERATED_NOISES,
    assert_passes_with_room,
    assert_vllm_agrees,
    build,
    compare,
)
from tests.runtimes.real_vllm.every_loader import model_types
from tests.runtimes.real_vllm.models import REFUSED_UNCHANGED, save_for_vllm
from tests.runtimes.real_vllm.process import VllmFailure, in_vllm
from tests.runtimes.real_vllm.small_models import save_small
from tests.tiny_models import edit_weights

pytestmark = pytest.mark.vllm

METHODS = {
    "fp8": {"quantize": "fp8"},
    "fp8_dynamic": {"quantize": "fp8", "fp8_scheme": "FP8_DYNAMIC"},
    "smoothquant_fp8": {"quantize": "smoothquant", "dtype": "fp8"},
    "smoothquant_int8": {"quantize": "smoothquant"},
    "smoothquant_int8_static": {"quantize": "smoothquant", "smoothquant_per_token": "false"},
    "awq_w4a16": {"quantize": "awq"},
}
COMPENSATED = ("smoothquant_int8", "awq_w4a16")
MAIN_METHODS = ("fp8", "smoothquant_int8", "awq_w4a16")
WHOLE_MATRIX = os.environ.get("DJL_NEO_TEST_WHOLE_MATRIX") == "1"
MODELS = (*CURRENT, "stacked-on-disk")
WITH_EXPERTS = ("llama-4", "qwen3-moe", "qwen3-next", "mixtral", "gpt-oss", "deepseek-v3", "glm-4.5", "stacked-on-disk")
WITH_FUSED_NAMES = ("qwen3.5", "phi-4", "phi-4-mini")
# What a model takes beside the method. vLLM has no FP8 for gpt-oss's experts, and the plan says so.
NEEDED = {("gpt-oss", "fp8"): {"exclude_modules": "experts"}}


def matrix():
    turns = cycle(MAIN_METHODS)
    for name in MODELS:
        every = WHOLE_MATRIX or name in WITH_EXPERTS + WITH_FUSED_NAMES
        yield from ((name, method) for method in (MAIN_METHODS if every else [next(turns)]))


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return cache(lambda name: save_for_vllm(tmp_path_factory.mktemp("source"), name))


@pytest.mark.parametrize(("name", "method"), list(matrix()))
def test_vllm_loads_every_tensor_and_agrees(source, tmp_path, name, method):
    assert_vllm_agrees(build(source(name), tmp_path, METHODS[method] | NEEDED.get((name, method), {})))


@pytest.mark.parametrize("model_type", model_types() if WHOLE_MATRIX else ["falcon_h1", "gpt_neox"])
def test_an_architecture_that_the_cpu_build_runs_rightly_decodes_rightly_when_quantized(tmp_path, model_type):
    try:
        model = save_small(tmp_path / "model", model_type)
    except Exception as error:
        pytest.skip(f"no small model: {error!r}")
    for tables in ({"head_format": "int4", "embedding_format": "int8"}, {"head_format": "int4"}, {}):
        try:
            built = build(model, tmp_path, {"quantize": "int8"} | tables)  # whose kernel alone takes any width
            break
        except InputError as error:
            if not tables:
                pytest.skip(f"refused: {error}")
    try:
        found = compare(built.deployment, built.checkpoint)
    except VllmFailure as failure:
        found = failure
    if isinstance(found, VllmFailure) or not found.agrees:
        try:
            original = compare(model, model)
        except VllmFailure as failure:
            pytest.skip(f"vLLM does not run the original: {str(failure).splitlines()[-1]}")
        if not original.agrees:
            pytest.skip(f"vLLM and transformers disagree about the original: {original}")
        pytest.fail(str(found))


@pytest.mark.parametrize(
    ("name", "excluded"),
    [
        ("mixtral", "layers.0.*.experts"),
        ("llama-4", "layers.0.*.experts,layers.1.*.shared_expert,layers.1.*.q_proj"),
        ("gpt-oss", "layers.0.*.experts,layers.1.*.q_proj"),
        ("stacked-on-disk", "layers.0"),
        ("deepseek-v3", "q_a_proj,shared_experts"),
        ("qwen3.5", "in_proj_z,layers.1.*.up_proj"),
        ("qwen2.5-vl", "layers.0"),
        ("mistral-small-3.2", "layers.0"),
        ("olmo-2", "layers.0"),
    ],
)
def test_vllm_leaves_the_same_linears_unquantized(source, tmp_path, name, excluded):
    assert_vllm_agrees(build(source(name), tmp_path, METHODS["awq_w4a16"] | {"exclude_modules": excluded}))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("phi-4", METHODS["smoothquant_int8_static"] | {"smoothquant_per_channel": "false"}),
        ("qwen3-moe", METHODS["fp8_dynamic"]),
    ],
    ids=["one-scale-for-a-fused-linear", "fp8-experts-by-channel"],
)
def test_other_granularities_agree(source, tmp_path, name, options):
    assert_vllm_agrees(build(source(name), tmp_path, options))


@pytest.mark.parametrize(
    "name", [name for name in MODELS if name != "deepseek-v3"] if WHOLE_MATRIX else ["qwen3", "gpt-oss", "olmo-2"]
)
def test_the_scales_of_the_kv_cache_are_loaded(source, tmp_path, name):
    options = METHODS["fp8"] | NEEDED.get((name, "fp8"), {}) | {"kv_cache_quant_algo": "fp8"}
    assert in_vllm("audit", build(source(name), tmp_path, options).deployment) == NO_FINDINGS


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {"quantize": "gptq"}),
        ("qwen3", {"quantize": "int8"}),
        ("qwen3", {"quantize": "awq", "awq_zero_point": "true"}),
        ("qwen3", {"quantize": "awq", "module_formats": "*.down_proj:int8, layers.0.self_attn:none"}),
        ("mixtral", {"quantize": "int8", "module_formats": "layers.1.*.experts:int4"}),
        ("qwen3", {"quantize": "awq", "bits_per_weight": "5.5", "rounding": "thorough"}),
    ],
    ids=["gptq", "int8", "zero-points", "mixed", "mixed-experts", "thorough-budget"],
)
def test_the_further_formats_that_a_cpu_can_run_agree(source, tmp_path, name, options):
    assert_vllm_agrees(build(source(name), tmp_path, options))


@pytest.mark.parametrize(
    ("name", "head", "embedding"),
    [
        ("qwen3", "int4", "int8"),
        ("qwen3", "int8", "int4"),
        ("gemma-3", "int4", "int4"),
        ("qwen2.5-vl", "int8", "int4"),
        ("qwen3-vl", "int4", "int4"),
        ("mistral-small-3.2", "none", "int4"),
        ("qwen3.5", "int4", "none"),
    ],
)
def test_a_quantized_head_and_embedding_agree(source, tmp_path, name, head, embedding):
    options = {"quantize": "gptq", "head_format": head, "embedding_format": embedding}
    options |= {"target_runtime_version": "0.33"}  # the first known to take Qwen3.5's, though the CPU build is older
    assert_vllm_agrees(build(source(name), tmp_path, options))


def test_a_tied_model_answers_with_a_quantized_head_and_embedding(smollm, tmp_path):
    options = {"quantize": "int8", "head_format": "int4", "embedding_format": "int8"}
    found, text = in_vllm("self_test", build(smollm, tmp_path, options).deployment, "What is the capital of France?")
    assert "Paris" in text
    assert_passes_with_room(found)


@pytest.mark.parametrize(
    ("options", "capability", "attention", "mlp"),
    [
        ({"quantize": "nvfp4"}, (10, 0), "W4A4Fp4", None),
        ({"quantize": "nvfp4a16"}, (8, 0), "W4A4Fp4 use_a16", None),
        ({"quantize": "mxfp8"}, (10, 0), "W8A8Mxfp8", None),
        ({"quantize": "mxfp4"}, (8, 0), "W4A4Mxfp4", None),
        ({"quantize": "awq", "dtype": "fp8"}, (9, 0), "W4A8Fp8", None),
        ({"quantize": "fp8", "fp8_scheme": "FP8_BLOCK"}, (9, 0), "W8A8Fp8", None),
        ({"quantize": "fp8", "fp8_scheme": "FP8_BLOCK"}, (8, 6), "W8A16Fp8", None),
        (
            {"quantize": "nvfp4", "module_formats": "self_attn:fp8"},
            (10, 0),
            "W8A8Fp8 is_static_input_scheme",
            "W4A4Fp4",
        ),
    ],
)
def test_vllms_parser_picks_the_intended_scheme_for_a_gpu(source, tmp_path, options, capability, attention, mlp):
    deployment = build(source("qwen3"), tmp_path, options).deployment
    linears = ["model.layers.1.self_attn.qkv_proj", "model.layers.1.mlp.gate_up_proj", "lm_head"]
    assert in_vllm("schemes", deployment, capability, linears) == [attention, mlp or attention, None]


def test_experts_that_vllm_passes_over_are_noticed(source, tmp_path):
    checkpoint = build(source("gpt-oss"), tmp_path, METHODS["awq_w4a16"]).checkpoint
    found = compare(checkpoint, checkpoint)
    assert found.findings["unused"] and found.findings["unloaded"] and not found.agrees


@pytest.mark.parametrize("name", REFUSED_UNCHANGED)
def test_only_models_that_vllm_cannot_run_unquantized_are_changed(tmp_path, name):
    with pytest.raises(VllmFailure, match=REFUSED_UNCHANGED[name]):
        in_vllm("score", save_architecture(tmp_path, name), PROMPTS, 1)


@pytest.mark.parametrize("method", METHODS)
def test_vllm_answers_sensibly_and_as_the_checkpoint_predicts(smollm, tmp_path, method):
    options = {"calib_size": "8", "calib_max_seq_length": "256"}
    options |= {"rounding": "compensated"} if method in COMPENSATED else {}
    built = build(smollm, tmp_path, options | METHODS[method])
    found, text = in_vllm("self_test", built.deployment, "What is the capital of France?")
    assert "Paris" in text
    assert_passes_with_room(found)


def failures(deployment, **options):
    return {check.name for check in judge(in_vllm("self_test", deployment, **options)[0]) if check.fails}


@pytest.mark.parametrize(("name", "method"), [("qwen3", "nvfp4"), ("qwen3-moe", "fp8"), ("qwen3.5", "awq")])
def test_the_self_test_passes_a_sound_build(source, tmp_path, name, method):
    assert_passes_with_room(in_vllm("self_test", build(source(name), tmp_path, {"quantize": method}).deployment)[0])


def test_the_self_test_notices_dropped_expert_biases(source, tmp_path):
    deployment = build(source("gpt-oss"), tmp_path, {"quantize": "int8"}).deployment
    assert_passes_with_room(in_vllm("self_test", deployment)[0])
    assert failures(deployment, dropped="w2_bias") == {"prefill KL", "prefill regret"}


@pytest.fixture(scope="session")
def narrow_latents(tmp_path_factory):
    """vLLM gets its decoding weights by passing an identity through kv_b_proj, which an input range under 1 clips."""

    def narrow_the_inputs(tensors):
        for name, tensor in tensors.items():
            tensor *= 1 / 16 if "kv_a_layernorm" in name else 16 if "kv_b_proj" in name else 1

    model = save_for_vllm(tmp_path_factory.mktemp("narrow"), "deepseek-v3")
    edit_weights(model, narrow_the_inputs)
    return model


def test_latent_attention_in_static_fp8_decodes_rightly_once_it_is_built_for_vllm(narrow_latents, tmp_path):
    def against_noise(runtime):
        built = build(narrow_latents, tmp_path, {"quantize": "fp8", "runtime": runtime})
        found = compare(built.deployment, built.checkpoint)
        print(runtime, found)
        return found.prefill / found.noise, found.decoding / found.noise

    prefill, decoding = against_noise("embedded")  # whose plan need not leave that linear out
    assert prefill < TOLERATED_NOISES < decoding
    assert max(against_noise("vllm")) < TOLERATED_NOISES


def test_the_self_test_notices_latent_attention_that_decodes_with_clipped_weights(narrow_latents, tmp_path):
    options = {"quantize": "fp8", "runtime": "embedded"}  # whose plan need not leave that linear out
    failed = failures(build(narrow_latents, tmp_path, options).deployment)
    assert failed == {"decoding KL", "share of decoded tokens changed"}
    sound = build(narrow_latents, tmp_path, options | {"exclude_modules": "kv_b_proj"})
    assert_passes_with_room(in_vllm("self_test", sound.deployment)[0])
