"""What the user wrote has its effect, or is refused."""

import json

import pytest

from djl_neo.errors import InputError
from djl_neo.planning.checks import refuse_ignored
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.runtimes.trtllm.deploy import engine_properties, key_inputs

FORMATTER = "from djl_python.output_formatter import output_formatter\n@output_formatter\ndef shout(reply): ..."
WITH_FORMATTERS = ["embedded", "trtllm_pytorch", "vllm"]
HANDLE = "try:\n    from mine import handle\nexcept ImportError:\n    pass"


def test_an_option_that_nobody_reads_is_refused_from_every_source(host):
    assert host.refusal("max_assistant_kl=0.001").startswith("option.max_assistant_kl (the command line) is not an")
    for key in ("option.max_assistant_kl", "max_assistant_kl"):
        assert host.properties(f"{key}=0.001").refusal().startswith(f"{key} (serving.properties line 1) is not an")
    assert host.plan("pass_through=max_assistant_kl").warnings == ()
    assert "from OPTION_MAX_ASSISTANT_KL" in host.properties().environment(OPTION_MAX_ASSISTANT_KL="1").refusal()


@pytest.mark.parametrize(
    ("runtime", "lines"),
    [
        ("vllm", "option.enable_prefix_caching=true option.tool_call_parser=hermes option.speculative_config={}"),
        ("trtllm", "option.gemm_plugin=auto option.host_cache_size=9 option.enable_chunked_prefill=true"),
        ("embedded", "gpu.maxWorkers=1 job_queue_size=9 option.predict_timeout=9"),
    ],
)
def test_real_options_pass_through(host, runtime, lines):
    plan = host.properties(*lines.split()).plan(f"runtime={runtime}")
    assert (plan.serving.passthrough, plan.warnings) == (dict(line.split("=") for line in lines.split()), ())


def test_an_option_with_a_reader_of_its_own_passes(host, tmp_path, monkeypatch):
    (host.folder / "model.py").write_text("def greet(properties): return properties['greeting']")
    source = tmp_path / "packages/vllm/engine/arg_utils.py"
    source.parent.mkdir(parents=True)
    source.write_text("class EngineArgs:\n    newest_switch: bool = False")
    monkeypatch.syspath_prepend(tmp_path / "packages")
    given = "greeting=hi newest_switch=true plugin_size=3 pass_through=plugin_size"
    assert len(host.plan(given).serving.passthrough) == 4
    assert host.refusal(f"{given} greet=hi").startswith("option.greet ")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("quantize=fp8 eval_size=0 max_kl=1", "option.max_kl=1"),
        ("quantize=fp8 runtime=trtllm quantizer=tensorrt_llm max_perplexity_increase=1", "option.max_perplexity"),
        ("runtime=trtllm enable_lora=true", "option.enable_lora"),
        ("runtime=trtllm chat_template=mine.jinja", "option.chat_template"),
        ("runtime=embedded tool_call_parser=hermes", "option.tool_call_parser has no effect by itself"),
        ("runtime=embedded enable_auto_tool_choice=true", "option.enable_auto_tool_choice needs"),
        ("runtime=embedded enable_auto_tool_choice=true tool_call_parser=jamba", "option.tool_call_parser=jamba"),
        ("runtime=trtllm_pytorch reasoning_parser=granite", "option.reasoning_parser=granite"),
        ("runtime=trtllm_pytorch chat_template=mine.jinja", "option.chat_template=mine.jinja names no file"),
        ("runtime=embedded chat_template={{'a}}", "option.chat_template is not a Jinja template"),
        ("runtime=vllm tgi_compat=true", "option.tgi_compat"),
    ],
)
def test_an_option_that_would_be_passed_over_is_refused(host, options, named):
    assert host.refusal(options).startswith(named)


def test_a_laptop_may_plan_for_a_parser_that_only_vllm_has(host):
    assert host.plan("enable_auto_tool_choice=true tool_call_parser=hermes reasoning_parser=qwen3").warnings == ()
    assert "No server will start" in host.warning("enable_auto_tool_choice=true tool_call_parser=jamba")


def test_vllms_engine_must_be_told_of_the_reasoning_parser(host):
    line = 'option.structured_outputs_config={"reasoning_parser": "qwen3"}'
    assert line in host.warning("runtime=vllm reasoning_parser=qwen3")
    assert host.properties(line).plan("runtime=vllm reasoning_parser=qwen3").warnings == ()


def test_an_option_for_speed_on_another_runtime_only_warns(host):
    assert "has no effect: it is vLLM's" in host.warning("enable_prefix_caching=true")
    assert host.plan("runtime=vllm task=generate").warnings == ()


@pytest.mark.parametrize(
    ("code", "hook", "called_by"),
    [
        (FORMATTER, "output_formatter", WITH_FORMATTERS),
        (
            "from djl_neo import handle\ndef read(x): ...\nread.is_input_formatter = True",
            "input_formatter",
            WITH_FORMATTERS,
        ),
        ("def output_fn(reply, accept): ...", "output_fn", ["vllm"]),
        ("if True:\n    def predict_fn(input_data, model): ...", "predict_fn", []),
        (HANDLE, "handle", list(BACKENDS)),
        ("from djl_neo import register_adapter\ndef other(handle):\n    model_fn = 1", "", list(BACKENDS)),
    ],
)
def test_a_hook_in_model_py_is_called_or_refused(host, code, hook, called_by):
    (host.properties("option.entryPoint=djl_neo").folder / "model.py").write_text(code)
    for runtime in BACKENDS:
        if runtime in called_by:
            assert not any("model.py" in warning for warning in host.plan(f"runtime={runtime}").warnings)
        else:
            assert host.refusal(f"runtime={runtime}").startswith(f"The {hook} in model.py would not be called")


def test_a_laptop_may_plan_for_a_hook_but_not_serve_without_it(host):
    (host.folder / "model.py").write_text("def output_fn(reply, accept): ...")
    assert "No server will start" in host.warning()
    with pytest.raises(InputError, match="output_fn"):
        refuse_ignored(host.settings(), BACKENDS["embedded"])
    assert "functions in model.py" in host.refusal("runtime=vllm target_runtime_version=0.8")


def test_an_engine_with_a_handle_is_not_left_to_lmis_handler(host):
    plan = host.plan("runtime=trtllm target_runtime_version=0.21")
    key, entry_point = key_inputs(plan), engine_properties(plan, plan.limits)["option.entryPoint"]
    (host.folder / "model.py").write_text(HANDLE)
    assert engine_properties(plan, plan.limits)["option.entryPoint"] == "djl_neo" != entry_point
    assert key_inputs(plan) != key


def test_the_models_own_class_is_run_or_turned_off_by_its_owner(host):
    host.model("tinyllama", auto_map={"AutoModelForCausalLM": "mine.Model"})
    assert "auto_map" in host.refusal()
    assert host.plan("trust_remote_code=false").method == "none"


@pytest.mark.parametrize("file", ["config.json", "preprocessor_config.json"])
def test_tensorrt_llm_gets_no_code_that_it_would_run_untrusted(host, file):
    config = json.loads((host.folder / "config.json").read_text())
    (host.folder / file).write_text(json.dumps(config | {"auto_map": {"AutoConfig": "mine.Config"}}))
    on = "runtime=trtllm_pytorch trust_remote_code=false target_runtime_version="
    assert f"would run the code that auto_map names in {host.folder / file}" in host.refusal(f"{on}1.2")
    assert host.plan(f"{on}1.3").runtime == "trtllm_pytorch"


def test_a_model_that_only_the_runtime_knows_is_handed_on_unquantized(host):
    host.model("tinyllama", architectures=["NovelForCausalLM"], model_type="novel")
    assert [host.plan(f"runtime={name}").method for name in ("vllm", "trtllm_pytorch")] == ["none", "none"]
    for options in ("runtime=vllm quantize=fp8", "runtime=embedded", "runtime=trtllm"):
        assert "NovelForCausalLM" in host.refusal(options)
