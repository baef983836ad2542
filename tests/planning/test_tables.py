"""option.head_format and option.embedding_format in a plan: sizes, refusals and warnings."""

import pytest

from djl_neo import pipeline
from djl_neo.errors import InputError
from djl_neo.planning.estimates import weight_bytes
from djl_neo.planning.planner import make_plan
from djl_neo.planning.summary import describe
from djl_neo.settings.sources import load_settings
from tests.tiny_models import make_model

QUICK = {"quantize": "gptq", "rounding": "nearest", "calib_size": "1", "calib_max_seq_length": "32", "eval_size": "0"}


@pytest.mark.parametrize(
    ("tied", "formats"),
    [(False, ("nvfp4", "int8")), (True, ("fp8", "none")), (True, ("int4", "int4"))],
)
def test_the_planned_size_is_the_built_one_and_the_folder_is_planned_alike(tmp_path, tied, formats):
    model = make_model(tmp_path / "model", num_hidden_layers=1, vocab_size=4096, tie_word_embeddings=tied)
    options = dict(zip(("head_format", "embedding_format"), formats, strict=True))
    built = pipeline.build(load_settings(str(model), QUICK | options | {"runtime": "embedded"}))
    assert weight_bytes(built.plan) == pytest.approx(built.report["size_bytes"], rel=1e-3)

    assert options.items() <= describe(make_plan(load_settings(str(built.checkpoint), options))).items()
    with pytest.raises(InputError, match=r"head_format=int8 .* cannot be honoured"):
        make_plan(load_settings(str(built.checkpoint), {"head_format": "int8"}))
    with pytest.raises(InputError, match=f"The checkpoint's {formats[0].upper()} head cannot work"):
        make_plan(load_settings(str(built.checkpoint), {"runtime": "trtllm_pytorch"}))


def test_the_defaults_are_in_no_cache_key_and_each_format_has_its_own(host):
    def key(options):
        return host.plan(f"quantize=gptq {options}").recipe.key()

    assert key("") == key("head_format=none embedding_format=none") and not key("").keys() & {"head", "embedding"}
    assert len({str(key(each)) for each in ("", "head_format=int4", "head_format=fp8", "embedding_format=int4")}) == 4


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        ("tinyllama", "head_format=int2", "must be none, int8, fp8, int4 or nvfp4"),
        ("tinyllama", "head_format=fp8 runtime=trtllm", "set option.runtime=vllm"),
        ("tinyllama", "embedding_format=int8 runtime=trtllm_pytorch", "set option.runtime=vllm"),
        ("tinyllama", "module_formats=lm_head:int8", "option.head_format"),
        ("tinyllama", "head_format=fp8 target_runtime_version=0.22", "0.23 or later"),
        ("tinyllama", "embedding_format=fp8", "int8 or int4"),
        ("tinyllama", "head_format=int8 target_gpu=B200", "option.head_format=fp8"),
        ("tinyllama", "head_format=int4 enable_lora=true", "adapters"),
        ("tinyllama", "embedding_format=int8 enable_lora=true", "adapters"),
        ("tinyllama", 'head_format=fp8 speculative_config={"method":"mtp"}', "draft models"),
        ("tinyllama", 'head_format=fp8 hf_overrides={"head_dtype":"float32"}', "head_dtype"),
        ("gemma2", "head_format=fp8", "not known to load a quantized head for Gemma2ForCausalLM"),
        ("mixtral", "embedding_format=int4", "not known to load a quantized embedding"),
    ],
)
def test_what_cannot_be_served_is_refused(host, model, options, reason):
    assert reason in host.model(model).refusal(f"runtime=vllm quantize=gptq {options}")


def test_an_8_bit_head_goes_with_adapters_and_with_looked_up_drafts(host):
    options = 'runtime=vllm quantize=gptq head_format=fp8 enable_lora=true speculative_config={"method":"ngram"}'
    assert host.plan(options).tables["head"].weights == "fp8"


def test_untying_is_warned_of_where_the_model_grows(host):
    """SmolLM2-135M's table is 49,152 x 576, so an FP8 copy with its scales takes 28.4 MB."""
    assert "28.4 MB larger" in host.model("smollm").warning("quantize=gptq head_format=fp8")
    assert not host.plan("quantize=gptq head_format=fp8 embedding_format=int4").warnings
    assert "no effect" in host.warning("head_format=fp8")
