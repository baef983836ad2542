"""What is decided from config.json alone: the engine's config, its algorithm and its exclusions."""

import pytest
import transformers

from djl_neo.errors import InputError
from djl_neo.formats.scheme import Scheme
from djl_neo.model.config import parse_config
from djl_neo.runtimes.trtllm.config import attention_windows, engine_config, family_fields, quant_algo
from djl_neo.runtimes.trtllm.modules import engine_exclusions
from tests.tiny_models import FAMILIES

SHAPES = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 320,
    "max_position_embeddings": 1024,
}


def config(family, **raw):
    return parse_config({"architectures": [FAMILIES[family]], **SHAPES, **raw})


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "mixtral"])
def test_what_config_json_leaves_out_gets_transformers_defaults(family):
    theirs = transformers.AutoConfig.for_model(family, num_key_value_heads=4, **SHAPES).to_dict()
    written = engine_config(config(family, num_key_value_heads=4), None, None, "bfloat16", 1, 1, tied=True)

    assert written["norm_epsilon"] == theirs["rms_norm_eps"]
    assert written["rotary_base"] == (theirs.get("rope_parameters") or theirs)["rope_theta"]
    assert written["head_size"] == (theirs.get("head_dim") or 256 // 4)
    for name in ("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"):
        assert written.get(name) == theirs.get(name)
    # The key must be absent for a dense model: Phi-3 takes its presence for experts.
    moe = written.get("moe", {})
    assert ("moe" in written) == ("num_local_experts" in theirs)
    assert (moe.get("num_experts"), moe.get("top_k")) == (
        theirs.get("num_local_experts"),
        theirs.get("num_experts_per_tok"),
    )


@pytest.mark.parametrize(
    ("family", "raw", "expected"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, {"rotary_base": 5e5}),
        ("mistral", {"attention_bias": True}, {"attn_bias": False}),  # transformers' Mistral ignores it
        ("gemma2", {"final_logit_softcapping": None}, {"final_logit_softcapping": None}),
    ],
)
def test_what_it_states_is_read_as_transformers_reads_it(family, raw, expected):
    assert family_fields(config(family, **raw)).items() >= expected.items()


@pytest.mark.parametrize(("kind", "positions"), [("yarn", 4096), ("linear", 4096), ("dynamic", 1024)])
def test_table_of_angles_covers_the_stretched_context(kind, positions):
    stretched = config("qwen2", rope_scaling={"type": kind, "factor": 4.0})
    written = engine_config(stretched, None, None, "float16", 1, 1, tied=False)
    assert written["max_position_embeddings"] == positions
    assert written["rotary_scaling"]["type"] == written["rotary_scaling"]["rope_type"] == kind
    assert written["rotary_scaling"].get("original_max_position_embeddings") == (1024 if kind == "yarn" else None)


@pytest.mark.parametrize(
    ("family", "raw", "message"),
    [
        ("qwen3", {"attention_bias": True}, "bias on o_proj"),
        ("llama", {"hidden_act": "relu2"}, "activation 'relu2'"),
        ("mixtral", {"hidden_act": "gelu"}, "activation 'gelu'"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "type 'longrope'"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 1.0}}, "attention_factor"),
        ("phi3", {"rope_scaling": {"type": "su"}}, "without short_factor"),
        ("llama", {"rope_scaling": "linear"}, "must be an object"),
    ],
)
def test_settings_that_an_engine_would_drop_are_refused(family, raw, message):
    with pytest.raises(InputError, match=message):
        family_fields(config(family, **raw))


@pytest.mark.parametrize(
    ("family", "raw", "windows"),
    [
        ("mistral", {"sliding_window": 64}, [64]),
        ("mistral", {"sliding_window": 512}, None),
        ("llama", {"sliding_window": 64}, None),
        ("gemma2", {"sliding_window": 64}, [64, 512]),
        ("qwen2", {"sliding_window": 64}, None),
        ("qwen2", {"sliding_window": 64, "use_sliding_window": True}, None),
        ("qwen2", {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 2}, [512, 512, 64, 64]),
    ],
)
def test_attention_windows(family, raw, windows):
    assert attention_windows(config(family, **raw), 512) == windows


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (Scheme("int8", "channel"), "INT8 weights with unquantized activations"),
        (Scheme("int4", "group", 128, "int8", per_token=True), "INT4 weights with per-token INT8"),
        (Scheme("fp8", "channel", None, "fp8"), "per-channel FP8 weights with static"),
        (Scheme("int4", "group", 32), "groups of 32.*64 or 128"),
        (Scheme("int4", "group", 64, "fp8"), "groups of 64, only 128"),
    ],
)
def test_schemes_without_an_engine_form_are_refused(scheme, message):
    with pytest.raises(InputError, match=message):
        quant_algo(scheme)


def test_exclusions_restate_the_defaults_and_number_layers_by_stage():
    names = [f"model.layers.{layer}.mlp.{name}_proj" for layer in (1, 3) for name in ("gate", "up")]
    assert engine_exclusions(config("llama"), names, "FP8", pipeline_parallel=2) == [
        "*lm_head",
        "*router",
        "*vocab_embedding",
        "transformer.layers.1.mlp.fc",
        "transformer.layers.1.mlp.gate",
    ]
    assert engine_exclusions(config("llama"), [], "FP8", 1) is None


@pytest.mark.parametrize(
    ("family", "linear", "algorithm", "pp", "message"),
    [
        ("llama", "self_attn.k_proj", "FP8", 1, "k_proj is left unquantized and .*q_proj is not"),
        ("llama", "mlp.up_proj", "W4A16_AWQ", 1, "gate_proj is not"),
        ("llama", "mlp.down_proj", "FP8_PER_CHANNEL_PER_TOKEN", 1, "gate_proj is not"),
        ("llama", "mlp.down_proj", "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN", 1, "quantizes every linear"),
        ("llama", "mlp.down_proj", "FP8", 2, "differ between pipeline stages"),
        ("mixtral", "block_sparse_moe.experts.0.w2", "FP8", 1, "treats them as one"),
    ],
)
def test_exclusions_that_an_engine_cannot_state_are_refused(family, linear, algorithm, pp, message):
    with pytest.raises(InputError, match=message):
        engine_exclusions(config(family), [f"model.layers.0.{linear}"], algorithm, pp)
