"""TensorRT-LLM's PyTorch backend as a backend."""

from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.trtllm.backend import TRTLLM
from djl_neo.runtimes.trtllm_pytorch import deploy, rules, serve

TRTLLM_PYTORCH = Backend(
    name="trtllm_pytorch",
    title=TRTLLM.title,
    package=TRTLLM.package,
    installed_version=TRTLLM.installed_version,
    default_version=rules.DEFAULT_VERSION,
    needs_gpu=True,
    own_options=frozenset(rules.LIBRARY_OPTIONS),
    reads=frozenset({"modelopt", "fp8", "mxfp4"}),
    default_length=TRTLLM.default_length,
    runs_per_token=lambda config, scheme: not config.experts,
    needs=rules.NEEDS,
    check=rules.check,
    check_split=rules.check_split,
    check_gpu=rules.check_gpu,
    warnings=rules.warnings,
    rewrites_weights=deploy.rewrites_weights,
    key_inputs=deploy.key_inputs,
    deploy=deploy.deploy,
    required_lines=TRTLLM.required_lines,
    load=serve.load,
)
