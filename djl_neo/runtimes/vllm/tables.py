"""What vLLM asks of a quantized head or embedding. Imports no torch."""

from djl_neo.checkpoint.schema import MANIFEST
from djl_neo.errors import InputError
from djl_neo.host.gpus import Capability
from djl_neo.model.shape import Role
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.vllm import kernels, options

FIRST, NEWEST_AUDITED = (0, 23), (0, 33)
VOCABULARY_PADDING, _CUTLASS_TILE = 64, 16

# By the language model's type: those whose code in vLLM builds that table with quantization. The others fail to load
# it, or take its codes for weights without a word. The audit of the loaders holds these lists to both versions.
_IN_THE_FIRST: dict[Role, str] = {
    "head": """
        apertus arcee cwm deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone4 falcon gemma3_text gemma4_text glm glm4
        glm4_moe glm4_moe_lite gpt-sw3 gpt2 gpt_neox gptj granite hy_v3 hyperclovax jais2 laguna llama llama4_text
        minimax_m2 ministral3 mistral mixtral nemotron olmo olmo2 olmo3 olmo_hybrid olmoe phi3 qwen2 qwen2_moe qwen3
        qwen3_moe seed_oss smollm3 stablelm starcoder2
    """,
    "embedding": """
        apertus arcee cwm deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone4 gemma3_text gemma4_text glm glm4
        glm4_moe_lite gpt-sw3 gpt2 granite hyperclovax jais2 laguna llama llama4_text minimax_m2 ministral3 mistral phi3
        qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3 stablelm starcoder2
    """,
}
_ADDED_SINCE: dict[Role, str] = {
    "head": """
        axk1 deepseek_v32 flex_olmo gemma glm_moe_dsa gpt_bigcode granite_swa granitemoe granitemoe_swa granitemoehybrid
        granitemoeshared hunyuan_v1_dense hunyuan_v1_moe mellum minicpm3 nemotron_h phi qwen3_5_moe_text qwen3_5_text
        vaultgemma
    """,
    "embedding": """
        axk1 deepseek_v32 exaone_moe flex_olmo glm_moe_dsa gpt_bigcode gpt_neox granite_swa granitemoe_swa
        granitemoeshared hunyuan_v1_dense hunyuan_v1_moe mellum nemotron_h olmo olmo2 olmo3 olmoe phi
    """,
}
# Vision models whose language model vLLM builds from another's classes.
_BUILT_AS = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3", "qwen3_vl_moe": "qwen3_moe"}


def check(plan: Plan) -> None:
    for role, scheme in plan.tables.items():
        given, is_packed = plan.spell_table(role), scheme.weight_format.is_packed or role == "embedding"
        if plan.recipe or (plan.config.path.parent / MANIFEST).exists():  # another tool knows its own models
            check_model(plan, role)
        if role == "embedding" and not scheme.weight_format.is_integer:
            raise InputError(f"{given} cannot work: vLLM's embeddings are int8 or int4.")
        if role == "head" and scheme.chooses_group_size and scheme.group_size not in kernels.GROUP_SIZES:
            raise InputError(f"{given} cannot work: vLLM has no INT4 kernel for groups of {scheme.group_size}.")
        if plan.has_adapters and is_packed:
            raise InputError(
                f"{given} cannot work with adapters, since vLLM's LoRA reads the {role}'s unpacked weight; serve "
                f"without them, or leave the {role} {'in 8 bits or ' * (role == 'head')}unquantized."
            )
        if options.has_draft_model(plan):
            raise InputError(
                f"{given} cannot work with this option.speculative_config, since vLLM's draft models share or load "
                f"the {role}'s plain weight; remove one of them, or speculate with the method ngram."
            )
        if role == "head" and options.head_dtype(plan) not in (None, "model", plan.dtype):
            raise InputError(f"{given} cannot work with a head_dtype of its own; remove one of them.")


def check_model(plan: Plan, role: Role) -> None:
    config, later = plan.config, _ADDED_SINCE[role].split()
    kind = config.family.model_type if config.family else config.text.get("model_type")
    kind = _BUILT_AS.get(str(config.raw.get("model_type")), kind)
    if kind not in _IN_THE_FIRST[role].split() and (kind not in later or plan.runtime_version < NEWEST_AUDITED):
        newer = ", or use an image with vLLM {}.{} or later".format(*NEWEST_AUDITED) if kind in later else ""
        raise InputError(
            f"{plan.spell_table(role)} cannot work: vLLM is not known to load a quantized {role} for "
            f"{config.architecture_name}; leave it unquantized{newer}."
        )


def check_gpu(plan: Plan, capability: Capability) -> None:
    if head := plan.tables.get("head"):
        own = head.weight_format
        if own.is_integer and not own.is_packed and capability >= kernels.BLACKWELL:
            raise InputError("vLLM runs an INT8 head below compute capability 10.0 (set option.head_format=fp8)")


def head_needs_padding(plan: Plan) -> bool:
    """CUTLASS runs an FP8 head on a GPU with that arithmetic. Marlin does on the others, and runs NVFP4 on all."""
    head = plan.tables.get("head")
    if not head or head.weight_format.is_integer:
        return False
    rows, width = padded_vocabulary(plan) // plan.tensor_parallel, plan.config.shape.tables["head"].shape[1]
    if head.activations and (not plan.capability or plan.capability >= head.native_from):
        return rows % _CUTLASS_TILE > 0
    return not kernels.fits_marlin(rows, width)


def padded_vocabulary(plan: Plan) -> int:
    return -(-plan.config.shape.vocab_size // VOCABULARY_PADDING) * VOCABULARY_PADDING
