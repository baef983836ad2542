"""Names a kernel to vLLM where its own choice would fail, or compute something else than was scored."""

from djl_neo.formats.catalog import INT4, MXFP4, MXFP8, NVFP4
from djl_neo.formats.scheme import Scheme
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.vllm import options
from djl_neo.runtimes.vllm.kernels import HOPPER, MARLIN_TILE

FIRST_PREFERRING_HUMMING = (0, 32)  # to Marlin, on Hopper


def backends(plan: Plan) -> dict[str, str]:
    """By option. The user's own choice stands."""
    wanted = {"moe_backend": moe_backend(plan), "linear_backend": linear_backend(plan)}
    return {name: value for name, value in wanted.items() if value and not options.given(plan, name)}


def moe_backend(plan: Plan) -> str | None:
    schemes = list(filter(None, expert_schemes(plan)))
    model_type = plan.config.text.get("model_type")
    if model_type == "gpt_oss" and plan.config.shape.hidden_size % MARLIN_TILE:
        # Marlin cannot pad the hidden size, and Triton's INT4 kernel, which comes next, adds no biases.
        return "humming" if plan.scheme and any(each.weight_format is INT4 for each in schemes) else None
    if model_type == "llama4_text" and plan.runtime_version >= FIRST_PREFERRING_HUMMING and not plan.has_adapters:
        # Humming stops at the first request, since Llama 4 weighs an expert's input and not its output.
        for scheme in schemes:
            # Where the GPU is not known, Marlin is named if it would be any other GPU's choice anyway.
            harmless = not scheme.activations and len(expert_schemes(plan)) == 1
            on_hopper = plan.capability == HOPPER if plan.capability else harmless
            if on_hopper and scheme.weight_format in (INT4, NVFP4, MXFP8) and not scheme.widens_weights:
                return "marlin"
    return None


def linear_backend(plan: Plan) -> str | None:
    """Humming would round the inputs of MXFP4 weights to FP8."""
    only_mxfp4 = {scheme.weight_format for scheme in plan.schemes} == {MXFP4}
    return "marlin" if only_mxfp4 and prefers_humming(plan) else None


def prefers_humming(plan: Plan) -> bool:
    return plan.capability == HOPPER and plan.runtime_version >= FIRST_PREFERRING_HUMMING


def expert_schemes(plan: Plan) -> set[Scheme | None]:
    """None stands for experts that are unquantized, or in a format that is none of ours."""
    names = [name for layer in plan.config.shape.layers for name in layer.of_first_expert()]
    kinds = (kind for kind, linears in plan.linears_by_storage.items() if any(name in linears for name in names))
    return {kind if kind is None or isinstance(kind, Scheme) else kind.scheme for kind in kinds}
