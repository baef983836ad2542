from dataclasses import astuple

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from djl_neo.errors import InputError


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ("runtime=trtllm", (32, 8191, 8192, 8192)),
        ("runtime=vllm", (32, 131071, 131072, 131071)),
        ("runtime=embedded", (32, 4095, 4096, 8192)),
        ("runtime=trtllm max_input_len=1000 max_output_len=500 max_rolling_batch_size=4", (4, 1000, 1500, 6000)),
        ("runtime=trtllm max_input_len=32000", (32, 32000, 32512, 32000)),
        ("runtime=trtllm max_output_len=16000", (32, 1024, 17024, 8192)),
        ("runtime=trtllm max_seq_len=4096 max_output_len=96", (32, 4000, 4096, 8192)),
        ("runtime=trtllm max_num_tokens=2048", (32, 2048, 8192, 2048)),
        ("runtime=trtllm max_input_len=131000", (32, 131000, 131072, 131000)),
    ],
)
def test_limits_are_translated(host, options, limits):
    assert astuple(host.model("llama-8b").plan(options).limits) == limits


def test_a_sequence_too_short_for_its_halves_is_refused(host):
    message = host.refusal("max_input_len=1024 max_output_len=512 max_model_len=1024")
    assert message.startswith("option.max_model_len=1024") and "raise it to 1536" in message


def test_a_limit_beyond_the_context_is_kept_where_the_runtime_allows_it(host):
    options = "max_input_len=2048 max_output_len=512"
    assert host.plan(f"runtime=embedded {options}").limits.max_seq_len == 2560
    assert "the model knows 2048" in host.warning(f"runtime=embedded {options}")
    assert "TensorRT-LLM refuses more than the model's 2048" in host.refusal(f"runtime=trtllm {options}")
    assert "vLLM refuses more than the model's 2048" in host.refusal(f"runtime=vllm {options}")


@pytest.mark.parametrize(("kind", "context"), [("linear", 8192), ("yarn", 8192), ("llama3", 2048)])
def test_rope_scaling_extends_the_context(host, kind, context):
    host.model("tinyllama", rope_scaling={"rope_type": kind, "factor": 4.0})
    assert host.plan("runtime=vllm").limits.max_seq_len == context


NAMES = ["max_input_len", "max_output_len", "max_seq_len", "max_num_tokens", "max_rolling_batch_size"]


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(asked=st.dictionaries(st.sampled_from(NAMES), st.sampled_from([2, 16, 512, 2047, 2048, 9000])))
def test_no_limit_is_ever_shrunk(host, asked):
    try:
        limits = host.plan("runtime=trtllm " + " ".join(f"{name}={value}" for name, value in asked.items())).limits
    except InputError as error:
        assert sum(f"option.{name}={value} " in str(error) for name, value in asked.items()) >= (
            1 if "the model's 2048" in str(error) else 2
        )
        return
    got = vars(limits) | {"max_rolling_batch_size": limits.max_batch_size}
    assert all(got[name] == value for name, value in asked.items() if name != "max_output_len")
    assert limits.max_input_len + asked.get("max_output_len", 0) <= limits.max_seq_len
    assert limits.max_num_tokens >= max(limits.max_input_len, limits.max_batch_size)
