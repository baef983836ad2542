"""Defines the backend for TensorRT-LLM engines."""

from djl_neo.runtimes import ASYNC_LINES
from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.trtllm import builder, deploy, quantizer, rules, serve, version
from djl_neo.settings.names import FOR_TRTLLM

TRTLLM = Backend(
    name="trtllm",
    title="TensorRT-LLM",
    package="tensorrt_llm",
    installed_version=version.installed_version,
    default_version=version.DEFAULT,
    image_tag="0.33.0-tensorrtllm0.21.0-cu128",
    image_word="-tensorrtllm",
    newest_version=version.NEWEST,
    needs_gpu=True,
    own_options=FOR_TRTLLM,
    default_length=rules.default_length,
    runs_per_token=rules.runs_per_token,
    needs=rules.NEEDS,
    check=rules.check,
    check_split=rules.check_split,
    check_gpu=rules.check_gpu,
    warnings=rules.warnings,
    quantizer=quantizer.QUANTIZER,
    builds_engine=True,
    this_host=deploy.this_host,
    require_builder=builder.find_builder,
    key_inputs=deploy.key_inputs,
    deploy=deploy.deploy,
    # `backend=pytorch` is the only way past the server's own engine build.
    required_lines={"option.backend": "pytorch", **ASYNC_LINES},
    load=serve.load,
)
