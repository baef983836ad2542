import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from djl_neo.errors import InputError
from djl_neo.settings import names
from djl_neo.settings.options import Options, Written, parse_options


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("option.quantize = SmoothQuant  ", "quantize", "smoothquant"),
        ('option.quantize: "awq"', "quantize", "awq"),
        ("option.dtype BFloat16", "dtype", "bf16"),
        ("option.smoothquant_per_token=False", "smoothquant_per_token", False),
        ("option.require_cached='True'", "require_cached", True),
        ("option.smoothquant_alpha=0", "smoothquant_alpha", 0.0),
        ("option.smoothquant_alpha=AUTO", "smoothquant_alpha", None),
        ("option.kv_cache_quant_algo=FP8", "kv_cache_quant_algo", "fp8"),
        ("option.target_compute_capability=8.9", "target_compute_capability", (8, 9)),
        ("option.target_compute_capability=sm_100", "target_compute_capability", (10, 0)),
        ("option.target_compute_capability=9", "target_compute_capability", (9, 0)),
        ("option.calib_dataset=“mes données/校准.jsonl” ", "calib_dataset", "mes données/校准.jsonl"),
        ("option.build_cache_dir=s3\\://bucket/cache", "build_cache_dir", "s3://bucket/cache"),
        ("option.exclude_modules=*.down_proj, \\\n  lm_head", "exclude_modules", ("*.down_proj", "lm_head")),
        ('option.exclude_modules=["a", "b"]', "exclude_modules", ("a", "b")),
        ('option.exclude_modules="a", "b"', "exclude_modules", ("a", "b")),
        ("option.bucket_size=-1", "bucket_size", -1),
        ("option.calib_size=", "calib_size", 128),
    ],
)
def test_values_as_people_type_them(host, line, field, value):
    assert getattr(host.properties(line).settings().options, field) == value


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("option.quantize=gguf", "mxfp8, auto or none"),
        ("option.smoothquant_alpha=3", "a number from 0 to 1"),
        ("option.smoothquant_val=nan", "a number from 0 to 1"),
        ("option.smoothquant_alpha=0,8", "a number from 0 to 1"),
        ("option.dtype=int8", "option.quantize=smoothquant"),
        ("option.calib_size=0", "from 1 to"),
        ("option.awq_block_size=100", "32, 64, 128 or 256"),
        ("option.awq_block_size=large", "32, 64, 128 or 256"),
        ("option.rounding=best", "it must be compensated, thorough or nearest."),
        ("option.max_kl=inf", "nats per token"),
        ("option.tensor_parallel_degree=0", "or max"),
        ("option.target_compute_capability=H100", "such as 8.6"),
        ("option.trust_remote_code=maybe", "true or false"),
        ("option.quantize=fp8 # quick", "A comment needs a line of its own"),
    ],
)
def test_a_bad_value_is_named_with_its_place(host, line, expected):
    message = host.properties("engine=Python", line).refusal()
    assert message.startswith(f"{line} (serving.properties line 2) is not valid")
    assert expected in message


def test_a_windows_path_is_not_taken_for_tabs_and_line_breaks(host):
    assert "a backslash is written \\\\" in host.properties(r"option.calib_dataset=data\new\text.txt").refusal()


@pytest.mark.parametrize(
    ("alias", "same_as"),
    [
        ("quantization=awq", "quantize=awq"),
        ("awq_format=int4_awq", "q_format=int4_awq"),
        ("group_size=64", "awq_block_size=64"),
        ("smoothquant_val=0.5", "smoothquant_alpha=0.5"),
        ("awq_calib_size=32", "calib_size=32"),
        ("calib_batches=32", "calib_size=32"),
        ("max_model_len=999", "max_seq_len=999"),
        ("max_batch_size=4", "max_rolling_batch_size=4"),
        ("max_num_sequences=4", "max_rolling_batch_size=4"),
        ("fp8_activation_scheme=Dynamic", "fp8_scheme=FP8_DYNAMIC"),
        ("fp8_kv_cache_quant_targets=k_proj,v_proj", "kv_cache_quant_algo=fp8"),
        (r"fp8_ignore=lm_head,re:.*mlp\.down_proj$", "exclude_modules=lm_head,*mlp.down_proj"),
        ("fp8_ignore_patterns=re:.*lm_head", "exclude_modules=*lm_head*"),
        ("awq_ignore_layers=down", "exclude_modules=*down*"),
        ("quant_algo=FP8_PER_CHANNEL_PER_TOKEN", "quantize=fp8 fp8_scheme=FP8_DYNAMIC"),
        ("quant_algo=w4a8_awq", "quantize=awq q_format=w4a8_awq"),
        ("quant_algo=w8a8_sq_per_channel", "quantize=smoothquant smoothquant_per_token=false"),
        ("quant_algo=W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN", "quantize=smoothquant smoothquant_per_channel=false"),
        ("awq_zero_point=False awq_weight_bit_width=4 awq_mm_version=GEMM device=cuda", ""),
    ],
)
def test_other_spellings_mean_the_same(host, alias, same_as):
    assert host.settings(alias).options.model_dump() == host.settings(same_as).options.model_dump()


@pytest.mark.parametrize(
    "option",
    [
        *("awq_weight_bit_width=8", "awq_mm_version=GEMV"),
        *("use_meta_recipe=true", "pre_quant_scales=false", "clamp_val=[-1,1]", "device=cpu", "rotary_base=10000"),
        *(
            "quant_algo=w8a16",
            "quant_algo=w4a8_qserve_per_group",
            "fp8_kv_cache_quant_targets=k_proj",
            "fp8_ignore=re:.*(q|k)_proj",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(host, option):
    assert host.refusal(option).startswith(f"option.{option} (the command line)")


def test_two_spellings_may_agree_but_not_disagree(host):
    assert host.settings("smoothquant_alpha=0.5 smoothquant_val=.50").options.smoothquant_alpha == 0.5
    message = host.refusal("quantize=awq quant_algo=fp8")
    assert "option.quantize=awq" in message and "option.quant_algo=fp8" in message and "disagree" in message


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("option.quantise", "quantize"),
        ("option.Quantize", "quantize"),
        ("option.smooth_quant_alpha", "smoothquant_alpha"),
        ("option.calibration_dataset", "calib_dataset"),
        ("option.calib-size", "calib_size"),
        ("option.entrypoint", "entryPoint"),
        ("options.quantize", "quantize"),
        ("OPTION_QUANTIZE", "quantize"),
        ("option.option.dtype", "dtype"),
    ],
)
def test_near_misses_get_the_right_name(host, key, meant):
    (warning,) = host.properties(f"{key}=x").settings().warnings
    assert warning.startswith(f"{key} (serving.properties line 1)") and warning.endswith(f"option.{meant}?")


def test_other_peoples_options_pass_without_a_word(host):
    keys = ["engine", "batch_size", "maxWorkers", "option.gpu_memory_utilization", "option.swap_space", "option.task"]
    loaded = host.properties(*(f"{key}=1" for key in keys)).settings()
    assert loaded.warnings == ()
    assert loaded.passthrough == dict.fromkeys(keys, "1")


def test_obsolete_switches_say_so(host):
    assert host.warning("multi_query_mode=true").startswith("option.multi_query_mode (the command line) has no effect")


@settings(max_examples=600)
@given(name=st.sampled_from(sorted(names.OURS)), text=st.text() | st.text('0123456789.-e[]",re:*$', max_size=8))
def test_any_text_is_a_value_or_one_line_that_names_the_option(name, text):
    try:
        assert isinstance(parse_options(names.translate(Written(name, text, "here", text))), Options)
    except InputError as error:
        assert str(error).startswith(f"option.{name}=") and len(str(error).splitlines()) == 1


def test_the_manual_lists_every_name():
    manual = (Path(__file__).parents[2] / "docs" / "options.md").read_text(encoding="utf-8")
    assert names.OURS - set(re.findall(r"`(\w+)[`=]", manual)) == set()
