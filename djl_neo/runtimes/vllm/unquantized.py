"""The linears that vLLM cannot run quantized, which a build for it therefore leaves out. Imports no torch."""

from djl_neo.errors import InputError
from djl_neo.formats.scheme import Scheme
from djl_neo.model.config import ModelConfig
from djl_neo.runtimes.plan import Plan

# vLLM makes latent attention's decoding weights by passing an identity matrix through this linear. A stored input
# scale clips or rounds those ones, and so spoils every token but the first.
LATENT = "kv_b_proj"
# What a model's code in vLLM builds without quantization, by model type. The audit of its loader finds them.
_IN_ANY_MODEL = ("indexer.wk", "indexer.weights_proj")
_NEVER = {
    "bloom": ("query_key_value",),  # its loader reorders the heads of whatever has that name, scales included
    "gemma3n_text": ("altup",),  # four columns wide, which no kernel takes
    "jamba": ("mamba",),
}
_NOTHING = ("mamba", "falcon_mamba")  # all their linears are in the first Mamba's mixer


def globs(config: ModelConfig, schemes: list[Scheme]) -> list[str]:
    """For `option.exclude_modules`. Not every one need match."""
    latent = [LATENT] if any(scheme.static_activations for scheme in schemes) else []
    return [*latent, *_IN_ANY_MODEL, *_NEVER.get(str(config.text.get("model_type")), ())]


def check(plan: Plan) -> None:
    if plan.config.text.get("model_type") in _NOTHING:
        raise InputError(
            f"vLLM quantizes no linear of {plan.config.architecture_name}; set option.quantize=none or "
            "option.runtime=embedded."
        )
    if plan.config.text.get("model_type") == "zamba2" and any(each.static_activations for each in plan.schemes):
        raise InputError("vLLM's loader of Zamba 2 takes no static input scales; set option.fp8_scheme=FP8_DYNAMIC.")
    for scheme, linears in plan.linears_by_scheme.items():  # only a checkpoint that was made beforehand can fail here
        if scheme and scheme.static_activations:
            for name in (name for name in linears if name.endswith(f".{LATENT}")):
                raise InputError(
                    f"The checkpoint has a static input scale for {name}, with which vLLM decodes wrongly and says "
                    "nothing; quantize the original model with option.runtime=vllm, which leaves that linear out."
                )
